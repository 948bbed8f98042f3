"""An export without its idle nodes, by a choice of onnxscript's rules.

Its optimiser takes a constant within 1e-8 of 0, or 1e-5 of 1, for that number, and so drops the
epsilon of `log(x + 1e-8)`. It also forgets that a scatter adds, joins bounds that do not meet, and
takes a product of blocks for that of the whole matrices. Those rules are left out.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from onnxscript.rewriter import RewritePass, RewriteRule, onnx_fusions, pattern
from onnxscript.rewriter.rules import common

_TRUSTED = """
    dropout_zero dropout_inference
    cast_constant_of_shape cast_constant_of_shape_without_value collapse_slice collapse_slice2
    materialize_reshape_shape min_max max_min successive_relu cast_cast no_op_cast no_op_expand
    flatten_to_reshape reshape_reshape no_op_transpose transpose_transpose unsqueeze_unsqueeze
    squeeze_reshape_1d no_op_dynamic_scatter_nd normalize_pad_format_conv fuse_pad_into_conv
    fuse_batchnorm_into_conv fuse_batchnorm_into_conv_transpose fuse_batchnorm_into_gemm
    remove_optional_bias_from_conv remove_optional_bias_from_conv_transpose
    remove_optional_bias_from_gemm
"""
_ZERO, _ONE = (pattern.Constant(number, rel_tol=0, abs_tol=0) for number in (0, 1))
_IDLE = (
    lambda op, x: op.Add(x, _ZERO),
    lambda op, x: op.Add(_ZERO, x),
    lambda op, x: op.Sub(x, _ZERO),
    lambda op, x: op.Mul(x, _ONE),
    lambda op, x: op.Mul(_ONE, x),
    lambda op, x: op.Div(x, _ONE),
)


def tidy(model: ir.Model, names: Sequence[str | None]) -> None:
    """`names` are those of the inputs and outputs, which one that is both would lose."""
    idle = [RewriteRule(each, _itself) for each in _IDLE]
    rewrite = RewritePass([*idle, *(getattr(common, f"{name}_rule") for name in _TRUSTED.split())])
    passes.InlinePass()(model)
    for _ in range(2):  # Each step finds more after the other.
        fold_constants(model, onnx_shape_inference=True)
        rewrite(model)
        _register_constants(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
    )(model)
    onnx_fusions.fuse(model)
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=False):
        value.name = name
    passes.NameFixPass()(model)


def _itself(op: Any, x: ir.Value) -> Any:
    return op.Identity(x)


def _register_constants(model: ir.Model) -> None:
    """Of two new constants of one name, the rewriter drops the first."""
    read = dict.fromkeys(value for node in model.graph.all_nodes() for value in node.inputs)
    for index, value in enumerate(read):
        if value and value.const_value and not (value.producer() or value.is_initializer()):
            value.name = f"{value.name}_{index}"
            model.graph.register_initializer(value)
