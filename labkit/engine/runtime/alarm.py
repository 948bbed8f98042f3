"""How a guarded graph tells its caller that a limit was broken, with no wait for the GPU."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import torch

from labkit.base.records.bundle import ALARM
from labkit.errors import UsageError


class Alarm:
    """The GPU sets a flag in the host's memory, where the next call finds it.

    There is one for each cause, after one that a sound run sets. So no run can clear another's.
    """

    def __init__(self, causes: Sequence[str], device: torch.device) -> None:
        self._causes = causes
        with torch.cuda.device(device), torch.inference_mode(False):
            self._pinned = torch.zeros(1 + len(causes), dtype=torch.uint8, pin_memory=True)
            flags = self._pinned.numpy()
            mapped = SimpleNamespace(__cuda_array_interface__=flags.__array_interface__)
            self._on_gpu = torch.as_tensor(mapped, device=device)
        self._on_host, self._quiet = flags[1:].data, bytes(len(causes))
        self.waits = self._on_gpu.data_ptr() != self._pinned.data_ptr()
        """Whether each call has to wait for its own answer, as where the memory is not shared."""

    def watch(self, outputs: Mapping[str, torch.Tensor]) -> None:
        """Queue the setting of the flag, which a CUDA graph can hold."""
        if ALARM in outputs:
            self._on_gpu.scatter_(0, outputs[ALARM], 1)

    def raise_for_earlier_calls(self) -> None:
        if self._on_host != self._quiet:
            self._raise("an earlier call gave NaN in place of its results")

    def raise_for_this_call(self) -> None:
        if any(self._on_gpu[1:].tolist()):
            self._raise("these inputs would give wrong results")

    def _raise(self, what: str) -> None:
        cause = self._causes[self._on_gpu[1:].tolist().index(1)]
        self._on_gpu.zero_().tolist()  # Reading it waits until it is cleared.
        raise UsageError(f"{what}: {cause}")
