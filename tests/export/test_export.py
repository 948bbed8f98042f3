import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import labkit
from labkit.errors import ExportError, UsageError, summary
from labkit.models import TinyBlock

A, B = torch.randn(2, 3), torch.randn(2, 3)


class Difference(nn.Module):
    def forward(self, left, /, gain=1.0, *, right):
        return (left - right) * gain


def module(forward):
    return type("Model", (nn.Module,), {"forward": forward})().eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "model.onnx"


def test_inputs_bind_by_name_whatever_their_order_and_kind(path):
    export = labkit.export_onnx(
        Difference().eval(), {"right": B, "left": A}, path, constants={"gain": 3.0}
    )
    assert labkit.compare(labkit.run_onnx(export, {"left": B, "right": A}), (B - A) * 3)
    assert export.check["y"].nrmse < 1e-6
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]


def test_one_tensor_given_twice_stays_two_inputs(path):
    export = labkit.export_onnx(module(lambda _, a, b: a - 2 * b), {"a": A, "b": A}, path)
    assert labkit.compare(labkit.run_onnx(export, {"a": A, "b": B}), A - 2 * B)


def test_a_model_that_writes_to_its_input_leaves_the_callers_alone(path):
    x = A.clone()
    with pytest.raises(ExportError, match="changes its input 'x'"):
        labkit.export_onnx(module(lambda _, x: x.mul_(2) + 1), {"x": x}, path)
    assert torch.equal(x, A)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"left": A, "rihgt": B}, "unknown input .*rihgt.*left, gain, right"),
        ({"left": A}, "missing input .*right"),
        ((A, B), "dict from name to tensor"),
    ],
)
def test_inputs_that_do_not_fit_forward_are_refused(path, inputs, message):
    with pytest.raises(UsageError, match=message):
        labkit.export_onnx(Difference().eval(), inputs, path)


def test_a_python_number_is_not_frozen_unasked(path):
    with pytest.raises(ExportError, match="'gain' is a float.*constants="):
        labkit.export_onnx(Difference().eval(), {"left": A, "right": B, "gain": 2.0}, path)


def test_training_mode_is_found_in_a_submodule(path):
    model = TinyBlock(2).eval()
    model[4].train()
    with pytest.raises(ExportError, match="submodule '4' is in training mode"):
        labkit.export_onnx(model, {"x": torch.randn(1, 2, 4, 4)}, path)


def test_a_lost_input_is_an_error_and_the_old_file_stays(path):
    path.parent.mkdir()
    path.write_text("earlier")
    with pytest.raises(ExportError, match="'b'.* was lost"):
        labkit.export_onnx(module(lambda _, a, b: a + torch.ones_like(b)), {"a": A, "b": B}, path)
    assert path.read_text() == "earlier"


def test_an_export_that_computes_something_else_is_caught(path):
    model = module(lambda _, x: x + (2 if torch.onnx.is_in_onnx_export() else 1))
    with pytest.raises(ExportError, match="does not match the model at 'y'"):
        labkit.export_onnx(model, {"x": A}, path)
    assert not list(path.parent.iterdir())


def test_an_exporter_failure_names_its_cause(path):
    with pytest.raises(ExportError, match="could not export Model: .*(guard|data-dependent)"):
        labkit.export_onnx(module(lambda _, x: x if x.sum() > 0 else -x), {"x": A}, path)


def test_an_axis_that_the_trace_fixes_is_named_with_its_input(path):
    model = module(lambda _, a, b: a.sum() + b @ torch.ones(3, 5))
    with pytest.raises(ExportError, match="axis 1 of 'b' was fixed"):
        labkit.export_onnx(model, {"a": A, "b": B}, path, dynamic={"b": {0: "rows", 1: "width"}})


def test_a_cause_that_follows_a_colon_is_not_cut_off():
    assert summary(ValueError("Conflicts:\n\n  first\n  second")) == "ValueError: Conflicts: first"
    assert summary(ValueError("Wrong.\nA long trace")) == "ValueError: Wrong."
    assert summary(ValueError()) == "ValueError"


def test_dict_outputs_keep_their_keys(path):
    model = module(lambda _, x: {"twice": 2 * x, "largest": x.argmax(1)})
    export = labkit.export_onnx(model, {"x": A}, path)
    assert labkit.compare(labkit.run_onnx(export, {"x": B}), model(B))


def test_dynamic_axes_and_external_weights(path):
    model = nn.Linear(3, 600).eval()
    export = labkit.export_onnx(
        model, {"input": A}, path, dynamic={"input": {0: "batch"}}, external_weights=True
    )
    longer = torch.randn(7, 3)
    assert labkit.compare(labkit.run_onnx(export, {"input": longer}), model(longer))
    assert path.with_name("model.onnx.data").stat().st_size >= 3 * 600 * 4
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_dynamic_axis_that_the_model_fixes_is_an_error(path):
    with pytest.raises(ExportError):
        labkit.export_onnx(nn.Linear(3, 2).eval(), {"input": A}, path, dynamic={"input": {1: "n"}})


@pytest.mark.parametrize(
    ("mode", "target"),
    [
        ("bicubic", {"scale_factor": 0.37}),
        ("bilinear", {"scale_factor": (0.7, 1.3)}),
        ("bilinear", {"size": (11, 9)}),
    ],
)
def test_an_antialiased_resize_keeps_its_scale_factor(path, mode, target):
    model = module(lambda _, x: nn.functional.interpolate(x, mode=mode, antialias=True, **target))
    labkit.export_onnx(model, {"x": torch.rand(1, 2, 30, 41)}, path, dynamic={"x": {3: "width"}})
    other = {"x": torch.rand(1, 2, 30, 57)}
    labkit.compare(labkit.run_onnx(path, other), model(**other)).require()


@pytest.mark.parametrize("folder", ["/srv/torch", "/srv/torch/env/lib/site-packages/models"])
def test_a_folder_called_torch_does_not_hide_the_models_line(folder):
    from labkit.base.source_lines import own_line

    inside_torch = "/srv/torch/env/lib/site-packages/torch/nn/functional.py", 1, "return f(x)"
    assert own_line([inside_torch, (f"{folder}/net.py", 7, "y = g(x)")]).endswith(
        "net.py:7: y = g(x)"
    )


def test_a_torch_outside_site_packages_is_not_taken_for_the_model(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    frames = [(str(tmp_path / "torch/_tensor.py"), 1, "f(x)"), ("/srv/net.py", 7, "y = g(x)")]
    code = f"from labkit.base.source_lines import own_line; print(own_line({frames}))"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert said == "/srv/net.py:7: y = g(x)\n"


def test_a_generator_of_none_is_no_obstacle(tmp_path):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + 0 * torch.randn(x.shape, generator=None)

    assert not labkit.export_onnx(Noisy().eval(), {"x": torch.ones(3)}, tmp_path / "m.onnx").traced
