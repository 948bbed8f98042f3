"""Every rule, through its own example, and the manual's page of them."""

import re
from dataclasses import replace

import pytest
import torch
from checking import abort_on_softsign
from examples import EXAMPLES

import labkit
from labkit.base.advice import for_the_caller
from labkit.base.files import ROOT
from labkit.base.machine.gpu import Gpu
from labkit.check.search import judges, refusals
from labkit.errors import PrecisionError
from labkit.graph.rules.__main__ import page
from labkit.graph.rules.registry import RULES, explain

NEEDS = dict.fromkeys(
    ("engine-mismatch", "engine-failed", "quantized-sum-overflow"), pytest.mark.gpu
)
# The model itself is at fault, or nothing can run it.
NO_WAY_THROUGH = {
    *("engine-failed", "export-mismatch", "fails-in-range", "infinite-constant", "misread"),
    *("gpu-unusable", "hidden-state", "non-finite-output", "unknown-operator"),
}

# No small graph is known that does these to a real TensorRT, so the fault is put in its way.
STAGED = {
    "tensorrt-crashed": (refusals, "ask", abort_on_softsign),
    "engine-failed": (judges, "WORKER", "math"),
    "resize-align-corners": ("labkit.graph.rules.resize.OLDER_ONNX", True),
}
HARMLESS = "g (float[4] x) => (float[4] y) { y = Softsign(x) }"
# How to check the examples that show their fault only so.
OPTIONS = {
    "build-failed": {"precision": "bf16"},
    "conv-plus-fill": {"shapes": "x:1x32x20/1x32x80/1x32x320"},
    "coordinates-rounded": {"precision": "fp16"},
    "fails-in-range": {"shapes": "x:1x3x4/2x3x4/8x3x4"},
    "fp16-overflow": {"precision": "fp16"},
    "metric-missed": {"precision": "fp16", "metric": "top1"},
    "precision-loss": {"precision": "fp16"},
}


class Accumulating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.total = torch.cat([self.total, x])
        return self.total.mean() * x


class TwoFaced(torch.nn.Module):
    def forward(self, x):
        return x.sin() if torch.compiler.is_exporting() else x.cos()


MODULES = {"hidden-state": Accumulating, "export-mismatch": TwoFaced}


@pytest.mark.tensorrt
@pytest.mark.parametrize(
    "rule",
    [pytest.param(r, id=code, marks=NEEDS.get(code, ())) for code, r in RULES.items()],
)
def test_a_rules_example_shows_it_and_its_repair_holds(
    rule, check, graph_file, monkeypatch, this_board
):
    if rule.code in STAGED:
        monkeypatch.setattr(*STAGED[rule.code])
    if rule.code == "engine-mismatch":  # Its example is a fault that another rule knows.
        monkeypatch.delitem(RULES, "recurrent-activation")
    if rule.code == "gpu-unusable":
        broken = replace(this_board.torch, launched=False)
        board = replace(this_board, gpu=Gpu("A GPU", "9.0", 80), torch=broken)
        monkeypatch.setattr("labkit.check.problem.workdir.describe_board_in", lambda _: board)
    if rule.code in MODULES:
        model, inputs = MODULES[rule.code](), torch.randn(4)
    else:
        model, inputs = graph_file(EXAMPLES.get(rule.code, HARMLESS)), None
    if rule.stage == "guard":
        return assert_guarded(rule, model)
    options = {"precision": "fp32"} | OPTIONS.get(rule.code, {})
    result = check(model, inputs, **options)
    ours = [finding for finding in result.findings if finding.code == rule.code]
    if not ours and rule.code == "if-shape-mismatch":
        pytest.skip("only a TensorRT before 10.11 has the fault")
    if not ours and not labkit.backend().label.startswith("TensorRT-RTX 1.4"):
        assert rule.stage in ("refusal", "failure", "misreading") or rule.code in NEEDS
        pytest.skip("this TensorRT does not have the fault")
    assert ours, result.findings
    assert all(finding.message and finding.fix for finding in ours)
    for finding in ours:
        assert finding.fix == for_the_caller(rule.fix) or "stay in fp32" in finding.fix
    if rule.repair or rule.formula:
        assert result.status == "repaired", result.verdict
    elif (
        options["precision"] == "fp32" and rule.code != "tensorrt-crashed"
    ):  # A function body does.
        assert result.status == ("failed" if rule.code in NO_WAY_THROUGH else "hybrid")


def assert_guarded(rule, model):
    """The build is refused, or is right."""
    assert explain("guard", labkit.load_model(model).graph[0])[0] is rule
    try:
        engine = labkit.build_engine(model, tf32=False)
    except PrecisionError as error:
        assert rule.fix in str(error)
        return
    assert torch.cuda.is_available()
    inputs = {"a": torch.randn(64, 64), "b": torch.randn(64, 64)}
    labkit.compare(
        labkit.Runner(engine).run(inputs, convert=True), inputs["a"] @ inputs["b"]
    ).require()


def test_every_rule_that_is_written_is_listed():
    sources = (path.read_text() for path in (ROOT / "labkit/graph/rules").rglob("*.py"))
    codes = [code for source in sources for code in re.findall(r'code="(.+?)"', source)]
    assert sorted(codes) == sorted(RULES)


def test_the_manual_is_up_to_date():
    stored = (ROOT / "docs/findings.md").read_text()
    assert stored == f"{page()}\n", "run: python -m labkit.graph.rules > docs/findings.md"
