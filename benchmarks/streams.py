"""A streaming model beside torch: its error over 1,000 calls, and the time of a call.

    python benchmarks/streams.py OUT_DIR [fp16|fp32]

The model has causal convolutions, a frame difference that starts from None, a GRU and a slow
moving average. It writes OUT_DIR/streams.json, and exits with 1 if any call is out of tolerance.
"""

import copy
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import labkit

CALLS, WIDTH, CHUNK = 1000, 256, 16


class Causal(nn.Conv1d):
    past: torch.Tensor

    def __init__(self, dilation: int) -> None:
        super().__init__(WIDTH, WIDTH, 3, dilation=dilation)
        self.register_buffer("past", torch.zeros(1, WIDTH, 2 * dilation))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whole = torch.cat([self.past, x], -1)
        self.past = whole[..., CHUNK:]
        return x + super().forward(whole).relu() / 2


class Streaming(nn.Module):
    mean: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Causal(2 ** (index % 4)) for index in range(8)))
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(1, WIDTH))
        self.last: torch.Tensor | None = None
        self.hidden: torch.Tensor | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change, self.last = x - (x if self.last is None else self.last), x
        features = self.layers(x + change).mean(-1)
        self.mean.lerp_(features, 0.001)
        self.hidden = self.cell(features - self.mean, self.hidden)
        return self.hidden


def milliseconds(call: Callable[[torch.Tensor], object], chunks: torch.Tensor) -> float:
    """The median call, with the wait for its result."""
    times = []
    for chunk in chunks:
        started = time.perf_counter()
        call(chunk)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


@torch.no_grad()
def main(out: str, precision: str = "fp16") -> bool:
    torch.manual_seed(0)
    model, chunks = Streaming().eval(), torch.randn(CALLS, 1, WIDTH, CHUNK)
    with tempfile.TemporaryDirectory() as folder:
        result = labkit.check_model(model, chunks[0], precision=precision, out=folder)
        print(repr(result))
        if result.bundle is None:
            return False
        bundle = labkit.load(result.bundle)
        expected = torch.stack(list(map(copy.deepcopy(model), chunks)))  # On the CPU, in true fp32.
        chunks = chunks.cuda()
        got = torch.stack(list(map(bundle, chunks))).cpu()
        limit = bundle.manifest.limits
        compared = [labkit.compare(*pair, limit) for pair in zip(got, expected, strict=True)]
        errors = [each.nrmse or 0 for each in compared]
        fixed = bundle.example()
        routes: dict[str, Callable[[torch.Tensor], object]] = {
            "bundle": bundle,
            "bundle.run, state given and returned": lambda x: bundle.run(fixed | {"x": x}),
            "torch": model.cuda(),
        }
        figures = {
            "gpu": torch.cuda.get_device_name(),
            "precision": precision,
            "calls": CALLS,
            "nrmse": {"first": errors[0], "last": errors[-1], "worst": max(errors)},
            "ms": {name: milliseconds(call, chunks) for name, call in routes.items()},
        }
    print(text := json.dumps(figures, indent=2))
    Path(out).mkdir(parents=True, exist_ok=True)
    (Path(out) / "streams.json").write_text(text)
    return all(compared)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
