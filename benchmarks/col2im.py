"""The Col2Im repair as an engine, beside torch's fold. It needs a GPU."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import labkit

# Channels, the image's side, and the block's side, stride and padding.
CASES = [(64, 128, 3, 1, 1), (40, 108, 7, 3, 3), (3, 512, 16, 16, 0)]


def race(folder: Path, channels: int, side: int, block: int, stride: int, padding: int) -> None:
    fold = torch.nn.Fold(side, block, padding=padding, stride=stride).eval()
    columns = functional.unfold(torch.randn(4, channels, side, side), block, 1, padding, stride)
    source = labkit.export_onnx(fold, {"input": columns}, folder / "fold.onnx")
    repaired = labkit.check_model(source, {"input": columns}, out=folder / "check").repaired
    columns = columns.cuda()
    call = labkit.Runner(labkit.build_engine(repaired or source)).prepare({"input": columns})
    contenders = labkit.checked_contenders("engine", call, fold(columns), "fp32")
    contenders |= labkit.checked_contenders("torch", partial(fold, columns), fold(columns), "fp32")
    print(f"4×{channels}×{side}×{side}, blocks of {block}, stride {stride}")
    print(labkit.time_contenders(contenders).table(over="torch + graph").to_string())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            race(Path(scratch), *case)
