"""Whether a module is still the one that an engine was built from."""

import hashlib
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from labkit.errors import UsageError

_is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def held_by(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where it keeps each weight, submodule and setting: a dict and a key."""
    places, kinds = [], (torch.Tensor, nn.Module, int, float, str, type(None))
    for own in map(vars, module.modules()):
        for table in (own, own["_parameters"], own["_buffers"], own["_modules"]):
            places += [(table, key) for key, value in table.items() if isinstance(value, kinds)]
    return places


def tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [table[key] for table, key in held_by(module) if torch.is_tensor(table[key])]


def fingerprint(module: nn.Module) -> str:
    """Of the weights and the public numbers. It is the same on every device."""
    hashed = hashlib.sha256(type(module).__name__.encode())
    for table, key in held_by(module):
        if torch.is_tensor(value := table[key]):
            hashed.update(f"{key} {value.dtype} {list(value.shape)}".encode())
            hashed.update(value.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy().data)
        elif type(value) in (int, float) and not key.startswith("_"):
            hashed.update(f"{key} {value}".encode())
    return hashed.hexdigest()


class Weights:
    """It is asked on every call, so it reads no weight until something may have written to one.

    A tensor's version misses a write through `.data`, which is how adapters are merged. But any
    write clears the mark that torch puts on memory which is to be copied on write.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self.fingerprint, self._differ = module, fingerprint(module), False

    def mark(self) -> None:
        """Take the module as it is now for unchanged."""
        self._tables, self._keys = zip(*held_by(self._module), strict=True)
        parts = list(self._module.modules())
        self._growing: list[Any] = [part._modules for part in parts if part._modules]
        self._growing += [x for m in parts[1:] for x in (m._forward_hooks, m._forward_pre_hooks)]
        self._marked, self._unmarked = [], []
        for tensor in tensors_of(self._module):
            try:
                torch._lazy_clone(tensor)  # The clone is dropped, so nothing is ever copied.
                self._marked.append(tensor)
            except RuntimeError:  # The memory is not torch's, as that of a mapped file.
                self._unmarked += [] if tensor.is_inference() else [tensor]
        self._held, self._versions = self._held_now(), self._versions_now()

    def are_same(self) -> bool:
        with suppress(RuntimeError):  # Another tensor in a weight's place has no one answer to ==.
            if self._differ or self._held_now() != self._held:
                return False
            if not all(map(_is_unwritten, self._marked)) or self._versions_now() != self._versions:
                self._differ = fingerprint(self._module) != self.fingerprint
                if not self._differ:
                    self.mark()
            return not self._differ
        return False

    def require_same(self) -> None:
        if not self.are_same():
            raise UsageError("its weights or settings have changed. Accelerate it again.")

    def _held_now(self) -> list[Any]:
        return [sum(map(len, self._growing)), *map(dict.get, self._tables, self._keys)]

    def _versions_now(self) -> list[tuple[int, int]]:
        return [(tensor._version, tensor.data_ptr()) for tensor in self._unmarked]
