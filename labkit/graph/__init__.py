"""ONNX in, ONNX or findings out. Needs neither TensorRT nor a GPU."""
