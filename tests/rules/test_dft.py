"""The DFT and STFT rewrites against NumPy's transforms."""

import numpy as np
import pytest
import torch
from rewriting import assert_engine, assert_exact, rewritten

from labkit.errors import RewriteError

KINDS = ("fft", "ifft", "rfft", "irfft")


def declared(shape):
    return f"float[{','.join(map(str, shape))}]"


def pairs(numbers):
    parts = [numbers.real, numbers.imag] if np.iscomplexobj(numbers) else [numbers]
    return np.stack(parts, -1).astype(np.float32)


def case(graph_file, kind, shape, axis, length=None, *, real=False, free=(), opset=20, fed=False):
    """`free` are the dynamic axes. With `fed`, the length is an input."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=shape) + (0 if real or kind == "rfft" else 1j * rng.normal(size=shape))
    x, y = pairs(signal), pairs(getattr(np.fft, kind)(signal, length, axis + (axis < 0)))
    how = f"inverse={int(kind[0] == 'i')}, onesided={int('r' in kind)}"
    given = {"length": np.array(length)} if length else {}
    names = ["x", "length" if length else '""']
    if opset < 20:
        how += f", axis={axis}" * (axis != 1)
    elif axis != -2:
        names.append("axis")
    sizes = [f"n{i}" if i in free else size for i, size in enumerate(x.shape)]
    text = (
        f"g ({declared(sizes)} x {', int64 length' * fed}) => ({declared('?' * y.ndim)} y) "
        f"{{ y = DFT<{how}>({', '.join(names)}) }}"
    )
    path = graph_file(text, opset=opset, axis=np.array(axis), **({} if fed else given))
    return path, {"x": x} | (given if fed else {}), {"y": y}


@pytest.mark.parametrize("seed", range(64))
def test_it_is_the_transform(graph_file, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 12, rank := rng.integers(1, 5)).tolist()
    length = int(rng.integers(1, 16)) if rng.random() < 0.6 else None
    options = {
        "real": seed % 4 < 2 and rng.random() < 0.5,
        "free": np.flatnonzero(rng.random(rank) < 0.4),
        "opset": rng.choice([17, 20]),
        "fed": bool(length and rng.random() < 0.3),
    }
    axis = int(rng.integers(rank) - rng.choice([0, rank + 1]))
    assert_exact(*case(graph_file, KINDS[seed % 4], shape, axis, length, **options))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "length"), [(16000, None), (700, 65536), (3000, 1031), (1500, 2 * 1033)]
)
def test_long_signals_are_factored_and_primes_too(graph_file, kind, size, length):
    path, inputs, expected = case(graph_file, kind, (2, size), 1, length, free=[0])
    assert_exact(path, inputs, expected)
    assert path.with_name("out.onnx").stat().st_size < 4e6


@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "shape", "length", "free"),
    [
        ("rfft", (2, 20, 3), 24, [0]),
        pytest.param("ifft", (2, 20, 3), 24, [0, 1], marks=pytest.mark.slow),
        pytest.param("irfft", (2, 65, 3), None, [0, 1], marks=pytest.mark.slow),
        pytest.param("rfft", (2, 16000), None, [0], marks=pytest.mark.slow),
        pytest.param("irfft", (2, 32769), None, [0], marks=pytest.mark.slow),
        pytest.param("fft", (2, 4099), None, [0], marks=pytest.mark.slow),
    ],
)
def test_it_is_the_transform_in_an_engine(graph_file, kind, shape, length, free, precision):
    path, inputs, expected = case(graph_file, kind, shape, 1, length, free=free)
    sizes = inputs["x"].shape
    ends = [tuple(n + step * (i in free) for i, n in enumerate(sizes)) for step in (-1, 0, 9)]
    assert_engine(path, inputs, expected, precision, profiles={"x": tuple(ends)})


class Spectral(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.weight = norm, torch.nn.Parameter(torch.randn(4, 12, 6, 2))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x, norm=self.norm) * torch.view_as_complex(self.weight)
        return torch.fft.irfft2(spectrum, x.shape[2:], norm=self.norm)


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_a_spectral_convolution_from_torch_is_repaired(check, norm):
    result = check(Spectral(norm), torch.randn(2, 4, 12, 10), precision="fp16")
    assert {finding.code for finding in result.findings} == {"dft"}
    assert result.status == "repaired", result.verdict


def test_a_chain_in_a_branch_is_rewritten(graph_file):
    path = graph_file(
        """g (float[2,6,2] x, int64 length, bool on) => (float[2,?,2] y) {
            y = If(on) <
                then_branch = a () => (float[2,?,2] u) { f = DFT(x, length)  u = DFT(f, length) },
                else_branch = b () => (float[2,?,2] v) { v = Identity(x) }>
        }"""
    )
    x = np.random.default_rng(0).normal(size=(2, 6, 2)).astype(np.float32)
    assert_exact(path, {"x": x, "length": np.array(7), "on": np.array(True)})


def test_an_axis_that_is_an_input_is_declined(graph_file):
    path = graph_file('g (float[4,4,2] x, int64 a) => (float[4,4,2] y) { y = DFT(x, "", a) }')
    with pytest.raises(RewriteError, match="'make_y' needs a constant axis"):
        rewritten(path)


def short_time_case(graph_file, seed):
    rng, parts, windowed = np.random.default_rng(seed), 1 + seed % 2, seed % 3 < 2
    length, step, onesided = int(rng.integers(2, 20)), int(rng.integers(1, 9)), seed % 4 == 0
    x = rng.normal(size=(2, 50, parts)).astype(np.float32)
    window = rng.random(length, np.float32) if windowed else np.ones(length, np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][:parts], length, 1)[:, ::step]
    y = np.fft.fft(frames * window)[..., : length // 2 + 1 if onesided else length]
    rest = "window" if windowed else '"", length'
    text = (
        f"g (float[n,t,{parts}] x, float[{length}] window) => (float[n,?,?,2] y) "
        f"{{ y = STFT<onesided={int(onesided)}>(x, step, {rest}) }}"
    )
    path = graph_file(text, step=np.array(step), length=np.array(length))
    return path, {"x": x, "window": window}, {"y": pairs(y)}


@pytest.mark.parametrize("seed", range(12))
def test_it_is_the_short_time_transform(graph_file, seed):
    assert_exact(*short_time_case(graph_file, seed))


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize(("seed", "precision"), [(0, "fp32"), (1, "fp16"), (8, "fp16")])
def test_it_is_the_short_time_transform_in_an_engine(graph_file, seed, precision):
    path, inputs, expected = short_time_case(graph_file, seed)
    ends = tuple((2, size, inputs["x"].shape[2]) for size in (30, 50, 90))
    assert_engine(path, inputs, expected, precision, profiles={"x": ends})
