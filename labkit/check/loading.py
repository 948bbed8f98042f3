"""labkit.load: from a bundle to a verified module, on whichever board this is."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from labkit.base.files import StrPath, own_folder, process_folder, user_path
from labkit.base.machine.gpu import same_gpu
from labkit.base.progress import announce
from labkit.base.records.bundle import ENCODER, KERNELS, Manifest, home_of, read_manifest
from labkit.engine.backend import backend
from labkit.engine.runtime.bundle import Bundle
from labkit.engine.runtime.cuda_graph import require_gpu
from labkit.engine.runtime.program import MEMORY_MIB
from labkit.engine.runtime.runner import cuda_device
from labkit.engine.store import gpu_label
from labkit.errors import CacheWarning, EngineRefusedError, UsageError


def load(
    bundle: StrPath,
    *,
    device: torch.device | str | int = "cuda",
    memory_mib: float = MEMORY_MIB,
    into: Any = None,
) -> Any:
    """The `<out>/bundle` of a check, as a module that is called as the original model was.

    It runs the bundle's tests first. On another GPU or TensorRT it builds the graph again, verifies
    that, and caches it. `memory_mib` bounds what is spent on CUDA graphs and static engines.
    With `into`, it takes the `out` of `accelerate`, and swaps its stages into that pipeline.
    """
    if not memory_mib >= 0:
        raise UsageError(f"memory_mib is 0 or more, not {memory_mib}")
    if bundle is None:
        raise UsageError("that check gave no bundle. Print its result to see why.")
    folder = user_path(bundle)
    if into is not None:
        from labkit.check.pipeline.saved import load_into

        return load_into(into, folder, partial(load, device=device, memory_mib=memory_mib))
    manifest = read_manifest(folder)
    require_gpu("loading a bundle")
    with torch.cuda.device(device := cuda_device(device)):
        here = backend().label, gpu_label()
    home = home_of(manifest.checksum, *here)
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:  # As in a container whose home is read-only.
        warnings.warn(f"cannot write {home}: {error.strerror}", CacheWarning, stacklevel=2)
        home = process_folder() / home.name
        home.mkdir(exist_ok=True)
    kind = _decoder(folder, manifest, device, memory_mib) if manifest.decoder else Bundle
    open_bundle = partial(kind, device=device, memory_mib=memory_mib, runtime_cache=home / KERNELS)
    rebuilt, choices = home / "rebuilt", [(folder, manifest)]
    where = f"on {manifest.gpu} with {manifest.tensorrt}" if manifest.gpu else "without a GPU"
    reason = f"it was checked {where}"
    with own_folder(
        home, waiting=lambda: announce(f"waiting for another process to load {folder}")
    ):
        with suppress(UsageError, EngineRefusedError):  # Absent or damaged: it is built anew.
            choices.insert(0, (rebuilt, read_manifest(rebuilt)))
        for place, own in choices:
            if own.tensorrt == here[0] and same_gpu(own.gpu, here[1]):
                try:
                    module = open_bundle(place, own)
                    module.self_check()
                    return module
                except EngineRefusedError as error:
                    reason = str(error)
        announce(f"building and verifying {folder} for this board, as {reason}")
        from labkit.check.ship.rebuild import rebuild  # Only this needs the ONNX libraries.

        rebuild(folder, manifest, rebuilt, torch.cuda.get_device_properties(device).uuid)
        module = open_bundle(rebuilt, read_manifest(rebuilt))
        module.check_metrics()
        return module


def _decoder(
    folder: Path, manifest: Manifest, device: torch.device, memory_mib: float
) -> Callable[..., Bundle]:
    from labkit.engine.decoding.bundle import Decoder  # Only this needs transformers.

    if manifest.encoder is None:
        return Decoder
    if read_manifest(folder / ENCODER).checksum != manifest.encoder:
        raise EngineRefusedError(
            f"refusing {folder}: its encoder is another check's. Copy it again."
        )
    return partial(Decoder, encoder=load(folder / ENCODER, device=device, memory_mib=memory_mib))
