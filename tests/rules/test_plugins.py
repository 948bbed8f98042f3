"""The nodes of other tools' plugins, held to what those plugins are documented to give."""

import numpy as np
import pytest
import torch
from checking import noise
from rewriting import assert_same, rewritten, run_as_written
from torch.nn import functional

from labkit.engine.runtime.torch_graph import TorchGraph
from labkit.errors import RewriteError
from labkit.graph.model_file import load_model

HEADER = '<ir_version: 8, opset_import: ["" : 11, "mmdeploy" : 1]>'


def overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def greedy(boxes, scores, least, most, agnostic=False):
    """For one image: rows of a box, its score and its class."""
    kept = []
    for anchor, label in zip(
        *np.unravel_index(np.argsort(-scores, None), scores.shape), strict=True
    ):
        rivals = [row[:4] for row in kept if agnostic or row[5] == label]
        if scores[anchor, label] >= least and all(overlap(boxes[anchor], x) < 0.4 for x in rivals):
            kept.append(np.r_[boxes[anchor], scores[anchor, label], label])
    return np.float32(kept[:most]).reshape(-1, 6)


def candidates():
    """The second image has few that count, and the third none."""
    random = np.random.default_rng(0)
    centres, sizes = random.random((2, 3, 30, 2), "f") * 20 + 5
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
    scores = random.random((3, 30, 3), "f") * np.float32([1, 0.52, 0.1])[:, None, None]
    return np.concatenate([centres, sizes], -1), corners, scores


def both_ways(path, inputs):
    """On ONNX Runtime, and as a hybrid would run it."""
    file = rewritten(path)
    graph, outputs = TorchGraph(load_model(file), torch.device("cpu")), run_as_written(file, inputs)
    assert_same(graph.run(inputs), outputs)
    return outputs.values()


@pytest.mark.parametrize(
    "option",
    [
        "box_coding=0",
        "box_coding=1",
        "score_activation=1",
        "class_agnostic=1",
        "background_class=0",
    ],
)
def test_efficient_nms_gives_the_plugins_four_outputs(graph_file, option):
    path = graph_file(
        f"""{HEADER} g (float[n,a,4] b, float[n,a,3] s)
        => (int32[n,1] count, float[n,9,4] boxes, float[n,9] scores, int32[n,9] labels) {{
        count, boxes, scores, labels = EfficientNMS_TRT<max_output_boxes=9, iou_threshold=0.4,
            score_threshold=0.5, {option}>(b, s) }}"""
    )
    centred, corners, scores = candidates()
    given = {"b": centred if option == "box_coding=1" else corners, "s": scores.copy()}
    if "activation" in option:
        given["s"] = np.log(scores / (1 - scores))
    if "background" in option:
        scores[..., 0] = 0
    for image, (count, *columns) in enumerate(zip(*both_ways(path, given), strict=True)):
        rows = greedy(corners[image], scores[image], 0.5, 9, "agnostic" in option)
        assert count == len(rows)
        expected = np.pad(rows, ((0, 9 - len(rows)), (0, 0)))
        np.testing.assert_allclose(np.column_stack(columns), expected, atol=1e-5)


def test_batched_nms_takes_the_best_of_each_class_and_pads_with_no_label(graph_file):
    path = graph_file(
        f"""{HEADER} g (float[3,30,1,4] b, float[3,30,3] s)
        => (float[3,9,5] rows, int32[3,9] labels)
        {{ rows, labels = mmdeploy.TRTBatchedNMS<topk=2, keep_topk=9, iou_threshold=0.4,
            score_threshold=0.5, background_label_id=-1, clip_boxes=0>(b, s) }}"""
    )
    _, corners, scores = candidates()
    outputs = both_ways(path, {"b": corners[:, :, None], "s": scores})
    best = scores * (scores >= np.sort(scores, 1)[:, -2:-1])
    for image, columns in enumerate(zip(*outputs, strict=True)):
        rows = greedy(corners[image], best[image], 0.5, 9)
        expected = np.r_[rows, np.tile([0, 0, 0, 0, 0, -1], (9 - len(rows), 1))]
        np.testing.assert_allclose(np.column_stack(columns), expected, atol=1e-5)


X, W = torch.tensor(noise(2, 4, 6, 6)), torch.tensor(noise(3, 4, 3, 3))
GRID = torch.tensor(noise(2, 5, 5, 2, scale=1.3))
ONE_DOWN = torch.tensor([1.0, 0] * 9).reshape(1, 18, 1, 1).expand(2, 18, 6, 6)
MOVED = functional.conv2d(functional.pad(X, (1, 1, 0, 2)), W)
SAME = "<stride=[1,1], padding=[1,1], dilation=[1,1], groups=1, deform_groups=1>"
NODES = [
    (
        "grid_sampler<interpolation_mode=1, padding_mode=2, align_corners=1>",
        [GRID],
        functional.grid_sample(X, GRID, "nearest", "reflection", True),
    ),
    (f"MMCVDeformConv2d{SAME}", [ONE_DOWN, W], MOVED),
    (f"MMCVModulatedDeformConv2d{SAME}", [ONE_DOWN, torch.full((2, 9, 6, 6), 0.5), W], MOVED / 2),
    (
        "MMCVRoiAlign<output_height=2, output_width=2, sampling_ratio=2, aligned=1>",
        [torch.tensor([[1.0, 0, 2, 4, 6]])],
        functional.avg_pool2d(X[1:, :, 2:, :4], 2),
    ),
    (
        "TRTBicubicInterpolate<scale_factor=[2.0, 3.0], align_corners=0>",
        [],
        functional.interpolate(X, scale_factor=(2, 3), mode="bicubic"),
    ),
    (
        "TRTInstanceNormalization<epsilon=0.1>",
        [torch.ones(4), torch.zeros(4)],
        functional.instance_norm(X, eps=0.1),
    ),
    ("GatherTopk", [torch.tensor([[3], [0]], dtype=torch.int32)], X[[0, 1], [3, 0], None]),
]


@pytest.mark.parametrize(("node", "others", "expected"), NODES, ids=[n[0][:12] for n in NODES])
def test_mmdeploys_nodes_give_what_torch_does(graph_file, node, others, expected):
    weights = {f"w{index}": tensor.numpy() for index, tensor in enumerate(others)}
    text = f"""{HEADER} g (float[2,4,6,6] x) => (float[?,?,?,?] y)
        {{ y = mmdeploy.{node}({", ".join(["x", *weights])}) }}"""
    actual = run_as_written(rewritten(graph_file(text, **weights)), {"x": X.numpy()})
    assert_same(actual, {"y": expected})


@pytest.mark.parametrize("node", ["grid_sampler(x)", "grid_sampler<padding_mode=7>(x, x)"])
def test_a_node_that_is_not_as_documented_is_declined(graph_file, node):
    text = f"{HEADER} g (float[2,4,6,2] x) => (float[?,?,?,?] y) {{ y = mmdeploy.{node} }}"
    with pytest.raises(RewriteError, match="'make_y' has inputs or attributes"):
        rewritten(graph_file(text))
