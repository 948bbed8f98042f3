"""Folding an image's preprocessing into the graph, so that the engine takes raw frames."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from labkit.base.files import StrPath, user_path
from labkit.base.records.input_contract import (
    COLOURS,
    LAYOUTS,
    InputContract,
    Normalisation,
    Statement,
    checked_shape,
    free_or_fixed,
    spelt,
)
from labkit.errors import RewriteError, UsageError
from labkit.graph.analysis import fed_inputs
from labkit.graph.expressions import FP32, Term, Writer
from labkit.graph.model_file import load_model, rewrite_file, save_model

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_USUAL_COLOUR = {1: "grey", 3: "RGB", 4: "RGBA"}
# ITU-R BT.601, which OpenCV, Pillow and torchvision all use.
_LUMA = {"R": 0.299, "G": 0.587, "B": 0.114}
Size = tuple[int | None, ...]


def find_image_input(model: ir.Model, name: str | None) -> ir.Value:
    """The input called `name`; without one, the only input that can be an image."""
    inputs = fed_inputs(model.graph)
    listed = "; ".join(f"{value.name!r}, {value.dtype} {value.shape}" for value in inputs)
    if name is not None:
        found = [value for value in inputs if value.name == name]
    elif len(inputs) > 1:
        found = [value for value in inputs if value.dtype in _FLOATS and _layouts(value)]
    else:
        found = inputs
    if len(found) != 1:
        fault = "cannot tell which input is the image" if name is None else f"no input is {name!r}"
        raise UsageError(f"{fault}. The model takes {listed or 'nothing'}. Name it with input=.")
    (image,) = found
    if not isinstance(image.type, ir.TensorType) or image.dtype not in _FLOATS:
        raise RewriteError(
            f"input {image.name!r} is {image.dtype}, not floating point, so the model seems to do "
            "its own preprocessing already"
        )
    return image


def expectations(model: ir.Model, image: ir.Value, **given: Any) -> InputContract:
    """What the caller has to do for this input today.

    Each field is as `given`, else as in the contract that the model carries, else as is usual.
    """
    if image.shape is None or len(image.shape) not in map(len, LAYOUTS):
        raise RewriteError(
            f"input {image.name!r} has the shape {image.shape}; an image has 2 to 4 axes"
        )
    carried = InputContract.of_model(model, image.name)
    known = {k: v for k, v in [*(vars(carried) if carried else {}).items(), *given.items()] if v}
    if "normalisation" not in known and not carried:
        raise UsageError(
            "say how the model's input is normalised, since the graph does not show it: for "
            "example normalisation=labkit.models.IMAGENET, or {'mean': 0.5, 'std': 0.5}"
        )
    layout = spelt("model_layout", known.get("layout") or _only_layout(image), LAYOUTS)
    if len(layout) != len(image.shape):
        raise UsageError(f"input {image.name!r} has the shape {image.shape}, which is not {layout}")
    sizes = dict(zip(layout, free_or_fixed(image.shape), strict=True))
    usual = _USUAL_COLOUR.get(sizes.get("C", 1) or 0, "RGB")
    colour = spelt("model_colour", known.get("colour", usual), COLOURS)
    sizes["C"] = sizes.get("C") or COLOURS[colour]
    assert image.name and image.dtype
    return InputContract(
        image.name,
        layout,
        image.dtype.numpy().name,
        tuple(sizes[letter] for letter in layout),
        colour,
        known.get("normalisation"),
        known.get("resize", "half_pixel"),
    )


def _layouts(value: ir.Value) -> list[str]:
    """The layouts in which the value has as many channels as an image."""
    shape = () if value.shape is None else free_or_fixed(value.shape)
    fitting = (layout for layout in LAYOUTS if len(layout) == len(shape) and "C" in layout)
    return [layout for layout in fitting if shape[layout.index("C")] in _USUAL_COLOUR]


def _only_layout(image: ir.Value) -> str:
    layouts = _layouts(image)
    if len(layouts) != 1:
        raise UsageError(
            f"cannot tell which axis of {image.name!r}, {image.shape}, holds 1, 3 or 4 colour "
            f"channels. Pass model_layout, one of: {', '.join(LAYOUTS)}"
        )
    return layouts[0]


def change_layout(image: Term, have: str, want: str) -> Term:
    """Axes that only one of the layouts has are of size 1."""
    if gone := [axis for axis, letter in enumerate(have) if letter not in want]:
        image = image.along("Squeeze", *gone)
    kept = [letter for letter in have if letter in want]
    order = [kept.index(letter) for letter in want if letter in kept]
    if order != sorted(order):
        image = image.transpose(*order)
    if new := [axis for axis, letter in enumerate(want) if letter not in have]:
        image = image.along("Unsqueeze", *new)
    return image


def change_colour(image: Term, have: str, want: str) -> Term:
    """Reorder, drop, repeat or mix the channels of an NCHW image."""

    def channels(letters: str) -> Term:
        indices = [0 if have == "grey" else have.index(letter) for letter in letters]
        return image.take(indices, axis=1)

    if have == want:
        return image
    if "A" in want and "A" not in have:
        raise RewriteError(f"the model takes {want}, and a {have} frame has no alpha to give it")
    if want != "grey":
        return channels(want)
    red, green, blue = (channels(letter) * weight for letter, weight in _LUMA.items())
    return red + green + blue


def resize_image(image: Term, shape: Size, size: tuple[int, int], convention: str) -> Term:
    """Resize an NCHW image of this `shape` bilinearly, without antialiasing."""
    writer, (batch, channels, *old) = image.writer, shape
    if (
        writer.opset < 11
    ):  # Resize has no conventions yet, and a newer opset could change the model.
        for axis, before, after in zip((2, 3), old, size, strict=True):
            if before is None:
                raise RewriteError(
                    f"opset {writer.opset} cannot resize frames of any size. Give a fixed "
                    "frame_size, or export the model at opset 11 or later."
                )
            image = _blend_neighbours(image, axis, before, after, convention)
        return image

    if batch and channels:
        sizes = writer.constant([batch, channels, *size])
    else:
        sizes = image.sizes(0, 2).apply("Concat", writer.constant(size), axis=0)
    # The region and the scales have to be empty, and from opset 13 on left out.
    unused = writer.constant([], FP32) if writer.opset < 13 else None
    inputs = image, unused, unused, sizes
    return writer.op("Resize", *inputs, mode="linear", coordinate_transformation_mode=convention)


def normalise(image: Term, normalisation: Normalisation) -> Term:
    """Subtracts first: in fp16, pixel * gain + offset would cancel the digits that it has."""
    gain, offset = normalisation.affine()
    if offset.any():
        image = image - _along(image, 1, -offset / gain)
    return image if (gain == 1).all() else image * _along(image, 1, gain)


def _blend_neighbours(image: Term, axis: int, before: int, after: int, convention: str) -> Term:
    steps = np.arange(after)
    position = {
        "half_pixel": (steps + 0.5) * before / after - 0.5,
        "align_corners": steps * (before - 1) / max(after - 1, 1),
        "asymmetric": steps * before / after,
    }[convention].clip(0, before - 1)
    low, high = image.take(np.floor(position), axis), image.take(np.ceil(position), axis)
    return low + (high - low) * _along(image, axis, position % 1)


def _along(image: Term, axis: int, values: np.ndarray) -> Term:
    shape = [-1 if index == axis else 1 for index in range(4)]
    return image.writer.constant(values.reshape(shape).tolist(), FP32)


def fold_preprocessing(
    source: StrPath,
    destination: StrPath,
    *,
    colour: str,
    frame_size: Sequence[int | None] | None = None,
    layout: str = "NHWC",
    name: str = "frame",
    normalisation: Normalisation | Mapping[str, Any] | None = None,
    resize: str | None = None,
    input: str | None = None,
    model_colour: str | None = None,
    model_layout: str | None = None,
    model_size: Sequence[int] | None = None,
) -> InputContract:
    """Write a copy whose image `input` gives way to a uint8 frame, and return its contract.

    `colour`, `frame_size` (height, width; None for any), `layout` and `name` describe the frame.
    The rest describe the model, and default to the contract that it carries, if it has one.
    `resize` is half_pixel otherwise. `model_size` is for a model that takes any size.
    """
    model = load_model(source)
    if (opset := model.opset_imports.get("", 0)) < 7:
        raise RewriteError(
            f"{source} has opset {opset}; folding needs 7 or later, as TensorRT does"
        )
    image = find_image_input(model, input)
    network = expectations(
        model,
        image,
        layout=model_layout,
        colour=model_colour,
        normalisation=None if normalisation is None else Normalisation.of(normalisation),
        resize=resize,
    )
    layout, colour = spelt("layout", layout, LAYOUTS), spelt("colour", colour, COLOURS)
    have, resized_to = _sizes(network, frame_size, model_size)
    batch = _axes(network).get("N", 1)
    if "N" not in layout and batch not in (1, None):
        raise UsageError(f"the model takes batches of {batch}, so the layout needs an N: N{layout}")
    axes = {"N": batch, "C": COLOURS[colour], "H": have[0], "W": have[1]}
    contract = InputContract(
        name,
        layout,
        "uint8",
        tuple(axes[letter] for letter in layout),
        colour,
        network.normalisation,
        network.resize if resized_to else None,
        applied_by="engine",
    )

    if not name:
        raise UsageError("the frame needs a name")
    others = [value for value in model.graph.inputs if value is not image]
    if name in [value.name for value in (*others, *model.graph.outputs)]:
        raise UsageError(
            f"the frame cannot be called {name!r}: another input or an output is. Pass name=."
        )

    frame = ir.val(name, ir.DataType.UINT8, _frame_shape(contract, network, image))
    writer = Writer(f"preprocess_{name}", opset)
    pixels = _preprocess(writer.read(frame), contract, network, resized_to)
    # The old input becomes the last node's output, so whatever read it, at any depth, still does.
    model.graph.inputs[model.graph.inputs.index(image)] = frame
    assert image.dtype
    last = ir.node("Cast", [pixels.value], {"to": int(image.dtype)}, outputs=[image])
    last.name = f"{writer.prefix}/result"
    model.graph.extend([*writer.nodes, last])
    model.graph.sort()
    passes.NameFixPass()(model)  # Inputs and outputs keep their names.
    if opset < 9:  # A Constant node cannot hold integers yet, but a weight can.
        model.ir_version = max(model.ir_version, 4)  # From here on, a weight need not be an input.
        passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    contract.store_in(model)
    save_model(model, destination, source=source)
    return contract


def attach_contract(source: StrPath, destination: StrPath, contract: Statement) -> Path:
    """Write a copy of the model that carries `contract`. Engines built from it do as well."""
    if not isinstance(contract, InputContract):
        contract = InputContract.from_dict(contract)
    rewrite_file(source, destination, contract.store_in)
    return user_path(destination)


def _preprocess(
    frame: Term, camera: InputContract, network: InputContract, size: tuple[int, int] | None
) -> Term:
    # TensorRT allows nothing but a cast on uint8. It fuses the steps, so no copy comes of it.
    pixels = change_layout(frame.cast(FP32), camera.layout, "NCHW")
    pixels = change_colour(pixels, camera.colour, network.colour)
    channels, axes = COLOURS[network.colour], _axes(camera)
    if size and camera.resize:
        shape = (axes.get("N", 1), channels, axes["H"], axes["W"])
        pixels = resize_image(pixels, shape, size, camera.resize)
    if network.normalisation:
        if (count := len(network.normalisation.affine()[0])) not in (1, channels):
            raise UsageError(
                f"the normalisation is for {count} channels, and the model takes {channels}"
            )
        pixels = normalise(pixels, network.normalisation)
    return change_layout(pixels, "NCHW", network.layout)


def _axes(contract: InputContract) -> dict[str, int | None]:
    return dict(zip(contract.layout, contract.shape, strict=True))


def _sizes(
    network: InputContract,
    frame_size: Sequence[int | None] | None,
    model_size: Sequence[int] | None,
) -> tuple[Size, tuple[int, int] | None]:
    """The frame's height and width, and what they are resized to, if they are."""
    declared: Size = (_axes(network)["H"], _axes(network)["W"])
    want = declared if model_size is None else _pair("model_size", model_size)
    if any(fixed not in (None, size) for fixed, size in zip(declared, want, strict=True)):
        raise UsageError(f"model_size is {want}, but the model only takes {declared}")
    have = want if frame_size is None else _pair("frame_size", frame_size)
    if all(size in (None, given) for size, given in zip(want, have, strict=True)):
        return have, None
    height, width = want
    if height is None or width is None:
        raise UsageError(f"the model takes {want}, so say what to resize to with model_size")
    return have, (height, width)


def _pair(what: str, given: Sequence[int | None]) -> Size:
    size = checked_shape(given)
    if len(size) != 2:
        raise UsageError(f"{what} is (height, width), not {given!r}")
    return size


def _frame_shape(camera: InputContract, network: InputContract, image: ir.Value) -> ir.Shape:
    """A free axis that passes through keeps its name, which may tie it to other inputs."""
    assert image.shape is not None
    free = zip(network.layout, image.shape, free_or_fixed(image.shape), strict=True)
    names = {
        letter: axis
        for letter, axis, size in free
        if size is None and not isinstance(axis, int) and (letter == "N" or not camera.resize)
    }
    axes = _axes(camera).items()
    return ir.Shape([size or names.get(letter, f"{camera.name}_{letter}") for letter, size in axes])
