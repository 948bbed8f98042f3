"""What a rule is, and the evidence that it is shown."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import onnx
import onnx_ir as ir

from labkit.graph.analysis import is_standard
from labkit.graph.expressions import Formula

Compared = Literal[
    "reference", "export", "fp64", "rounded positions", "rounded graph", "engine", "metric"
]
Stage = Literal[
    "refusal",
    "miscomputed",
    "graph",
    "data-sized",
    "guard",
    "failure",
    "misreading",
    "overflow",
    "state",
    Compared,
]
Subject = Literal["torch", "export", "graph", "profile"]
KEEP_FP32: Literal["keep fp32"] = "keep fp32"
OUTSIDE_TENSORRT = "A hybrid can run the node outside TensorRT."
# What TensorRT and ONNX Runtime put before a cause, and the signs of one that only they can read.
_PREAMBLE = re.compile(
    r"^.*(Assertion failed: .*?: |Error Code \d+: [\w ]+\(|Status Message: |\[\w+Error\] )"
)
_CODE = re.compile(r"::|__|->|==|&&|\|\||\.cpp|\.cc|\.h:|Myelin|[{}]|^[^(]*\)|\([^)]*$")


@dataclass(frozen=True)
class LayerCheck:
    """How the layer that the parser makes of an operator has to be set, by TensorRT's names."""

    op_type: str
    settings: Callable[[ir.Node], Mapping[str, object]]
    guard: bool = False
    """Whether build_engine corrects the layer."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One fault. As a decorator, it takes the function below it for its `message`."""

    code: str
    meaning: str
    """Its entry in docs/findings.md."""
    stage: Stage = "refusal"
    """What `match` is shown: a node that TensorRT refused; any node, for what TensorRT builds and
    has "miscomputed", for a fault of the "graph" or for a "guard" of a build; the first node that
    is "data-sized"; a Failure, a Misreading, an Overflow, a sentence on a torch model's "state",
    or the Difference of a Compared."""
    on: tuple[str, ...] = ()
    """The operators of ONNX's that can have the fault, if it is only some."""
    when: Callable[[Any], object] = lambda _: True
    message: str | Callable[[Any], str | None] = ""
    """The finding's. A text may have `{node}` in it. A function gives None for another fault."""
    formula: Formula | None = None
    """An exact rewrite of one node. It declines with a RewriteError."""
    repair: Callable[[ir.Model], object] | Literal["keep fp32"] | None = None
    """Or one of a whole flattened graph, in place, for a fault that is not one node's."""
    opset: int = 18
    """What the rewrite is written in. An older graph is converted first."""
    fix: str
    """What the model's author can do. It has to be true whether or not a repair is shipped."""
    example: str = ""
    """A graph in ONNX's text syntax. With it, a check probes for a "miscomputed" fault."""
    hangs: bool = False
    """Whether the build may never end, so that TensorRT is asked only about the rewrite."""
    layer: LayerCheck | None = None

    def __call__(self, message: Callable[[Any], str | None]) -> "Rule":
        return replace(self, message=message)

    def match(self, found: Any) -> str | None:
        """The finding's message, or None if this is some other fault."""
        if (self.on and not is_standard(found, *self.on)) or not self.when(found):
            return None
        return self.message(found) if callable(self.message) else self.message.format(node=found)

    def nodes_in(self, model: ir.Model) -> list[ir.Node]:
        return list(filter(self.match, model.graph.all_nodes()))

    def example_graph(self) -> onnx.ModelProto:
        """At opset 20, unless the text has a header of its own."""
        header = "" if self.example.startswith("<") else '<ir_version: 10, opset_import: ["" : 20]>'
        return onnx.parser.parse_model(header + self.example)

    @property
    def rewrites(self) -> bool:
        return self.formula is not None or callable(self.repair)


@dataclass(frozen=True)
class Failure:
    """`message` is a library's own words, and `node` the node if they name one."""

    stage: Literal["parser", "builder", "run", "crash", "size", "gpu"]
    node: str | None
    message: str
    at: str = ""
    """The sizes at which it failed, if they are not the inputs' own."""
    subject: Subject = "graph"
    op_type: str | None = None

    def sentence(self, beginning: str) -> str:
        """`beginning`, and the cause too if the message has one in plain words."""
        said = _PREAMBLE.sub("", self.message.strip().partition("\n")[0])
        said = quoted[1] if (quoted := re.search(r'&& "(.*)"', said)) else said
        cause = re.split(r"[.!](?:\s|$)", said)[0].strip()
        plain = " " in cause and len(cause) <= 160 and not _CODE.search(cause)
        return f"{beginning}: {cause}." if plain else f"{beginning}."

    @property
    def place(self) -> str:
        return f"this {self.op_type}" if self.op_type else "the graph"


@dataclass(frozen=True)
class Misreading:
    node: str
    setting: str
    written: str
    parsed: str

    def __str__(self) -> str:
        return f"node {self.node!r}: {self.setting} {self.written} was parsed as {self.parsed}"

    def message(self) -> str:
        return (
            f"The file gives {self.setting} as {self.written}, and TensorRT's parser takes it "
            f"for {self.parsed} without a word."
        )


@dataclass(frozen=True)
class Difference:
    """Outputs that are not what they should be. `node` is where that begins."""

    problem: str | None
    node: ir.Node | None = None
    precision: str = ""
    where: str = ""
    """On which inputs or shapes."""
    growth: str = ""
    """How the error stands before the node and after it."""
