"""An input contract on its way from the graph, through the record, to the runner's refusals."""

import json

import pytest
import torch

import labkit
from labkit.engine.binding import TensorSpec, conform
from labkit.engine.store import read_engine, record_path
from labkit.errors import UsageError
from labkit.graph.contract import attach_contract

FRAME = labkit.InputContract("x", "NHWC", "uint8", (1, 4, 4, 3), "BGR")
IMAGE = labkit.InputContract("x", "NHWC", "float32", (1, 4, 4, 3), "BGR")


def spec(contract):
    dtype = getattr(torch, contract.dtype)
    return TensorSpec("x", dtype, (-1, 4, 4, 3), torch.device("cpu"), contract=contract)


@pytest.fixture
def plain(graph_file):
    return graph_file("g (uint8[1,4,4,3] x) => (float[1,4,4,3] y) { y = Cast<to=1>(x) }")


@pytest.fixture
def engine(plain, tmp_path):
    return labkit.build_engine(attach_contract(plain, tmp_path / "framed.onnx", FRAME))


@pytest.mark.parametrize(
    ("contract", "tensor"),
    [
        (FRAME, torch.ones(1, 4, 4, 3)),
        (IMAGE, torch.ones(1, 4, 4, 3, dtype=torch.uint8)),
        (IMAGE, torch.ones(1, 3, 4, 4)),
        (IMAGE, torch.ones(2, 4, 4, 3)),
    ],
)
def test_another_kind_of_image_is_refused_even_with_convert(contract, tensor):
    with pytest.raises(UsageError) as caught:
        conform(spec(contract), tensor, convert=True)
    assert str(contract) in str(caught.value)


def test_a_float_image_may_change_its_width_on_request():
    half = torch.ones(1, 4, 4, 3).half()
    assert conform(spec(IMAGE), half, convert=True).dtype == torch.float32
    with pytest.raises(UsageError, match="convert=True.*BGR"):
        conform(spec(IMAGE), half, convert=False)


@pytest.mark.tensorrt
def test_the_record_holds_the_contract_and_an_older_one_loads(engine):
    assert read_engine(engine)[1].contract == FRAME.as_dict()
    stored = json.loads(record_path(engine.path).read_text())
    del stored["contract"]
    record_path(engine.path).write_text(json.dumps(stored))
    assert read_engine(engine)[1].contract is None


@pytest.mark.tensorrt
def test_a_stated_contract_is_checked_before_anything_loads(engine, plain):
    with pytest.raises(UsageError, match="colour is BGR, not RGB"):
        labkit.Runner(engine, contract={"colour": "RGB"})
    with pytest.raises(UsageError, match="has no input contract"):
        labkit.Runner(labkit.build_engine(plain), contract={"colour": "BGR"})


@pytest.mark.gpu
def test_the_runner_and_its_calls_hold_to_the_contract(engine):
    runner = labkit.Runner(engine, contract={"colour": "BGR"})
    frame = torch.arange(48, dtype=torch.uint8, device="cuda").view(1, 4, 4, 3)
    assert runner.contract == FRAME
    assert torch.equal(runner.run({"x": frame})["y"], frame.float())
    with pytest.raises(UsageError, match="BGR"):
        runner.run({"x": frame.float()}, convert=True)
    with pytest.raises(UsageError, match="BGR"):
        runner.prepare({"x": frame}).rebind({"x": frame.float()})
