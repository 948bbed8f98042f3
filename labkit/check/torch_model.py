"""A torch model with its example inputs, in whichever form the user has them."""

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.check.inputs import resized
from labkit.check.workdir import Feeds
from labkit.errors import ExportError, UsageError, summary
from labkit.export.from_torch import export_onnx
from labkit.files import user_path
from labkit.numerics import to_numpy
from labkit.shapes import Profile

_HOW = "It should return the model and its example inputs: return model, {'x': x}"
_CHOOSING = {"topk", "sort", "argmax", "argmin", "max", "min"}
_POOLING = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}  # The axes of a plane.
_imported: set[str] = set()


@dataclass(frozen=True)
class _Slot:
    name: str


class _Choices(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.indices: list[np.ndarray] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _CHOOSING and args[0].is_floating_point():
            last = pytree.tree_leaves(result)[-1]
            self.indices += [] if last.is_floating_point() else [np.array(last.tolist())]
        elif axes := _POOLING.get(func.overloadpacket.__name__):  # ONNX counts on across planes.
            within, area = result[1].flatten(-axes).flatten(0, -2), args[0].shape[-axes:].numel()
            self.indices.append(within.cpu().numpy() + area * np.arange(len(within))[:, None])
        return result


class TorchModel(torch.nn.Module):
    """The model behind a forward that takes every tensor by name and gives a list of tensors."""

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.example: dict[str, torch.Tensor] = {}
        self.thresholds: tuple[int, ...] = ()
        self.arguments: tuple[list[Any], dict[str, Any]]
        if isinstance(example, Mapping):
            self.arguments = [], {name: self._slots(name, v) for name, v in example.items()}
        else:
            values = list(example) if isinstance(example, tuple | list) else [example]
            parameters = inspect.signature(model.forward).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            names += [f"input{index}" for index in range(len(names), len(values))]
            self.arguments = [self._slots(*pair) for pair in zip(names, values, strict=False)], {}
        if not self.example:
            raise UsageError(f"the example inputs hold no tensor. {_HOW}")

    def forward(self, **tensors: torch.Tensor) -> Any:
        given, named = pytree.tree_map_only(_Slot, lambda slot: tensors[slot.name], self.arguments)
        result = self.model(*given, **named)
        by_name = isinstance(result, Mapping) and all(map(torch.is_tensor, result.values()))
        if by_name and not result.keys() & tensors.keys():
            return dict(result)
        return [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]

    def declared_inputs(self) -> list[ir.Value]:
        """The inputs' names, types and ranks. torch does not fix their sizes."""
        return [
            ir.val(name, ir.tensor(example.flatten()[:0].cpu()).dtype, [None] * example.dim())
            for name, example in self.example.items()
        ]

    def tensors(self, feeds: Feeds) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(feeds[name]).to(like) for name, like in self.example.items()}

    def answer(self, feeds: Feeds) -> list[np.ndarray]:
        try:
            with torch.no_grad(), self.evaluating():
                return list(map(to_numpy, pytree.tree_leaves(self(**self.tensors(feeds)))))
        except Exception as error:
            raise UsageError(f"the model does not run on its inputs: {summary(error)}") from error

    def choices(self, feeds: Feeds) -> list[np.ndarray]:
        """The indices that each topk, sort, argmax, argmin or pool gives, in running order."""
        with _Choices() as recorded:
            self.answer(feeds)
        return recorded.indices

    def export(self, feeds: Feeds, profile: Profile, path: Path) -> None:
        """Axes that have a range are dynamic. The exporter finds which of them must be equal."""
        dynamic: dict[str, dict[int, str]] = {}
        example = dict(feeds)
        for name, three in profile.items():
            axes = list(zip(*three, strict=True))
            if varying := {i: sizes for i, sizes in enumerate(axes) if sizes[0] != sizes[2]}:
                dynamic[name] = {axis: f"size_{len(dynamic)}_{axis}" for axis in varying}
                # The exporter takes an axis of size 1 for a fixed one.
                shape = [max(best, 2) if i in varying else best for i, best in enumerate(three[1])]
                example[name] = resized(feeds[name], shape)
        printed = StringIO()  # On a failure the exporter prints the whole graph so far.
        with self.evaluating(), redirect_stdout(printed), redirect_stderr(printed):
            try:
                done = export_onnx(self, self.tensors(example), path, dynamic=dynamic, check=False)
            except ExportError as error:
                name = type(self.model).__name__
                raise ExportError(str(error).replace(type(self).__name__, name)) from error
        self.thresholds = done.thresholds

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for the block. The caller's model is left as it was."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _slots(self, name: str, value: Any) -> Any:
        arrays = torch.Tensor | np.ndarray
        count = sum(isinstance(leaf, arrays) for leaf in pytree.tree_leaves(value))
        names = iter([name] if count == 1 else [f"{name}_{index}" for index in range(count)])

        def slot(tensor: Any) -> _Slot:
            self.example[own := next(names)] = torch.as_tensor(tensor).detach()
            return _Slot(own)

        return pytree.tree_map_only((torch.Tensor, np.ndarray), slot, value)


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
            raise UsageError(f"{home} has no function {name!r}. {_HOW}")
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
    raise UsageError(f"{target} returned a {type(result).__name__}. {_HOW}")
