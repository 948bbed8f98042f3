import sys
from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit.engine.measure.ceilings import count_flops
from labkit.errors import UnavailableError, UsageError
from labkit.models import resnet18


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return resnet18()


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_it_has_torchvisions_names_size_and_work(model):
    state = model.state_dict()
    assert len(state) == 122
    assert state["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    assert {"conv1.weight", "layer4.1.bn2.running_var", "fc.bias"} <= state.keys()
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_689_512
    assert count_flops(model, torch.ones(1, 3, 224, 224)) == pytest.approx(2 * 1.814e9, rel=1e-3)
    assert not any(module.training for module in model.modules())


def test_random_weights_tell_inputs_apart_and_fit_fp16(model):
    x = torch.randn(2, 3, 64, 96)
    logits = model(x=x)
    assert not labkit.compare(logits[0], logits[1], "fp16")
    halved = resnet18().half()
    halved.load_state_dict(model.state_dict())
    assert labkit.compare(halved(x.half()), logits, "fp16").require()


def test_a_training_checkpoint_without_batch_counters_loads(model, tmp_path):
    state = {f"module.{k}": v for k, v in model.state_dict().items() if "tracked" not in k}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pth")
    assert same_weights(resnet18(str(tmp_path / "last.pth")), model)
    assert not same_weights(resnet18(), model)


def test_safetensors_load_from_a_file_a_folder_or_the_hub(model, tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.torch").save_file(model.state_dict(), path)
    files = {("someone/resnet18.v1", "model.safetensors"): str(path)}
    hub = SimpleNamespace(hf_hub_download=lambda *asked: files[asked])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    for source in (str(path), str(tmp_path), "someone/resnet18.v1"):
        assert same_weights(resnet18(source), model)


def test_a_failed_download_names_the_repository_and_the_cause(monkeypatch):
    def offline(*asked):
        raise ConnectionError("no route")

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=offline))
    with pytest.raises(UnavailableError, match="someone/model .*no route.*local file"):
        resnet18("someone/model")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UnavailableError, match="pip install huggingface_hub$"):
        resnet18("someone/model")


@pytest.mark.parametrize("source", ["absent.pth", "folder/absent.safetensors", "resnet18"])
def test_a_missing_file_is_not_taken_for_a_repository(source):
    with pytest.raises(UsageError, match="there is no file"):
        resnet18(source)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            {"fc.bias": torch.ones(10), "head": torch.ones(1)},
            "do not fit.*conv1.weight",
        ),
        ([torch.ones(1)], "does not hold a state_dict"),
        (torch.nn.Linear(1, 1), "holds more than tensors"),
    ],
)
def test_other_contents_are_refused(tmp_path, stored, message):
    torch.save(stored, tmp_path / "w.pth")
    with pytest.raises(UsageError, match=message):
        resnet18(str(tmp_path / "w.pth"))
