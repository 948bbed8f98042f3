import json
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch

from labkit import attach_contract
from labkit.base.records.input_contract import (
    IMAGENET,
    METADATA_KEY,
    InputContract,
    Normalisation,
    require_contracts,
    stored_contracts,
)
from labkit.errors import UsageError
from labkit.graph.model_file import load_model

CONTRACT = InputContract("x", "NCHW", "float32", (None, 3, 6, 8), "RGB", IMAGENET, "half_pixel")
MODEL = "g (float[n,3,6,8] x) => (float[n,3,6,8] y) { y = Neg(x) }"


def test_it_survives_json_and_cannot_be_changed():
    again = InputContract.from_dict(json.loads(json.dumps(CONTRACT.as_dict())))
    assert again == CONTRACT and hash(again) == hash(CONTRACT)
    with pytest.raises(FrozenInstanceError):
        again.colour = "BGR"


def test_it_reads_as_plain_words():
    contract = InputContract(
        "f", "HW", "uint8", (None, 8), "gray", {"mean": 0.5}, applied_by="engine"
    )
    assert str(contract) == (
        "Input 'f' takes a uint8 grey image, HW any×8. "
        "The engine normalises as (pixel / 255 - [0.5]) / [1]."
    )


@pytest.mark.parametrize(
    ("field", "same", "other"),
    [
        ("name", "x", "frame"),
        ("layout", "nchw", "NHWC"),
        ("dtype", torch.float32, torch.uint8),
        ("dtype", np.float32, np.dtype("float16")),
        ("shape", torch.Size([5, 3, 6, 8]), (5, 3, 8, 6)),
        ("shape", [-1, 3, 6, 8], [1, 3, None, 8]),
        ("shape", (1, 3, 6, 8), (1, 3, 6)),
        ("colour", "rgb", "BGR"),
        ("resize", "half_pixel", None),
        ("applied_by", "caller", "engine"),
        ("normalisation", IMAGENET, None),
        ("normalisation", IMAGENET, {"mean": IMAGENET.mean[::-1], "std": IMAGENET.std}),
        (
            "normalisation",
            {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "scale": 1},
            {"mean": [0.5, 0.5]},
        ),
    ],
)
def test_each_field_is_judged_by_its_meaning(field, same, other):
    CONTRACT.require({field: same})
    with pytest.raises(UsageError, match=f"broken: {field} is [^;]*$"):
        CONTRACT.require({field: other})


def test_every_difference_is_named():
    with pytest.raises(UsageError, match="colour is RGB, not BGR; resize is half_pixel, not asym"):
        CONTRACT.require(replace(CONTRACT, colour="BGR", resize="asymmetric"))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"color": "RGB"}, r"no field \['color'\], only: .*colour"),
        ("BGR", "is a dict"),
        ({"layout": "WHC"}, "Choose from"),
        ({"normalisation": "imagenet"}, "dict of mean, std and scale"),
        ({"normalisation": {"mean": "red"}}, "finite numbers"),
        ({"normalisation": {"mean": float("nan")}}, "finite"),
        ({"normalisation": {"mean": [1, 2], "std": [1, 2, 3]}}, "one for each channel"),
    ],
)
def test_a_statement_that_means_nothing_is_refused(stated, message):
    with pytest.raises(UsageError, match=message):
        CONTRACT.require(stated)


def test_true_statements_about_several_inputs_pass_and_a_lone_input_needs_no_name():
    other = replace(CONTRACT, name="z", colour="BGR")
    require_contracts({"x": CONTRACT, "z": other}, [{"name": "z", "colour": "BGR"}, CONTRACT])
    require_contracts({"z": other}, {"colour": "BGR"})
    with pytest.raises(UsageError, match="name is z, not x"):
        require_contracts({"z": other}, {"name": "x"})


def test_one_number_stands_for_every_channel():
    assert Normalisation(0.5, 0.5).same_as(Normalisation([0.5] * 3, [0.5] * 3))


def test_a_contract_has_to_agree_with_itself():
    with pytest.raises(UsageError, match="does not fit the layout"):
        replace(CONTRACT, layout="CHW")
    with pytest.raises(UsageError, match="RGB has 3 channel.* has 8"):
        replace(CONTRACT, layout="NHWC")
    with pytest.raises(UsageError, match="lacks layout, dtype, shape, colour"):
        InputContract.from_dict({"name": "x"})


def test_attaching_writes_a_copy_and_replaces_an_older_contract(graph_file, tmp_path):
    source = graph_file(MODEL)
    first = attach_contract(source, tmp_path / "first.onnx", CONTRACT)
    second = attach_contract(
        first, tmp_path / "second.onnx", CONTRACT.as_dict() | {"colour": "BGR"}
    )
    found = [InputContract.of_model(load_model(path), "x") for path in (source, first, second)]
    assert found == [None, CONTRACT, replace(CONTRACT, colour="BGR")]
    with pytest.raises(UsageError, match="would overwrite"):
        attach_contract(source, source, CONTRACT)


@pytest.mark.parametrize("change", [{"name": "z"}, {"dtype": "uint8"}, {"shape": (1, 3, 6, 9)}])
def test_a_contract_for_another_input_is_not_attached(graph_file, tmp_path, change):
    with pytest.raises(UsageError, match="but the model takes 'x'"):
        attach_contract(graph_file(MODEL), tmp_path / "out.onnx", replace(CONTRACT, **change))


def test_stale_metadata_is_void_and_damaged_metadata_is_an_error(graph_file):
    model = load_model(graph_file(MODEL))
    CONTRACT.store_in(model)
    model.graph.inputs[0].name = "another"
    assert stored_contracts(model) == {}
    model.metadata_props[METADATA_KEY] = "[{"
    with pytest.raises(UsageError, match="damaged"):
        stored_contracts(model)
