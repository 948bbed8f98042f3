"""Reading and writing ONNX files."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from labkit.base.files import StrPath, scratch_folder, sha256, user_path
from labkit.errors import UsageError

_NOT_ONNX = (
    "{} is not an ONNX model, or it is cut short. If it is a Git LFS pointer, run: git lfs pull. "
    "For a torch checkpoint or a safetensors file, give labkit check a module:function that "
    "returns the model. For a TensorRT engine, give the ONNX file that it was built from."
)
# The most that a protobuf message can hold.
MOST_BYTES = 2**31 - 1
# Protobuf holds 2 GiB at most; larger weights have to go to a file of their own.
INLINE_LIMIT = 1 << 30
_NOTES = ("onnx.StringStringEntryProto.value", "onnx.GraphProto.name")
Result = TypeVar("Result")


def load_model(path: StrPath) -> ir.Model:
    """Read the graph, and check that its external weights are all there. They load on use."""
    path = user_path(path)
    if not path.is_file():
        raise UsageError(f"{path} is not a file")
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(
            f"{path} is not an ONNX model: it is over the 2 GiB that one ONNX file can hold. "
            "Export it with its weights as external data."
        )
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError, RecursionError) as error:
        raise UsageError(_NOT_ONNX.format(path)) from error
    if not model.graph.outputs or not model.opset_imports:
        raise UsageError(_NOT_ONNX.format(path))
    homes = path.parent.resolve(), path.resolve().parent
    for tensor in _external_tensors(model):
        tensor.base_dir = path.parent.absolute()
        location = Path(tensor.location)
        if location.is_absolute() or ".." in location.parts:
            raise UsageError(f"{path} points outside its folder for weights: {location}")
        file = path.parent / location
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {location}, which is missing")
        if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise UsageError(f"{file} is cut short: it ends before the weight {tensor.name!r} does")
        if not any(file.resolve().is_relative_to(home) for home in homes):
            raise UsageError(f"{path} points outside its folder for weights: {location} is a link")
    _follow_links(model, homes[0])
    return model


def _follow_links(model: ir.Model, folder: Path) -> None:
    """Download caches and DVC link files to a store. onnx-ir reads those only by a full path."""
    for value, old in weights(model).items():
        if isinstance(old, ir.ExternalTensor):
            file = Path(old.path).resolve()
            if not file.is_relative_to(folder) or file.stat().st_nlink > 1:
                place = file, old.offset, old.length, old.dtype
                value.const_value = ir.ExternalTensor(*place, shape=old.shape, name=old.name or "")


def save_model(model: ir.Model, path: StrPath, *, source: StrPath | None = None) -> Path:
    """Write `model`. Weights that were external, or are large, go to `<path>.data`.

    Neither the `source` that it was read from nor its weights are ever overwritten.
    """
    path = user_path(path)
    originals = {file.resolve() for file in weight_files(model)}
    originals |= {user_path(source).resolve()} if source else set()
    if clash := originals & {path.resolve(), path.with_name(f"{path.name}.data").resolve()}:
        raise UsageError(f"writing {path} would overwrite {clash.pop()}. Choose another name.")
    external = weight_bytes(model) > INLINE_LIMIT or any(_external_tensors(model))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".save-") as scratch:
        data = f"{path.name}.data" if external else None
        ir.save(model, Path(scratch) / path.name, format="protobuf", external_data=data)
        for file in sorted(Path(scratch).iterdir(), reverse=True):  # The weights go first.
            file.replace(path.with_name(file.name))
    return path


def with_weights_inside(model: ir.Model) -> ir.Model:
    """A copy that saves as one file. onnx-ir's own fails while anything has a view of a weight."""
    copy = model.clone()
    for value, tensor in weights(copy).items():
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    return copy


def save_whole(model: ir.Model, path: Path) -> None:
    """As one file, which is easier to hand on, unless the weights are too large for that."""
    save_model(with_weights_inside(model) if weight_bytes(model) <= INLINE_LIMIT else model, path)


def edit_notes(path: Path, edit: Callable[[str], str]) -> None:
    """Change each doc string, metadata value and graph name in a file, at every depth."""

    def visit(part: Message) -> None:
        for field, held in part.ListFields():
            if field.name == "doc_string" or field.full_name in _NOTES:
                if held and isinstance(held, str):
                    setattr(part, field.name, edit(held))
            elif field.message_type and field.name != "external_data":
                for each in [held] if isinstance(held, Message) else held:
                    visit(each)

    stored = onnx.load(path, "protobuf", load_external_data=False)
    visit(stored)
    onnx.save(stored, path, "protobuf")


def rewrite_file(
    source: StrPath, destination: StrPath, rewrite: Callable[[ir.Model], Result]
) -> Result:
    """Write a copy of `source` that `rewrite` has changed in place, and return what that gave."""
    model = load_model(source)
    result = rewrite(model)
    save_model(model, destination, source=source)
    return result


@contextmanager
def as_file(model: ir.Model) -> Iterator[Path]:
    """The model in a scratch folder of its own, for the length of the block."""
    with scratch_folder() as scratch:
        yield save_model(model, scratch / "model.onnx")


def fingerprint(path: StrPath, model: ir.Model | None = None) -> str:
    """A hash of the file and its external weights. Pass `model` if it is already loaded."""
    model = load_model(path) if model is None else model
    return sha256(user_path(path), *weight_files(model))


def written_hash(path: Path) -> str:
    """A hash of a scratch graph and the weights that were written beside it. Nothing is parsed."""
    return sha256(*sorted(path.parent.glob(f"{path.stem}.*")))


def weights(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {value: value.const_value for value in values if value.const_value is not None}


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def weight_files(model: ir.Model) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors(model)})


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node: in the main graph, in subgraphs and in local functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    yield from weights(model).values()
    for node in all_nodes(model):
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield attribute.as_tensor()


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)]
