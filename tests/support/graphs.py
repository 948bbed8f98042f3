"""Looking things up in an exported graph."""

import onnx


def warps(export):
    return [node.name for node in onnx.load(export.path).graph.node if node.op_type == "GridSample"]
