"""Shapes by axis name, and the names that a torch model's tensors keep."""

import json

import onnx_ir as ir
import pytest
import torch

from labkit.base.records.bundle import read_manifest, write_manifest
from labkit.check.problem.sizes import axes_of, named_axes, read_ranges
from labkit.check.problem.torch_model import TorchModel
from labkit.engine.runtime.structure import bind
from labkit.errors import UsageError

IDS = torch.ones(2, 5, dtype=torch.int64)


class Takes(torch.nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = layer

    def forward(self, **given):
        raise AssertionError("axes are found without a call")


def ranges(spec, example, layer=None):
    model = TorchModel(Takes(layer), example)
    sizes = {name: tuple(x.shape) for name, x in model.example.items()}
    return read_ranges(spec, model.declared_inputs(), model.axes, sizes)[0]


def test_named_axes_are_read_beside_other_entries():
    assert named_axes("batch=1/8/32,x:1x3, tokens=7") == {"batch": (1, 8, 32), "tokens": (7, 7, 7)}
    assert named_axes({"batch": (1, 8, 32), "x": (1, 3, 4)}, ["x"]) == {"batch": (1, 8, 32)}
    assert not named_axes("--minShapes=x:1x3 --optShapes=x:2x3 --maxShapes=x:4x3")
    for wrong in ("batch=8/1/32", "batch=1/8", "batch=a", "batch=1,batch=2"):
        with pytest.raises(UsageError, match="the axis 'batch'"):
            named_axes(wrong)


def test_a_torch_models_axes_are_found_from_its_example():
    text = {"attention_mask": IDS, "input_ids": IDS, "extra": torch.ones(2, 9)}
    found = ranges("batch=1/2/4,tokens=2/8/16", text)
    assert found["input_ids"] == found["attention_mask"] == ((1, 2), (2, 8), (4, 16))
    assert found["extra"] == ((1, 9), (2, 9), (4, 9))
    assert ranges("batch=1/2/4,extra:2x9", text)["extra"][2] == (2, 9)
    assert ranges({"width": (4, 8, 32)}, {"x": torch.ones(1, 3, 8, 8)})["x"][2] == (1, 3, 8, 32)
    assert ranges("height=32", {"x": torch.ones(1, 8, 8, 3)})["x"][2] == (1, 32, 8, 3)
    sound = {"x": torch.ones(1, 4, 6)}
    assert ranges("time=9", sound, torch.nn.Conv1d(4, 4, 1))["x"][2] == (1, 4, 9)
    assert ranges("time=9", sound, torch.nn.Linear(6, 4))["x"][2] == (1, 9, 6)
    with pytest.raises(UsageError, match=r"'height'.*\['batch', 'tokens'\]"):
        ranges("height=1/2/3", text)


def test_an_onnx_file_has_its_own_names_and_sums():
    shapes = {"ids": ["n", "new"], "mask": ["n", "old + new"], "past": ["n", "old", 4]}
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    found = read_ranges("n=2,new=1/1/8,old=0/4/16", inputs, axes_of(inputs), {})[0]
    assert found["mask"] == ((2, 1), (2, 5), (2, 24)) and found["past"][2] == (2, 16, 4)
    with pytest.raises(UsageError, match="'ids' also has the axis 'new'"):
        read_ranges("n=2", inputs, axes_of(inputs), {})


class Nested(torch.nn.Module):
    def forward(self, features, return_dict=None, output_attentions=None, use_cache=None):
        x = features["ids"] * features["more"]["scale"]
        return {"logits": x + (use_cache is None), "ids": x + 2, "hidden": [x + 3, x + 4]}


@pytest.mark.tensorrt
@pytest.mark.slow
def test_tensors_keep_their_names_and_like_keeps_an_earlier_bundles(check, tmp_path):
    example = ({"ids": torch.ones(2, 5), "more": {"scale": torch.ones(2, 1)}},)
    bundle = check(Nested(), example, shapes="batch=1/2/4").bundle
    manifest = read_manifest(bundle)
    assert list(manifest.inputs) == ["ids", "more.scale"]
    assert manifest.outputs == ["logits", "output_ids", "hidden_0", "hidden_1"]
    assert manifest.tensors["logits"] == {"dtype": "float32", "shape": ["batch", 5]}
    bind(manifest.call, example, {"return_dict": True, "output_attentions": False, "other": None})
    for changes_it in ({"output_attentions": True}, {"use_cache": False}):
        with pytest.raises(UsageError, match="not among the example's"):
            bind(manifest.call, example, changes_it)

    earlier = (bundle / "manifest.json").read_text().replace("more.scale", "features_1")
    earlier = json.loads(earlier.replace('"tensor": "logits"', '"tensor": "y0"'))
    (bundle / "manifest.json").unlink()
    del earlier["checksum"]
    write_manifest(bundle, type(manifest)(**earlier))
    again = read_manifest(check(Nested(), example, like=bundle, out=tmp_path / "again").bundle)
    assert list(again.inputs) == ["ids", "features_1"] and again.outputs[0] == "y0"
