"""Every sample is read, and read rightly, or the check refuses."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from torch.utils.data import DataLoader, TensorDataset

from labkit import LabkitError
from tests.support.checking import noise

pytestmark = pytest.mark.tensorrt
RAMP = np.tile(np.linspace(0, 1, 8, dtype=np.float32), (8, 1))
PICTURE, ROW = "[1,3,8,8]", noise(1, 8)
SEEN = []


def keep(output, reference):
    """A metric that shows the test what the model was given."""
    SEEN.append(reference.copy())
    return float(np.abs(output - reference).max())


@pytest.fixture
def seen(check, graph_file):
    """The distinct samples that reach a model which returns its input."""

    def run(shape, inputs, **options):
        SEEN.clear()
        model = graph_file(f"g (float{shape} x) => (float{shape} y) {{ y = Identity(x) }}")
        check(model, inputs, metric=keep, tolerance=0.1, **options)
        return np.unique(np.concatenate(SEEN), axis=0)

    return run


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return folder


def grey(level, mode="RGB"):
    return Image.new("L", (8, 8), level).convert(mode)


def test_rows_that_fill_no_batch_are_checked(seen):
    rows = np.arange(56, dtype=np.float32).reshape(7, 8)
    assert seen("[4,8]", {"x": rows}).tolist() == rows.tolist()


def test_a_data_loaders_last_batch_is_checked_and_its_targets_are_not(seen):
    rows = torch.arange(72.0).reshape(9, 8)
    assert seen("[4,8]", DataLoader(TensorDataset(rows, -rows), 4)).tolist() == rows.tolist()


def test_labels_beside_an_input_are_ignored(seen):
    given = {"x": ROW, "y": ROW + 1, "Target": ROW + 2, "index": np.arange(1), "file": "a.wav"}
    assert seen("[1,8]", given).tolist() == ROW.tolist()


def saved_twice(path):
    with path.open("wb") as file:
        np.save(file, ROW)
        np.save(file, ROW)


SEVERAL = {
    "unnamed.npz": lambda path: np.savez(path, ROW, ROW * 1000, ROW),
    "named.npz": lambda path: np.savez(path, x=ROW, loud=np.tile(ROW, (3, 1)).astype(float)),
    "x.safetensors": lambda path: save_file({"x": ROW, "x2": ROW + 1}, path),
    "dict.pt": lambda path: torch.save({"x": torch.ones(1, 8), "x_1": torch.ones(1, 8)}, path),
    "tuple.pt": lambda path: torch.save((torch.ones(1, 8), torch.ones(1, 8)), path),
    "twice.npy": saved_twice,
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_samples_in_the_place_of_one_are_refused(seen, data, name):
    SEVERAL[name](data / name)
    with pytest.raises(LabkitError, match=name):
        seen("[1,8]", data / name)


def test_several_samples_in_a_dict_are_refused(seen):
    with pytest.raises(LabkitError, match="'second'"):
        seen("[1,8]", {"x": ROW, "second": ROW})


def test_one_kind_of_file_does_not_hide_another(seen, data):
    (data / "test_data_set_0").mkdir()
    for name, level in {
        "test_data_set_0/input_0": 0,
        "test_data_set_0/output_0": 9,
        "a": 1,
    }.items():
        tensor = onnx.numpy_helper.from_array(np.full((1, 8), level, np.float32))
        onnx.save_tensor(tensor, data / f"{name}.pb")
    np.save(data / "test_data_set_0/b.npy", np.full((1, 8), 2))
    torch.save(torch.full((1, 8), 3), data / "c.PT")
    assert seen("[1,8]", data)[:, 0].tolist() == [0, 1, 2, 3]


def test_every_picture_and_page_is_read_through_links(seen, data, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (data / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(data)
    (data / "up").symlink_to(tmp_path)
    grey(255).save(tmp_path / "outside.png")
    np.save(data / "labels.npy", np.arange(11))
    grey(10).save(elsewhere / "a.PNG")
    grey(20).save(data / "b.jfif")
    grey(30, "CMYK").save(data / "cmyk.tif")
    grey(40, "LA").save(data / "alpha.png")
    for level, name in {50: "pages.tiff", 70: "moving.gif", 90: "moving.webp"}.items():
        grey(level).save(
            data / name, save_all=True, append_images=[grey(level + 10)], lossless=True
        )
    grey(110).save(data / "camera.jpg", "MPO", save_all=True, append_images=[grey(255)])
    levels = seen(PICTURE, data, preprocess="raw").mean((1, 2, 3))
    assert levels == pytest.approx(range(10, 120, 10), abs=1)


def test_deep_pictures_are_scaled(seen, data):
    Image.fromarray(RAMP).save(data / "float.tif")
    for name in ("16.pgm", "16.png", "16.tif"):
        Image.fromarray((RAMP * 65535).astype(np.uint16)).save(data / name)
    assert np.abs(seen(PICTURE, data, preprocess="unit") - RAMP).max() < 1 / 255


UNREADABLE = {
    "kelvin.tif": lambda path: Image.fromarray(RAMP * 300).save(path),
    "nan.tif": lambda path: Image.fromarray(RAMP * np.nan).save(path),
    "32.tif": lambda path: Image.fromarray((RAMP * 60000).astype(np.int32)).save(path),
    "12.png": lambda path: Image.fromarray((RAMP * 4095).astype(np.uint16)).save(path),
    "phone.HEIC": lambda path: path.write_bytes(b"\0\0\0\x18ftypheic"),
    "unmounted": lambda path: path.symlink_to("nowhere"),
    "frame.npy": lambda path: np.save(path, np.ones((8, 8, 3), np.uint8)),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_beside_pictures_is_refused(seen, data, name):
    for index in range(3):
        grey(index).save(data / f"{index}.png")
    UNREADABLE[name](data / name)
    with pytest.raises(LabkitError, match=name):
        seen(PICTURE, data, preprocess="unit")


@pytest.mark.parametrize("how", ["imagenet", "imagnet"])
@pytest.mark.parametrize("inputs", [None, {"x": noise(1, 3, 8, 8)}], ids=["none", "arrays"])
def test_preprocess_is_never_ignored(seen, check, inputs, how):
    with pytest.raises(LabkitError, match="`preprocess`"):
        seen(PICTURE, inputs, preprocess=how)
    with pytest.raises(LabkitError, match="`preprocess`"):
        check(torch.nn.ReLU().eval(), torch.ones(1, 3, 8, 8), preprocess=how)


@pytest.mark.parametrize(("how", "named"), [("imagnet", "imagnet"), ('{"color": "BGR"}', "color")])
def test_a_misspelt_preprocess_is_refused(seen, data, how, named):
    grey(0).save(data / "a.png")
    with pytest.raises(LabkitError, match=named):
        seen(PICTURE, data, preprocess=how)
