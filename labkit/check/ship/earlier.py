"""What `--like` takes from an earlier check's bundle."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from labkit.base.files import StrPath
from labkit.base.metrics import BUILT_IN
from labkit.base.records.bundle import read_manifest
from labkit.base.records.check import PRECISIONS
from labkit.base.records.stored import Row
from labkit.errors import EngineRefusedError, UsageError
from labkit.graph.recipe import Recipe


@dataclass(frozen=True)
class Earlier:
    """A bundle from before recipes were stored has only its options to give."""

    recipe: Recipe | None
    precision: str
    shapes: dict[str, Any]
    metrics: dict[str, str]
    limits: dict[str, float]
    call: Row

    @classmethod
    def read(cls, bundle: StrPath) -> "Earlier":
        try:
            manifest = read_manifest(bundle)
            stored = None if manifest.recipe is None else Recipe.from_dict(manifest.recipe)
        except (EngineRefusedError, msgspec.ValidationError) as error:
            raise UsageError(f"--like needs a whole bundle: {error}") from error
        named = next(word for word in manifest.precision.split() if word in PRECISIONS)
        ranges = (manifest.inputs | manifest.values).items()
        varying = {name: three for name, three in ranges if three[0] != three[2]}
        rows = [row for row in manifest.metrics if row["metric"] in BUILT_IN]
        return cls(
            recipe=stored and replace(stored, bounds=()),
            precision=stored.precision if stored else named,
            shapes=manifest.decoder["axes"] if manifest.decoder else varying,
            metrics={row["output"]: row["metric"] for row in rows},
            limits={row["output"]: row["limit"] for row in rows},
            call=manifest.call,
        )
