"""Building and running engines: the only code that imports TensorRT."""
