"""Which GPU code a library holds. cuobjdump tells the same, but nvcc often comes without it."""

import struct
from collections import Counter

from labkit.errors import UsageError
from labkit.files import StrPath, user_path
from labkit.machine.nvcc import Target

_CONTAINER = struct.Struct("<8sQ")  # A signature, and the size of the entries that follow.
_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, _CONTAINER.size)
_ENTRY = struct.Struct("<H2xIQ12xI")  # Kind, header size, code size and GPU generation.
_PTX, _NATIVE = 1, 2


def gpu_code(library: StrPath) -> dict[Target, int]:
    """The bytes of GPU code for each target, as they are stored."""
    library = user_path(library)
    if not library.is_file():
        raise UsageError(f"{library} is not a file")
    data = library.read_bytes()
    sizes: Counter[Target] = Counter()
    at = 0
    while 0 <= (at := data.find(_SIGNATURE, at)) <= len(data) - _CONTAINER.size:
        length = _CONTAINER.unpack_from(data, at)[1]
        at += _CONTAINER.size
        end = min(at + length, len(data))
        while at + _ENTRY.size <= end:
            kind, header, size, number = _ENTRY.unpack_from(data, at)
            if kind not in (_PTX, _NATIVE) or header < _ENTRY.size:
                break
            sizes[Target(number, native=kind == _NATIVE)] += size
            at += header + size
    return dict(sizes)
