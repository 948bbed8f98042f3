"""The operator map: ONNX's own tests of each operator, on this TensorRT. Start at outcomes.py."""
