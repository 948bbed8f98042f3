"""Parsing and building: the only code that knows how TensorRT releases differ.

Start at build.py.
"""
