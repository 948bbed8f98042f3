"""What the tests of labkit check share."""

import json
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest

import labkit
from labkit.base.records.bundle import read_manifest, write_manifest
from labkit.base.worker import Worker
from labkit.engine.inquiry import ask
from labkit.errors import CrashError, RunError


class Lasting(Worker):
    """A worker that outlives each check, since starting one would take most of the time."""

    def call(self, *arguments, **options):
        try:
            return super().call(*arguments, **options)
        except (CrashError, pytest.fail.Exception):  # A late answer must not reach the next test.
            super().stop()
            raise

    def stop(self):
        if self._process and self._process.poll() is not None:
            super().stop()


@pytest.fixture(scope="session")
def one_worker():
    yield (shared := Lasting())
    Worker.stop(shared)


@pytest.fixture
def check(tmp_path, monkeypatch, one_worker, this_board):
    monkeypatch.setattr("labkit.check.problem.workdir.Worker", lambda: one_worker)
    monkeypatch.setattr("labkit.check.problem.workdir.describe_board_in", lambda _: this_board)

    def run(model, inputs=None, **options):
        result = labkit.check_model(model, inputs, **{"out": tmp_path / "out", **options})
        stored = json.loads((result.folder / "check.json").read_text(), parse_constant=pytest.fail)
        assert stored["status"] == result.status
        assert (result.folder / "repaired.onnx").exists() == (result.status == "repaired")
        if result.bundle:
            assert result.status != "failed"
            assert set(read_manifest(result.bundle).outside) >= set(result.outside)
        return result

    return run


def abort_on_softsign(path, *rest):
    if any(node.op_type == "Softsign" for node in onnx.load(path).graph.node):
        os.abort()
    return ask(path, *rest)


def no_room_for_softsign(path, *rest):
    if any(node.op_type == "Softsign" for node in onnx.load(path).graph.node):
        raise RunError("CUDA error: out of memory")
    return ask(path, *rest)


def found(result):
    return [(finding.code, finding.node) for finding in result.findings]


def noise(*shape, scale=1.0, dtype=np.float32):
    return (np.random.default_rng(len(shape)).uniform(-1, 1, shape) * scale).astype(dtype)


def shipped(result, inputs):
    """The outputs of the bundle's graph on the CPU, with fp16's real rounding."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(str(result.bundle / "model.onnx"))
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def assert_repaired(result, original, inputs, precision="fp32"):
    """Judged by other means than the check's own: ONNX's checker, and a build with no guards."""
    assert result.status == "repaired", result.verdict
    onnx.checker.check_model(result.repaired)
    before, after = (onnx.load(path).graph for path in (original, result.repaired))
    for side in ("input", "output"):
        ends = [
            [(v.name, v.type.tensor_type.elem_type) for v in getattr(graph, side)]
            for graph in (before, after)
        ]
        assert ends[0] == ends[1]
    if precision == "fp32":
        actual = labkit.run_onnx(result.repaired, inputs)
    else:  # ONNX Runtime would hide an overflow.
        from onnx.reference import ReferenceEvaluator

        values = ReferenceEvaluator(str(result.repaired)).run(None, inputs)
        actual = dict(zip((v.name for v in after.output), values, strict=True))
    labkit.compare(actual, labkit.run_onnx(original, inputs), precision).require()
    shapes = {name: array.shape for name, array in inputs.items()}
    labkit.build_engine(result.repaired, guard=False, profiles=shapes)


def chain(count, fault_at=None, fault=""):
    """Convolutions and activations on x[1,16,16,16], with one node replaced: `{y} = Op({x})`."""
    lines, weights = [], {}
    for index in range(count):
        x, y = f"v{index - 1}" if index else "x", f"v{index}"
        if index == fault_at:
            lines.append(fault.format(x=x, y=y))
        elif index % 2:
            lines.append(f"{y} = LeakyRelu<alpha=0.5>({x})")
        else:
            weights[f"w{index}"] = np.random.default_rng(index).normal(0, 0.105, (16, 16, 3, 3))
            lines.append(f"{y} = Conv<pads=[1,1,1,1]>({x}, w{index})")
    body = "\n".join(lines)
    text = f"g (float[1,16,16,16] x) => (float[1,16,16,16] v{count - 1}) {{ {body} }}"
    return text, {name: array.astype(np.float32) for name, array in weights.items()}


def as_if_from_another_gpu(bundle):
    manifest = replace(read_manifest(bundle), gpu="Another GPU")
    (bundle / "manifest.json").unlink()
    write_manifest(bundle, manifest)
