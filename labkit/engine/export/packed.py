"""Unpacking sequences in a trace."""

import torch
from torch import Tensor

from labkit.engine.export.trace_values import is_length_of


def padded(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: int | Tensor
) -> tuple[Tensor, Tensor]:
    """What `pad_packed_sequence` calls.

    The exporter's own pads with 0 to the length before packing, and gives the lengths as int32.
    """
    rows, lengths = torch._pad_packed_sequence(data, batch_sizes, False, 0.0, len(batch_sizes))
    lengths = lengths.long()
    if is_length_of(length, batch_sizes):
        length = lengths.max()
    steps = torch.arange(length, device=rows.device)  # type: ignore[arg-type]
    rows = rows.index_select(0, steps.clamp(max=rows.shape[0] - 1))
    rows = torch.where((steps[:, None] < lengths.to(rows.device))[..., None], rows, padding)
    return rows.transpose(0, 1) if batch_first else rows, lengths
