"""A model's state between calls. It stays at its addresses, so a CUDA graph need not be changed."""

from collections.abc import Mapping

import torch


class State:
    """`links` give each tensor's new value among the graph's outputs."""

    def __init__(self, first: Mapping[str, torch.Tensor], links: Mapping[str, str]) -> None:
        self._first, self._links, self.outputs = first, links, set(links.values())
        with torch.inference_mode(False):  # A call writes to them, in whichever mode it is made.
            self.tensors = {name: tensor.clone() for name, tensor in first.items()}
        # Tensors of one type are copied in one launch.
        self._groups: dict[torch.dtype, tuple[list[torch.Tensor], list[str]]] = {}
        for name, tensor in self.tensors.items():
            own, sources = self._groups.setdefault(tensor.dtype, ([], []))
            own.append(tensor)
            sources.append(links[name])

    def take(self, outputs: Mapping[str, torch.Tensor]) -> None:
        for own, sources in self._groups.values():
            torch._foreach_copy_(own, [outputs[name] for name in sources])

    def reset(self) -> None:
        self.take({new: self._first[name] for name, new in self._links.items()})

    def copy(self) -> "State":
        twin = State(self._first, self._links)
        twin.take({new: self.tensors[name] for name, new in self._links.items()})
        return twin
