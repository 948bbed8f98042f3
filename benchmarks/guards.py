"""What a bundle's run-time guards cost: each bundle beside the same graph without them.

    python benchmarks/guards.py OUT_DIR

OUT_DIR holds checks, as architectures.py leaves them. Hybrids and ranges are passed over.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import labkit
from labkit.base.records.bundle import ALARM, ENGINE, GRAPH, read_manifest
from labkit.engine.runtime.program import Program
from labkit.engine.runtime.shape_set import RECURS
from labkit.graph.analysis import remove_dead_nodes
from labkit.graph.model_file import save_model


def build_unguarded(bundle: Path) -> Path:
    model = labkit.load_model(bundle / GRAPH)
    outputs = model.graph.outputs
    outputs[:] = [value for value in outputs if value.name != ALARM]
    for index, value in enumerate(outputs):
        maker = value.producer()
        if maker and (maker.name or "").startswith("labkit_guard") and maker.inputs[2]:
            outputs[index] = maker.inputs[2]
            outputs[index].name, value.name = value.name, f"{value.name}_guarded"
    remove_dead_nodes(model)
    file = save_model(model, bundle.with_name("unguarded.onnx"))
    plan = labkit.build_engine(file, file.with_suffix(".plan"), guard=False, progress=False).path
    labkit.Runner(plan, runtime_cache=plan.with_name("kernels")).run(
        labkit.load(bundle).example()  # Both compile their kernels here, beside the others.
    )
    return plan


def measure(bundle: Path, plan: Path) -> dict[str, object]:
    loaded = labkit.load(bundle)
    bare = Program([plan], loaded.manifest.outputs, runtime_cache=plan.with_name("kernels"))
    parts, example = {"guarded": loaded.program.parts[0], "bare": bare.parts[0]}, loaded.example()
    works = {name: partial(part.run, example, convert=True) for name, part in parts.items()}
    for work in [*works.values()] * RECURS:
        work()
    same = labkit.compare(works["guarded"](), works["bare"](), loaded.manifest.limits)
    contenders = {name: labkit.Contender(work, same) for name, work in works.items()}
    times = labkit.time_contenders(contenders, samples=200).microseconds("end_to_end")
    cost = times["guarded"] / times["bare"] - 1
    print(f"{bundle.parent.name}: {times['bare']:.1f} µs, and {cost:+.1%} with its guards")
    return {"model": bundle.parent.name, "cost": cost} | {f"{n}_us": us for n, us in times.items()}


def is_measured(bundle: Path) -> bool:
    manifest = read_manifest(bundle)
    static = all(low == high for low, _, high in manifest.inputs.values())
    return bool(manifest.alarms) and manifest.parts == [ENGINE] and static


def main(out: Path) -> None:
    bundles = list(filter(is_measured, sorted(out.glob("*/bundle"))))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        plans = list(pool.map(build_unguarded, bundles))
    record = {
        "board": labkit.describe_board().caption,
        "models": list(map(measure, bundles, plans)),
    }
    (out / "guards.json").write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
