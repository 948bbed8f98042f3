"""The Resize rewrite against ONNX Runtime, ONNX's own definition and torch."""

import numpy as np
import pytest
import torch
from image_cases import assert_engine_in_range, by_definition, noise, one_node
from rewriting import assert_engine, assert_exact, rewritten, run_as_written
from torch.nn import functional

from labkit.errors import RewriteError

HOW = "coordinate_transformation_mode"
TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AS_TORCH = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5, "axes": [2, 3]}


def resize(graph_file, attributes, x, *, roi=None, scales=None, sizes=None, **options):
    given = {"roi": roi, "scales": scales, "sizes": sizes}
    order = ", ".join(["x", *('""' if a is None else n for n, a in given.items())])
    weights = {
        name: np.array(array, np.int64 if name == "sizes" else np.float32)
        for name, array in given.items()
        if array is not None
    }
    order = order.removesuffix(', ""')
    return one_node(graph_file, "Resize", attributes, {"x": x}, weights, order=order, **options)


def random_case(graph_file, seed, dynamic=()):
    """Always with one option that TensorRT refuses."""
    rng, mode = np.random.default_rng(seed), ["linear", "cubic", "nearest"][seed % 3]
    x = noise(rng, *rng.integers(3, 12, rank := rng.integers(1, 6)))
    axes = rng.permutation(rank)[: rng.integers(1, 4)]
    attributes = {
        "mode": mode,
        "axes": axes,
        HOW: rng.choice(TRANSFORMATIONS),
        "nearest_mode": rng.choice(ROUNDINGS),
        "exclude_outside": int(mode == "cubic" and rng.integers(2)),
        "cubic_coeff_a": rng.choice([-0.5, -0.75]),
        "antialias": int(mode != "nearest" and rng.integers(2)),
    }
    given = {"sizes": rng.integers(2, 16, len(axes))}
    if (option := seed // 3 % 4) == 0:
        attributes["keep_aspect_ratio_policy"] = rng.choice(["not_larger", "not_smaller"])
        given["sizes"] += 6
    elif option == 1:
        attributes |= {HOW: "tf_crop_and_resize", "extrapolation_value": 7.0}
        given["roi"] = np.repeat([0.1, 0.9], len(axes)) + rng.uniform(-0.3, 0.3, 2 * len(axes))
    elif option == 2 or mode == "nearest":
        attributes[HOW] = "half_pixel_symmetric"
        given = {"scales": rng.uniform(0.4, 2.5, len(axes))}
    else:
        attributes["antialias"] = 1
    if mode == "nearest":  # On a tie the definition, in fp64, is no guide.
        attributes["nearest_mode"] = rng.choice(ROUNDINGS[: 4 if option else 2])
    path = resize(graph_file, attributes, x, dynamic=dynamic, **given)
    return path, {"x": x}, (run_as_written if mode == "nearest" else by_definition)(path, {"x": x})


@pytest.mark.parametrize("dynamic", ["", "x"])
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(s, marks=pytest.mark.slow) for s in range(12, 60))]
)
def test_it_is_resize(graph_file, seed, dynamic):
    assert_exact(*random_case(graph_file, seed, dynamic))


@pytest.mark.parametrize("dynamic", ["", "x"])
@pytest.mark.parametrize("excludes", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_wide_filters_are_onnx_runtimes(graph_file, mode, excludes, dynamic):
    x = noise(np.random.default_rng(0), 1, 2, 90, 131)
    attributes = AS_TORCH | {"mode": mode, "exclude_outside": excludes}
    assert_exact(resize(graph_file, attributes, x, sizes=[4, 5], dynamic=dynamic), {"x": x})


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_labels_are_resized_exactly(graph_file, dtype):
    x = np.arange(2**30, 2**30 + 12, dtype=dtype).reshape(1, 1, 3, 4)
    path = rewritten(resize(graph_file, {"mode": "nearest"}, x, scales=[1, 1, 2, 2]))
    assert (run_as_written(path, {"x": x})["y"] == x.repeat(2, 2).repeat(2, 3)).all()


def test_integers_are_not_interpolated(graph_file):
    path = resize(graph_file, {"mode": "linear"}, np.int32([[1, 2]]), scales=[1, 2])
    with pytest.raises(RewriteError, match="does not say how that is rounded"):
        rewritten(path)


def test_a_nan_stays_near_its_place(graph_file):
    x = np.zeros((1, 1, 32, 32), np.float32)
    x[..., 0, 0] = np.nan
    path = rewritten(resize(graph_file, AS_TORCH | {"mode": "linear"}, x, sizes=[8, 8]))
    assert np.isnan(run_as_written(path, {"x": x})["y"]).sum() == 1


@pytest.mark.tensorrt
@pytest.mark.slow
class TestEngines:
    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize("seed", [0, 1, 3, 4, 6, 7, 9, 10])
    def test_random_options(self, graph_file, seed, precision):
        assert_engine(*random_case(graph_file, seed), precision)

    @pytest.mark.parametrize("seed", [2, 5, 8])
    def test_nearest(self, graph_file, seed):
        assert_engine(*random_case(graph_file, seed))

    @pytest.mark.parametrize("dtype", [np.int32, np.int64, np.bool_])
    def test_labels(self, graph_file, dtype):
        x = (np.arange(12) % 3).astype(dtype).reshape(1, 1, 3, 4)
        path = resize(graph_file, {"mode": "nearest"}, x, scales=[1, 1, 2, 2])
        assert_engine(path, {"x": x}, {"y": x.repeat(2, 2).repeat(2, 3)})

    @pytest.mark.parametrize("mode", ["linear", "cubic"])
    def test_the_first_axis(self, graph_file, mode):
        x = noise(np.random.default_rng(0), 3, 2, 4, 5)
        path = resize(graph_file, {"mode": mode}, x, scales=[2, 1, 1, 2])
        assert_engine(path, {"x": x}, by_definition(path, {"x": x}))

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize(
        ("attributes", "given"),
        [
            (AS_TORCH | {"mode": "linear"}, {"sizes": [224, 224]}),
            (AS_TORCH | {"mode": "cubic", "exclude_outside": 0}, {"sizes": [224, 224]}),
            (AS_TORCH | {"mode": "linear"}, {"scales": [0.3, 0.4]}),
            (
                {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"},
                {"sizes": [224, 224]},
            ),
        ],
    )
    def test_frames_of_any_size(self, graph_file, attributes, given, precision):
        rng = np.random.default_rng(0)
        small, large = noise(rng, 1, 3, 120, 250), noise(rng, 2, 3, 1080, 2500)
        path = resize(graph_file, attributes, small, dynamic="x", **given)
        assert_engine_in_range(path, {"x": small}, {"x": large}, precision)

    @pytest.mark.parametrize(
        ("mode", "shapes"),
        [
            ("bilinear", None),
            ("bicubic", "x:1x3x270x480/2x3x270x480/4x3x270x480"),
            ("bilinear", "x:1x3x100x100/2x3x270x480/4x3x540x960"),
        ],
    )
    def test_from_torch(self, check, mode, shapes):
        class Shrinking(torch.nn.Conv2d):
            def forward(self, x):
                return super().forward(functional.interpolate(x, 56, mode=mode, antialias=True))

        x = torch.rand(2, 3, 270, 480)
        result = check(Shrinking(3, 4, 3), x, precision="fp16", shapes=shapes)
        assert [finding.code for finding in result.findings] == ["resize-antialias"]
        assert result.status == "repaired", result.verdict
