"""The trtexec command that builds what labkit would.

Shapes are checked against the graph first, because trtexec sets an axis that it was not told
about to 1, and only warns.
"""

import os
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from packaging.version import Version

from labkit.base.files import StrPath, cache_dir, digest, user_path
from labkit.base.machine.bootstrap.install import output_of
from labkit.base.shapes import (
    Profile,
    ProfileSpec,
    Shape,
    nearest_profile,
    read_profile,
    require_fitting,
    require_profiles,
    spell_shape,
)
from labkit.engine.backend import OLDEST, backend
from labkit.engine.build import RECIPE
from labkit.engine.options import BuildOptions
from labkit.engine.repaired import converted
from labkit.engine.trtexec.log import parse_runs
from labkit.errors import PrecisionError, UsageError
from labkit.graph.analysis import declared_shapes, fed_inputs
from labkit.graph.model_file import fingerprint, load_model, save_model
from labkit.graph.precision.casts import HALVES
from labkit.graph.rules.sampling.grid_sample import drop_linear_modes

TOOLS = {"TensorRT": "trtexec", "TensorRT-RTX": "tensorrt_rtx"}
PACKAGED_IN = "/usr/src/tensorrt/bin"  # JetPack and NVIDIA's system packages leave it off PATH.


def shape_flags(
    model: ir.Model, profiles: Sequence[Profile], shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    declared = declared_shapes(model.graph)
    given = read_profile(shapes) if isinstance(shapes, Mapping) else None
    if given is None or any(low != high for low, _, high in given.values()):
        raise UsageError(f"shapes takes one shape for each input name, not {shapes!r}")
    loose = dict(declared)
    for value in fed_inputs(model.graph):  # For one that holds sizes, the numbers are its values.
        shape, integer = declared[value.name or ""], value.dtype and value.dtype.is_integer()
        if integer and shape is not None and len(shape) <= 1 and -1 not in shape:
            loose[value.name or ""] = None
    require_profiles(profiles, loose)
    require_fitting(given, loose, "shapes")
    # Without the inputs of fixed shape: trtexec refuses to be told those of a static graph.
    *ranges, given = (
        {name: three for name, three in profile.items() if set(three) != {declared[name]}}
        for profile in (*(profiles or [{}]), given)
    )
    timed = {name: three[0] for name, three in given.items()}
    chosen = nearest_profile(dict(enumerate(ranges)), timed)
    several = len(ranges) > 1 and all(ranges)

    flags = []
    for index, profile in enumerate(ranges if several else filter(None, [ranges[chosen]])):
        flags += [f"--profile={index}"] if several else []  # Its shapes must follow at once.
        for place, bound in enumerate(("min", "opt", "max")):
            flags.append(f"--{bound}Shapes={_spec({n: r[place] for n, r in profile.items()})}")
    flags += [f"--useProfile={chosen}"] if several else []
    return [*flags, f"--shapes={_spec(timed)}"] if timed else flags


def _spec(shapes: Mapping[str, Shape]) -> str:
    parts = []
    for name, shape in shapes.items():
        if "," in name or "'" in name:
            raise UsageError(
                f"trtexec cannot name the input {name!r}: it splits at commas and single quotes. "
                "Export the model with another name for it."
            )
        quoted = f"'{name}'" if ":" in name else name  # These quotes are for trtexec, not a shell.
        parts.append(f"{quoted}:{spell_shape(shape)}")
    return ",".join(parts)


class TrtexecCommand(list[str]):
    """Arguments for subprocess. As a string, they are quoted for a POSIX shell."""

    def __str__(self) -> str:
        return shlex.join(self)


def find_trtexec(flavour: str | None = None) -> Path | None:
    """The tool of this flavour of TensorRT (default: the installed one), if it is there."""
    tool = _tool(backend().flavour if flavour is None else flavour)
    found = shutil.which(tool) or shutil.which(tool, path=PACKAGED_IN)
    return Path(found) if found else None


def trtexec_command(
    onnx: StrPath,
    *,
    precision: str = "fp32",
    tf32: bool = True,
    workspace_mib: int | None = None,
    profiles: ProfileSpec | Sequence[ProfileSpec] = (),
    keep_fp32: Collection[str] = (),
    guard: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
    cuda_graph: bool = False,
    save_engine: StrPath | None = None,
    plugins: Sequence[StrPath] = (),
    release: tuple[str, str] | None = None,
    onnx_copy: StrPath | None = None,
) -> TrtexecCommand:
    """The options up to `guard` are build_engine's; `shapes` are the input shapes to time.

    Where build_engine would change the graph, the command names a changed copy, which is written
    to `onnx_copy` or the cache. `release` is (flavour, version), such as ("TensorRT", "10.16").
    By default it is that of the installed tool, or else of the installed TensorRT.
    """
    options = BuildOptions(precision, tf32, workspace_mib, profiles, keep_fp32, guard)
    flavour, version = _release(release)
    rtx = flavour == "TensorRT-RTX"
    flags = _release_flags(options, bool(cuda_graph), flavour, version)
    if isinstance(plugins, str | os.PathLike):
        raise UsageError(f"plugins takes a list of libraries: [{os.fspath(plugins)!r}]")
    if rtx and plugins:
        raise UsageError("TensorRT-RTX takes no custom plugin; that needs full TensorRT")
    source, libraries = user_path(onnx), list(map(user_path, plugins))
    save_engine, onnx_copy = (path and user_path(path) for path in (save_engine, onnx_copy))
    if missing := [library for library in libraries if not library.is_file()]:
        raise UsageError(f"the plugin library {missing[0]} is not a file")
    model = load_model(source)

    if options.workspace_mib is not None:
        # The unit is the last character alone: 4096MiB would be 4096 bytes.
        flags.append(f"--memPoolSize=workspace:{options.workspace_mib}M")
    flags += shape_flags(model, options.profiles, {} if shapes is None else shapes)
    flags += [f"--dynamicPlugins={library.absolute()}" for library in libraries]
    if save_engine is not None:
        graphs = {Path(path).resolve() for path in (source, onnx_copy or source)}
        if Path(save_engine).resolve() in graphs:
            raise UsageError(f"the engine would overwrite its own graph, {save_engine}")
        flags.append(f"--saveEngine={Path(save_engine).absolute()}")

    misreads = options.guard and not (rtx and version >= Version("1.6"))
    graph = _graph_as_built(source, model, options, misreads, onnx_copy)
    tool = (find_trtexec(flavour) if release is None else None) or _tool(flavour)
    return TrtexecCommand([str(tool), f"--onnx={graph.absolute()}", *flags])


def _tool(flavour: str) -> str:
    if flavour not in TOOLS:
        raise UsageError(f"the flavour is {' or '.join(map(repr, TOOLS))}, not {flavour!r}")
    return TOOLS[flavour]


def _release(release: tuple[str, str] | None) -> tuple[str, Version]:
    if release is None:
        # The tool comes from another package than pip's TensorRT, so its release may differ.
        banner = parse_runs(output_of(str(tool), "--help")) if (tool := find_trtexec()) else []
        stated = banner[0].tensorrt_version if banner else None
        release = backend().flavour, stated or backend().version
    try:
        flavour, number = release
        version = Version(number)
    except (TypeError, ValueError):
        raise UsageError(f"release is a pair like ('TensorRT', '10.16'), not {release!r}") from None
    _tool(flavour)
    if version < Version(OLDEST[flavour]):
        raise UsageError(f"{flavour} {version} is too old: labkit needs {OLDEST[flavour]} or newer")
    return flavour, version


def _release_flags(
    options: BuildOptions, cuda_graph: bool, flavour: str, version: Version
) -> list[str]:
    """Types from the graph, no copies and a spinning wait, which later releases do unasked."""
    rtx, weak = flavour == "TensorRT-RTX", options.precision == "fp16-flag"
    older = version < Version("1.5" if rtx else "11")
    flags = ["--noDataTransfers", "--useSpinWait"] if older else []
    if weak and (rtx or not older):
        raise PrecisionError(
            f"{flavour} {version} has no --fp16; only full TensorRT 10 does. "
            "precision='fp16' works on every release."
        )
    if rtx and not options.tf32:
        raise PrecisionError("tensorrt_rtx has no documented flag for tf32=False")
    if rtx and len(options.profiles) > 1:
        raise UsageError("tensorrt_rtx has no documented flag for several profiles. Pass one.")
    if rtx:  # Its default has changed between releases, so both choices are spelled out.
        return [*flags, f"--rtxCudaGraphStrategy={'wholeGraph' if cuda_graph else 'disable'}"]
    if not options.tf32:
        flags.append("--noTF32")
    if older:
        flags.append("--fp16" if weak else "--stronglyTyped")
    if cuda_graph == older:
        flags.append("--useCudaGraph" if older else "--noCudaGraph")
    return flags


def _graph_as_built(
    source: Path, model: ir.Model, options: BuildOptions, misreads: bool, copy: StrPath | None
) -> Path:
    """`source`, or a copy with the precision in it and GridSample spelled for an older parser."""
    model = converted(model, options)
    respelled = drop_linear_modes(model) if misreads else []
    if options.precision not in HALVES and not respelled:
        return source
    if copy is None:
        conversion = options.precision, options.keep_fp32, options.guard
        key = digest([RECIPE, fingerprint(source), *conversion, respelled])
        copy = cache_dir() / "trtexec" / f"{key[:16]}.{options.precision}.onnx"
    return save_model(model, copy, source=source)
