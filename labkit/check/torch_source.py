"""Calling the user's function that returns a torch model and its example inputs."""

import importlib
import sys
from pathlib import Path

import torch

from labkit.check.torch_model import HOW, TorchModel
from labkit.errors import UsageError, summary
from labkit.files import user_path

_imported: set[str] = set()


def load_torch_model(target: str) -> TorchModel:
    """Call `module:function` or `path/to/file.py:function`. Modules are sought here first."""
    home, _, name = target.rpartition(":")
    file = user_path(home)
    if file.suffix == ".py" and not file.is_file():
        raise UsageError(f"{file.absolute()} is not a file")
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), home)
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    # A training script may parse its arguments as it is imported, and must not get labkit's.
    usual = sys.dont_write_bytecode, sys.argv
    sys.dont_write_bytecode, sys.argv = True, [home]
    try:
        if module in _imported:  # In a notebook, its file may have been edited since.
            sys.modules.pop(module, None)
        fresh, loaded = module not in sys.modules, importlib.import_module(module)
        if file.suffix == ".py" and not file.samefile(loaded.__file__ or ""):
            raise UsageError(f"another module is already called {module}. Rename {file}.")
        _imported.update([module] * fresh)
        function = getattr(loaded, name, None)
        if not callable(function) or isinstance(function, torch.nn.Module):
            raise UsageError(f"{home} has no function {name!r}. {HOW}")
        result = function()
    except UsageError:
        raise
    except SystemExit as error:
        raise UsageError(
            f"{target} exited as it ran with no arguments. Put the script's own work, and "
            "parse_args(), under: if __name__ == '__main__':"
        ) from error
    except Exception as error:
        raise UsageError(f"{target} failed: {summary(error)}") from error
    finally:
        sys.dont_write_bytecode, sys.argv = usual
    match result:
        case (torch.nn.Module() as model, *example) if example:
            return TorchModel(model, example[0] if len(example) == 1 else example)
    raise UsageError(f"{target} returned a {type(result).__name__}. {HOW}")
