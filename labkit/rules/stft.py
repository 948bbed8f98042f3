"""STFT, where the signal is complex or not fp32, or the window or the step is not a constant.

The repair gathers the frames, and transforms them as that of `dft` does. A frame's length has to
be fixed.
"""

import onnx_ir as ir

from labkit.errors import RewriteError
from labkit.graph.analysis import is_standard
from labkit.graph.expressions import INT64, Term
from labkit.graph.fourier import Transform
from labkit.graph.sizes import count_to
from labkit.rules.rule import Rule


def match(node: ir.Node) -> str | None:
    """Any STFT, since a 16-bit build is refused for one that is fp32 in the file."""
    message = "TensorRT's STFT takes only a real fp32 signal, with a constant window and step."
    return message if is_standard(node, "STFT") else None


def _stft(
    node: ir.Node, x: Term, step: Term, window: Term | None = None, frame: Term | None = None
) -> Term:
    writer, parts = x.writer, x.shape[2] if len(x.shape) > 2 else 1
    length = (window and window.shape[0]) or (frame and frame.known("frame length").item())
    if not length or not parts:
        raise RewriteError("needs a fixed frame length, and a last axis of fixed size")
    step = step.cast(INT64)
    count = (x.sizes(1, 2) - length) / step + 1
    starts = writer.reshape(count_to(count) * step, -1, 1)
    frames = writer.reshape(x.take(starts + writer.constant(range(length)), 1), -1, length, parts)
    if window:
        frames = frames * window.along("Unsqueeze", 1)
    wanted = length // 2 + 1 if node.attributes.get_int("onesided", 1) else length
    y = Transform(length, length, wanted, parts_in=parts).of(frames)
    return writer.reshape(y, x.sizes(0, 1), count, wanted, 2)


rule = Rule(
    code="stft",
    match=match,
    formula=_stft,
    fix="Use the repaired model, or keep the window as a buffer and the signal in fp32.",
    example="""g (float[1,32,1] x, float[8] window) => (float[1,7,5,2] y)
        <int64 step = {4}> { y = STFT(x, step, window) }""",
)
