"""From a picture's file to what the model takes."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from PIL import Image, ImageOps

from labkit.check.user_function import find_function, names_a_function, users_code
from labkit.errors import UsageError, summary
from labkit.graph.analysis import declared_shape
from labkit.records.input_contract import InputContract
from labkit.records.pixels import IMAGENET, Normalisation
from labkit.shapes import Shape

PRESETS = {"imagenet": IMAGENET, "unit": Normalisation(), "raw": None}
_HOW = (
    f"Give --preprocess one of {', '.join(PRESETS)}; an input contract's fields as JSON; or "
    "module:function, which takes a PIL image and returns the model's inputs."
)


def preprocessor(
    how: Any, inputs: Sequence[ir.Value], sizes: Mapping[str, Shape], model: ir.Model | None
) -> Callable[[Path], Any]:
    """`sizes` stand in for the axes that the model leaves free."""
    if names_a_function(how) or callable(how):
        function = how if callable(how) else find_function(how, _HOW)
        return partial(_by_function, function, str(how), inputs)
    if len(inputs) != 1:
        raise UsageError(f"the model has {len(inputs)} inputs, and a picture is one. {_HOW}")
    (value,) = inputs
    stored = model and InputContract.of_model(model, value.name)
    if not how and not stored:
        raise UsageError(f"the model does not say how its pictures are prepared. {_HOW}")
    if len(shape := sizes.get(value.name or "") or declared_shape(value) or ()) not in (2, 3, 4):
        raise UsageError(f"the input {value.name!r} has not the shape of a picture. {_HOW}")
    last = shape[-1] in (1, 3, 4) and (len(shape) < 3 or shape[-3] not in (1, 3))
    layout = ("NHWC" if last else "NCHW")[-len(shape) :] if len(shape) > 2 else "HW"
    colour = {1: "grey", 4: "RGBA"}.get(shape[layout.index("C")] if "C" in layout else 1, "RGB")
    guess = {"name": value.name, "layout": layout, "dtype": "float32", "colour": colour}
    fields = (stored.as_dict() if stored else guess) | _fields(how)
    if "C" in (layout := str(fields["layout"]).upper()) and len(layout) == len(shape):
        shape = tuple(3 if n < 0 and a == "C" else n for a, n in zip(layout, shape, strict=True))
    return partial(_by_contract, InputContract.from_dict({"shape": shape} | fields), shape)


def _fields(how: Any) -> dict[str, Any]:
    if isinstance(how, str) and how in PRESETS:
        return {"normalisation": PRESETS[how], "applied_by": "caller"}
    try:
        return how.as_dict() if isinstance(how, InputContract) else dict(_parsed(how) or {})
    except (TypeError, ValueError):
        raise UsageError(f"cannot preprocess by {how!r}. {_HOW}") from None


def _parsed(how: Any) -> Any:
    return json.loads(how) if how and isinstance(how, str) else how


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I;16"):  # Pillow would clip it at 255.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the picture {path}: {summary(error)}") from error


def _by_function(
    function: Callable[..., Any], name: str, inputs: Sequence[ir.Value], path: Path
) -> Any:
    picture = _open(path, "RGB")
    with users_code(name):
        made = function(picture)
    rank = len(declared_shape(inputs[0]) or ())
    return made[None] if getattr(made, "ndim", None) == rank - 1 else made  # As torchvision's are.


def _by_contract(contract: InputContract, shape: Shape, path: Path) -> np.ndarray:
    """Without a `resize` in the contract, the picture keeps its proportions and is cropped."""
    layout, colour = contract.layout, contract.colour
    picture = _open(path, "L" if colour == "grey" else "RGBA"[: len(colour)])
    asked = ((contract.shape[i] or shape[i]) for i in map(layout.index, "WH"))
    width, height = (n if n > 0 else own for n, own in zip(asked, picture.size, strict=True))
    fit = Image.Image.resize if contract.resize else ImageOps.fit
    pixels = np.atleast_3d(np.asarray(fit(picture, (width, height), Image.Resampling.BILINEAR)))
    pixels = pixels[..., [2, 1, 0, 3][: len(colour)]] if colour.startswith("BGR") else pixels
    if contract.normalisation and contract.applied_by == "caller":
        gain, offset = contract.normalisation.affine()
        if gain.size not in (1, pixels.shape[2]):
            raise UsageError(f"the normalisation is for {gain.size} channels, and not for {colour}")
        pixels = (pixels * gain + offset).astype(np.float32)
    return np.einsum(f"NHWC->{layout}", pixels[None])
