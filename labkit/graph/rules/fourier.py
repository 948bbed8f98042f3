"""Fourier transforms, as products with constant matrices.

A signal is (rows, samples, parts), with one part if it is real and two if it is complex.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import constant
from labkit.graph.expressions import INT64, Term, count_to, replace_chain, require_modest
from labkit.graph.rules.rule import Rule

# Past about this length, one product costs more than the passes over memory that factors take.
LONGEST_DENSE = 1024


@dataclass(frozen=True)
class Transform:
    """y[k] = scale · Σ x[j] · exp(sign · 2πi · jk / length), for k < wanted and j < given."""

    length: int
    given: int
    wanted: int
    sign: int = -1
    scale: float = 1.0
    parts_in: int = 2
    parts_out: int = 2

    def of(self, x: Term) -> Term:
        """`x` has any shape that ends in whole signals."""
        require_modest(8 * self.length, "tables")
        if self.length <= LONGEST_DENSE:
            return self._dense(x)
        factor = max(f for f in range(1, math.isqrt(self.length) + 1) if self.length % f == 0)
        return self._factored(x, factor) if factor > 1 else self._as_convolution(x)

    def _turns(self, rows: int, columns: int) -> np.ndarray:
        steps = np.outer(np.arange(rows), np.arange(columns)) % self.length
        return np.exp(self.sign * 2j * np.pi * steps / self.length)

    def _dense(self, x: Term) -> Term:
        turns = self._turns(self.given, self.wanted) * self.scale
        basis = _pairs(np.stack([turns, 1j * turns], 1))[:, : self.parts_in, :, : self.parts_out]
        width = self.given * self.parts_in
        y = x.writer.reshape(x, -1, width) @ basis.reshape(width, -1)
        return x.writer.reshape(y, -1, self.wanted, self.parts_out)

    def _factored(self, x: Term, height: int) -> Term:
        """Cooley and Tukey: as a matrix, transform the columns, turn each entry, then the rows."""
        reshape, width = x.writer.reshape, self.length // height
        rows, columns = math.ceil(self.given / width), math.ceil(self.wanted / height)
        # Each stage takes its share of the scale, so that fp16 holds both.
        share = self.scale ** math.log(height, self.length)
        down = replace(self, length=height, given=rows, wanted=height, scale=share, parts_out=2)
        across = Transform(width, width, columns, self.sign, self.scale / share, 2, self.parts_out)

        x = padded(reshape(x, -1, self.given, self.parts_in), rows * width - self.given)
        x = down.of(reshape(x, -1, rows, width, self.parts_in).transpose(0, 2, 1, 3))
        x = _times(reshape(x, -1, width, height, 2), self._turns(width, height))
        x = across.of(x.transpose(0, 2, 1, 3))
        x = reshape(x, -1, height, columns, self.parts_out).transpose(0, 2, 1, 3)
        return reshape(x, -1, columns * height, self.parts_out).slice(0, self.wanted, 1)

    def _as_convolution(self, x: Term) -> Term:
        """Bluestein, for a prime: jk = (j² + k² - (k - j)²) / 2, so convolve with a chirp."""
        size, root = 1 << (2 * self.length).bit_length(), math.sqrt(self.length)
        distance = np.minimum(np.arange(size), size - np.arange(size))
        chirp = np.exp(self.sign * 1j * np.pi * (distance**2 % (2 * self.length)) / self.length)
        spectrum = np.fft.fft(chirp.conj() * (distance < self.length))

        x = x.writer.reshape(x, -1, self.given, self.parts_in)
        x = _times(padded(x, 2 - self.parts_in, axis=2), chirp[: self.given])
        x = _times(Transform(size, self.given, size, scale=1 / root).of(x), spectrum / root)
        x = Transform(size, size, self.wanted, 1, self.length * self.scale / size).of(x)
        return _times(x, chirp[: self.wanted]).slice(0, self.parts_out, 2)


def of_any_length(
    x: Term, length: Term, wanted: Term, sign: int, parts_in: int, parts_out: int
) -> Term:
    """One unscaled product, with a basis that is made at run time. Sizes are pieces of a shape."""
    writer, given = x.writer, x.sizes(1, 2)
    steps = writer.reshape(count_to(given), -1, 1, 1, 1) * count_to(wanted).along("Unsqueeze", 1)
    # In quarters of a step, since the four entries of a complex product are a quarter turn apart.
    quarters = np.array([[[0, -1]], [[1, 0]]])[:parts_in, :, :parts_out]
    turn = length * 4
    phase = steps * 4 + length * writer.constant(sign * quarters + 6)
    phase = phase - phase / turn * turn - length * 2  # Small angles keep their digits in fp16.
    basis = (phase.cast(x.dtype) / length.cast(x.dtype) * (math.pi / 2)).apply("Cos")
    y = x.apply("Flatten") @ basis.apply("Flatten", axis=2)
    return writer.reshape(y, -1, wanted, parts_out)


def padded(x: Term, count: int | Term, axis: int = 1) -> Term:
    """A signal with this many zeros after it."""
    if not count:
        return x
    return x.apply("Pad", x.writer.constant(np.arange(6) == 3 + axis) * count)


def _pairs(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1)


def _times(x: Term, factors: np.ndarray) -> Term:
    real, imaginary = (x.slice(part, part + 1, -1) for part in (0, 1))
    return real * _pairs(factors) + imaginary * _pairs(1j * factors)


def _dft(node: ir.Node, x: Term, length: Term | None = None, along: Term | None = None) -> Term:
    writer, shape, rank = x.writer, x.shape, len(x.shape)
    usual_axis = 1 if writer.opset < 20 else -2
    axis = along.known("axis").item() if along else node.attributes.get_int("axis", usual_axis)
    axis %= rank
    parts = x.fixed(-1)
    inverse, onesided = (bool(node.attributes.get_int(name)) for name in ("inverse", "onesided"))
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    x = x.transpose(*order)
    rows = x.apply("Flatten", axis=rank - 2)
    rows = writer.reshape(rows, -1, shape[axis] or x.sizes(rank - 2, rank - 1), parts)

    fixed = length.known("length").item() if length and constant(length.value) is not None else None
    if length is None and (size := shape[axis]):
        fixed = 2 * size - 2 if inverse and onesided else size
    if fixed:
        y, shape[axis] = _fixed(rows, shape[axis], parts, fixed, inverse, onesided)
    else:
        y, shape[axis] = _varying(rows, parts, length, inverse, onesided), None
    shape[-1] = 1 if inverse and onesided else 2
    y = writer.reshape(y, x.sizes(0, rank - 2), y.sizes(1, 3))
    y = y.transpose(*np.argsort(order).tolist())
    y.value.shape = ir.Shape(shape)  # ONNX loses the fixed sizes in a Reshape to computed ones.
    return y


def _fixed(
    x: Term, size: int | None, parts: int, length: int, inverse: bool, onesided: bool
) -> tuple[Term, int]:
    """The result, and how long it is."""
    half, to_real = length // 2 + 1, inverse and onesided
    given = min(half if to_real else length, size or length)
    wanted = half if onesided and not inverse else length
    x = x.slice(0, given, 1)
    if size is None:
        x = padded(x, x.writer.constant(given) - x.sizes(1, 2))
    scale = (1 + to_real) / length if inverse else 1
    if to_real:  # Each frequency stands for its mirror image too, unless it is its own.
        x = x * np.where(2 * np.arange(given) % length, 1, 0.5)[:, None]
    sign = 1 if inverse else -1
    return Transform(length, given, wanted, sign, scale, parts, 2 - to_real).of(x), wanted


def _varying(x: Term, parts: int, asked: Term | None, inverse: bool, onesided: bool) -> Term:
    size, to_real = x.sizes(1, 2), inverse and onesided
    length = x.writer.reshape(asked.cast(INT64), 1) if asked else size * 2 - 2 if to_real else size
    half = length / 2 + 1
    x = x.slice(0, half if to_real else length, 1)
    if to_real:
        twice = count_to(x.sizes(1, 2)).along("Unsqueeze", 1) * 2
        x = (twice.equals(0) | twice.equals(length)).where(x, x * 2)
    if inverse:
        x = x / length.cast(x.dtype)
    wanted = half if onesided and not inverse else length
    return of_any_length(x, length, wanted, 1 if inverse else -1, parts, 2 - to_real)


DFT: Rule = Rule(
    code="dft",
    meaning="""DFT, which is torch's `fft`, `rfft` and `irfft`, once for each axis. The repair
    multiplies by a constant basis. A length over 1024 is split into factors, and a prime one
    becomes a convolution. A length that is known only at run time gets one dense basis, computed in
    the engine. The axis has to be a constant.""",
    on=("DFT",),
    message="TensorRT has no DFT, the Fourier transform.",
    repair=lambda model: replace_chain(model, DFT.match, _dft),
    fix="Export with a fixed length: in a rewrite, one that varies costs its square in time and "
    "memory, and is slow past a few hundred samples.",
)


def _stft(
    node: ir.Node, x: Term, step: Term, window: Term | None = None, frame: Term | None = None
) -> Term:
    writer, parts = x.writer, x.fixed(2) if len(x.shape) > 2 else 1
    length = (window and window.shape[0]) or (frame and frame.known("frame length").item())
    if not length:
        raise RewriteError("needs a fixed frame length")
    step = step.cast(INT64)
    count = (x.sizes(1, 2) - length) / step + 1
    starts = writer.reshape(count_to(count) * step, -1, 1)
    frames = writer.reshape(x.take(starts + writer.constant(range(length)), 1), -1, length, parts)
    if window:
        frames = frames * window.along("Unsqueeze", 1)
    wanted = length // 2 + 1 if node.attributes.get_int("onesided", 1) else length
    y = Transform(length, length, wanted, parts_in=parts).of(frames)
    return writer.reshape(y, x.sizes(0, 1), count, wanted, 2)


STFT = Rule(
    code="stft",
    meaning="""STFT, where the signal is complex or not fp32, or the window or the step is not a
    constant. The repair gathers the frames, and transforms them as that of `dft` does. A frame's
    length has to be fixed.""",
    on=("STFT",),  # Any, since a 16-bit build is refused for one that is fp32 in the file.
    message="TensorRT's STFT takes only a real fp32 signal, with a constant window and step.",
    formula=_stft,
    fix="Keep the window as a buffer and the signal in fp32.",
)
