"""Which values of a running trace the inputs' data decides, and which of their sizes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

Value = Any
"""One of TorchScript's, whose class has no annotations."""
traced = torch._C._get_value_trace  # type: ignore[attr-defined]
_SIZES_ONLY = {"aten::size", "aten::_shape_as_tensor", "aten::numel", "aten::dim"}
_SELECTING = {
    *("aten::argwhere", "aten::masked_select", "aten::nonzero", "aten::nonzero_numpy"),
    *("aten::_unique2", "aten::unique_consecutive", "aten::unique_dim", "torchvision::nms"),
}
_ARRANGING = {"aten::cat", "aten::flatten", "aten::reshape", "aten::slice", "aten::view"}
_WRITING = (
    *("aten::copy", "aten::index_add", "aten::index_copy", "aten::index_put"),
    *("aten::masked_scatter", "aten::scatter", "aten::type_as"),
)


class Dependence:
    """A size that the data decides is a varying value like any other."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._varying = {value.unique() for value in inputs}
        self._open: dict[int, set[int]] = {}
        """For each value seen so far, the axes whose size the data decides."""

    def varies(self, value: Value) -> bool:
        self._catch_up(value)
        return value.unique() in self._varying

    def length_varies(self, value: Value) -> bool:
        self._catch_up(value)
        return 0 in self._open_axes(value)

    def overwritten(self, value: Value) -> None:
        """It now holds varying data, and so may the views that were taken of it."""
        if not self.varies(value):
            self._varying.add(value.unique())
            self._open.clear()

    def _open_axes(self, value: Value) -> set[int]:
        return self._open.get(value.unique(), set())

    def _any_varies(self, values: Iterable[Value]) -> bool:
        return any(value.unique() in self._varying for value in values)

    def _catch_up(self, last: Value) -> None:
        """A value's number is higher than those of the values that it is made from."""
        pending, unseen = [last], {}
        while pending:
            value = pending.pop()
            if value.unique() not in self._open and value.unique() not in unseen:
                unseen[value.unique()] = value
                pending += value.node().inputs()
        for number, value in sorted(unseen.items()):
            if self._gives_varying(value.node()):
                self._varying.add(number)
            self._open[number] = self._axes_opened(value)

    def _gives_varying(self, node: Any) -> bool:
        if _is_packed_batch(node):
            return False
        if node.kind() not in _SIZES_ONLY:
            return self._any_varies(node.inputs())
        measured, *axis = node.inputs()
        axes = self._open_axes(measured)
        if axes and axis:
            return axis[0].toIValue() % len(_sizes(measured)) in axes
        return bool(axes) and node.kind() != "aten::dim"

    def _axes_opened(self, value: Value) -> set[int]:
        """A trace has sizes and no rules for them, so an axis is followed by its size."""
        node, sizes = value.node(), _sizes(value)
        if not sizes:
            return set()
        if node.kind() == "prim::ListUnpack":
            node = node.inputsAt(0).node()
        kind, operands = node.kind(), list(_operands(node))
        if kind.startswith(_WRITING):
            return self._open_axes(operands[0])
        known = [(n, i in self._open_axes(x)) for x in operands for i, n in enumerate(_sizes(x))]
        carried = {axis for axis, size in enumerate(sizes) if (size, True) in known}
        new = {axis for axis, size in enumerate(sizes) if (size, False) not in known}
        scripted = operands[0].node().s("name") if kind == "prim::CallFunction" else ""
        if "nms" in scripted or (kind == "aten::where" and len(operands) == 1):
            kind = "aten::nonzero"
        if kind in _SELECTING:
            return {0} if self._any_varies(_deciding(kind, operands)) else set()
        if kind == "aten::index" and self._any_varies(filter(_is_mask, operands[1:])):
            return carried | {next(axis for axis, x in enumerate(operands[1:]) if _sizes(x))}
        follows = any(is_open for _, is_open in known)
        sized = kind != "aten::select" and self._any_varies(_deciding(kind, operands))
        if sized or (follows and kind in _ARRANGING):  # Some axis is open, even if all look fixed.
            return carried or new or set(range(len(sizes)))
        return (carried or new) if follows else set()


def sources(value: Value) -> Iterator[Value]:
    """The value, and all whose data it is computed from."""
    pending, visited = [value], set()
    while pending:
        value = pending.pop()
        if value.unique() not in visited:
            visited.add(value.unique())
            yield value
            if value.node().kind() not in _SIZES_ONLY:
                pending += value.node().inputs()


def is_length_of(number: object, tensor: torch.Tensor) -> bool:
    """Whether the trace took the number from that tensor's size."""
    origins = sources(traced(number)) if torch.is_tensor(number) else ()
    measured = (x.node().inputsAt(0) for x in origins if x.node().kind() == "aten::size")
    return any(x.unique() == traced(tensor).unique() for x in measured)


def _deciding(kind: str, operands: list[Value]) -> list[Value]:
    """Those whose values can set a size of the result."""
    if kind in ("aten::masked_select", "aten::repeat_interleave"):
        return operands[1:]
    if kind in {*_SELECTING, "aten::arange"}:
        return operands
    return [value for value in operands if value.type().kind() == "IntType"]


def _operands(node: Any) -> Iterator[Value]:
    for value in node.inputs():
        listed = value.node().kind() == "prim::ListConstruct"
        yield from value.node().inputs() if listed else [value]


def _sizes(value: Value) -> list[int]:
    return value.type().sizes() if value.isCompleteTensor() else []


def _is_packed_batch(node: Any) -> bool:
    """Whether it is `batch_sizes[0]`. Every row has a first step, whatever its length."""
    if node.kind() != "aten::select" or node.inputsAt(2).toIValue() != 0:
        return False
    whole = node.inputsAt(0)
    return bool(whole.node().kind() == "aten::_pack_padded_sequence" and whole.offset() == 1)


def _is_mask(value: Value) -> bool:
    return bool(_sizes(value)) and value.type().scalarType() == "Bool"
