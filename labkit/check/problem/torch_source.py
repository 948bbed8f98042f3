"""A torch model and its example inputs: from the user's function, or from their first sample."""

import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from labkit.check.problem.torch_model import HOW, TorchModel
from labkit.check.problem.user_function import find_function, users_code
from labkit.engine.runtime.caches import is_cache
from labkit.engine.runtime.structure import as_stored, gather
from labkit.errors import UsageError


def load_torch_model(target: str) -> TorchModel:
    function = find_function(target, HOW)
    with users_code(target):
        result = function()
    match result:
        case (torch.nn.Module() as model, *example) if example:
            return TorchModel(model, example[0] if len(example) == 1 else example)
    raise UsageError(f"{target} returned a {type(result).__name__}. {HOW}")


def is_example(model: torch.nn.Module, inputs: Any) -> bool:
    """Whether these are the arguments of one call, and not a data set."""
    if isinstance(inputs, str | os.PathLike):
        return False
    if isinstance(inputs, list):
        names = {p.name for p in _parameters(model)}
        by_name = all(isinstance(item, Mapping) and names & item.keys() for item in inputs)
        return not by_name and len(inputs) <= (_positions(model) or len(inputs))
    one = isinstance(inputs, Mapping | tuple) or hasattr(inputs, "shape") or is_cache(inputs)
    return one or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__"))


def from_samples(
    model: torch.nn.Module, samples: Iterable[tuple[str, Any]]
) -> tuple[TorchModel, Iterator[tuple[str, Any]]]:
    """The model with the first sample as its example, less what it does not take; and them all."""
    rest = iter(samples)
    if (first := next(rest, None)) is None:
        raise UsageError("the inputs hold no sample")
    example, parameters = first[1], _parameters(model)
    if isinstance(example, os.PathLike):
        raise UsageError(
            "pictures do not show what shape a torch module takes. Give the model as "
            "module:function with an example, or the pictures as tensors, as from a DataLoader."
        )
    if isinstance(example, Mapping) and all(name.startswith("arr_") for name in example):
        example = tuple(example.values())
    if isinstance(example, tuple | list):
        example = example[: _positions(model)]
    elif isinstance(example, Mapping) and all(p.kind != p.VAR_KEYWORD for p in parameters):
        taken = {p.name: example[p.name] for p in parameters if p.name in example}
        example = taken or (tuple(example.values()) if len(example) == 1 else example)
    return TorchModel(model, example), itertools.chain([first], rest)


def all_alike(module: TorchModel, samples: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The samples, each refused if it gives a frozen argument another value."""
    for name, sample in samples:
        module.require_alike(name, sample)
        yield name, _unnested(module, name, sample)


def _unnested(module: TorchModel, where: str, sample: Any) -> Any:
    """Tensors in a list or a dict get the graph's names, as the example's did."""
    in_order = isinstance(sample, tuple | list)
    named = dict(zip(module.positions, sample, strict=False)) if in_order else sample
    holding = {name: each for name, each in module.arguments.items() if "value" not in each}
    if not (isinstance(named, Mapping) and named.keys() >= holding.keys()):
        return sample
    if all("tensor" in each or hasattr(named[name], "shape") for name, each in holding.items()):
        return sample
    tensors: dict[str, Any] = {}
    for name, each in holding.items():
        gather(as_stored(each), named[name], f"in {where}, {name}", tensors)
    return tensors


def _parameters(model: torch.nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(model.forward).parameters.values())


def _positions(model: torch.nn.Module) -> int | None:
    """How many arguments it takes by position; None for any number."""
    kinds = [parameter.kind for parameter in _parameters(model)]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
