"""Converting a file to fp16, and running it with every rounding that a GPU would make."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from labkit.graph.model_file import load_model
from labkit.graph.precision.convert import convert_to_fp16


def halved(path, keep=()):
    model = load_model(path)
    kept = convert_to_fp16(model, keep)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    original = onnx.load(path).graph
    assert [(v.name, v.type) for v in (*proto.graph.input, *proto.graph.output)] == [
        (v.name, v.type) for v in (*original.input, *original.output)
    ]
    return proto, kept


class GatherElements(OpRun):
    """ONNX's own fails on axes longer than 64 in the releases that Python 3.10 gets."""

    def _run(self, data, indices, axis=0):
        return (np.take_along_axis(data, indices, axis),)


def run(proto, feeds):
    """ONNX's reference rounds at every node; ONNX Runtime's CPU provider does not."""
    evaluator = ReferenceEvaluator(proto, new_ops=[GatherElements])
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))
