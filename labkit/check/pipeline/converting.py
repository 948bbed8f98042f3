"""From a module's recorded calls to the arguments of its check."""

import copy
import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from labkit.check.pipeline.recording import Calls, Recorder, now
from labkit.check.pipeline.swap import mapped, widened
from labkit.check.pipeline.weights import tensors_of
from labkit.check.problem.inputs import resized
from labkit.check.problem.torch_model import TorchModel
from labkit.engine.export.state import Snapshot
from labkit.engine.runtime.structure import tensors_in

Shapes = list[tuple[int, ...]]
_FEWEST_TOKENS, _LARGEST_BATCH = 64, 16


def checks_of(recorded: Recorder, encoder: Recorder | None) -> list[tuple[Any, Any, Any]]:
    """A model, its inputs and their shapes. The next is to be tried if the check fails."""
    calls = (encoder or recorded).usual
    model, samples = _in_fp32(recorded.module, calls, "cpu")
    if recorded.longest:
        return [(model, *_for_generate(model, samples[0], recorded))]
    usual = max(calls.shapes, key=lambda each: (calls.shapes[each], sum(map(math.prod, each))))
    seen = list(zip(*calls.shapes, strict=True))
    low, high = ([tuple(map(end, zip(*x, strict=True))) for x in seen] for end in (min, max))
    named = TorchModel(model, samples[0])
    if _takes(model, samples[0], [x.shape for x in named.example.values()]):
        low, high = _beyond(named, samples[0], low, high)
    else:  # Its code names the GPU.
        model, samples = _in_fp32(recorded.module, calls, None)
    ranges = zip(named.example, low, usual, high, strict=True)
    shapes = {name: three for name, *three in ranges if three[0] != three[2]}
    alike = [each for each in samples if tuple(x.shape for x in tensors_in(each)) == usual]
    if shapes and alike and 2 * calls.shapes[usual] >= calls.count:
        return [(model, iter(samples), shapes), (model, iter(alike), None)]
    return [(model, iter(samples), shapes)]


def _in_fp32(module: nn.Module, calls: Calls, device: str | None) -> tuple[nn.Module, list[Any]]:
    """Copies. The module's own hooks stay with it, where they go on running."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        made = widened(tensor.detach().to(device or tensor.device, copy=True))
        return nn.Parameter(made, False) if isinstance(tensor, nn.Parameter) else made

    copies: dict[int, Any] = {id(tensor): moved(tensor) for tensor in tensors_of(module)}
    copies |= {id(x): type(x)() for x in (module._forward_hooks, module._forward_pre_hooks)}
    return copy.deepcopy(module, copies), [mapped(each, moved) for each in calls.samples.values()]


def _beyond(named: TorchModel, sample: Any, low: Shapes, high: Shapes) -> tuple[Shapes, Shapes]:
    """Batches from 1, and more tokens than were seen, as far as the model takes those."""

    def moved(shapes: Shapes, end: Any, **sizes: int) -> Shapes:
        pairs = (
            zip(named.axes[n], x, strict=True) for n, x in zip(named.example, shapes, strict=True)
        )
        return [tuple(end(size, sizes.get(str(axis), size)) for axis, size in x) for x in pairs]

    takes = partial(_takes, named.model, sample)
    low = single if (single := moved(low, min, batch=1)) != low and takes(single) else low
    for (name, tensor), shape in zip(named.example.items(), high, strict=True):
        is_text = not tensor.is_floating_point() and named.axes[name][1:] == ["tokens"]
        if is_text and takes(short := moved(low, min, tokens=2)):
            longer = (2 * _rounded_up(shape[1]), _rounded_up(shape[1]))
            most = next((n for n in longer if takes(moved(low, max, tokens=n))), shape[1])
            return short, moved(high, max, tokens=most)
    return low, high


def _rounded_up(tokens: int) -> int:
    return 1 << (max(tokens, _FEWEST_TOKENS) - 1).bit_length()


def _for_generate(model: Any, first: dict[str, Any], recorded: Recorder) -> tuple[Any, str]:
    example = {n: x for n, x in first.items() if n in (model.main_input_name, "attention_mask")}
    limits = (
        getattr(model.config, f"max_{x}", 0) for x in ("target_positions", "position_embeddings")
    )
    most = min([max(256, 2 * _rounded_up(recorded.longest)), *filter(None, limits)])
    batch = max(shapes[0][0] for shapes in recorded.usual.shapes)  # Beams are rows too.
    return example, f"batch=1/{batch}/{batch},tokens=1/{min(16, most)}/{most}"


def _takes(model: nn.Module, sample: Any, shapes: Any) -> bool:
    """It is tried on the CPU, since an index past a table would spoil this process's CUDA."""
    sizes = iter(shapes)
    with suppress(Exception), torch.no_grad(), Snapshot({"self": model}, weights=False):
        _call(model, mapped(sample, lambda x: torch.tensor(resized(x.numpy(), next(sizes)))))
        return True
    return False


def _call(model: nn.Module, arguments: Any) -> Any:
    return model.forward(**arguments) if isinstance(arguments, dict) else model.forward(*arguments)


def batched_ms(recorded: Recorder) -> float | None:
    """What the calls would take in torch, joined into batches. None if they cannot be joined."""
    calls, times = recorded.usual, []
    count, first = min(calls.count, _LARGEST_BATCH), calls.samples[1]
    if count < 2 or len(calls.shapes) > 1 or recorded.longest:
        return None
    autocast = torch.autocast("cuda", calls.autocast, enabled=bool(calls.autocast))
    with suppress(Exception), torch.no_grad(), autocast:  # It may take only one, or not fit.
        batch = mapped(first, lambda x: torch.cat([x] * count))
        for _ in range(3):
            began, result = now(), _call(recorded.module, batch)
            times.append(now() - began)
        if len(tensors_in(result)[0]) == len(tensors_in(batch)[0]):
            return min(times) * calls.count / count
    return None
