"""Graphs of one node, for the tests of the rewrites of image operators."""

import json

import numpy as np
from onnx.reference import ReferenceEvaluator
from rewriting import assert_engine, run_as_written

TYPES = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64"}


def one_node(graph_file, op, attributes, inputs, weights=None, *, dynamic=(), **options):
    """The node reads `order`, or else the inputs and then the weights. `dynamic` names inputs."""

    def declared(name, array):
        sizes = [f"{name}{i}" if name in dynamic else n for i, n in enumerate(array.shape)]
        return f"{TYPES.get(array.dtype.name, 'bool')}[{','.join(map(str, sizes))}] {name}"

    weights, first = weights or {}, next(iter(inputs.values()))
    outputs = options.pop("outputs", {"y": first})
    reads = options.pop("order", ", ".join([*inputs, *weights]))
    how = ", ".join(f"{n}={json.dumps(np.asarray(v).tolist())}" for n, v in attributes.items())
    results = ", ".join(
        f"{TYPES.get(like.dtype.name, 'bool')}[{','.join('?' * like.ndim)}] {name}"
        for name, like in outputs.items()
    )
    body = f"{', '.join(outputs)} = {op}<{how}>({reads})"
    text = (
        f"g ({', '.join(declared(*each) for each in inputs.items())}) => ({results}) {{ {body} }}"
    )
    return graph_file(text, **options, **weights)


def noise(rng, *shape):
    """fp16 holds it exactly, so that an fp16 engine finds the same maxima."""
    return rng.normal(size=shape).astype(np.float16).astype(np.float32)


def by_definition(path, inputs):
    evaluator = ReferenceEvaluator(str(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def assert_engine_in_range(path, small, large, precision):
    """One engine for both sets of inputs."""
    profile = {n: (small[n].shape, large[n].shape, large[n].shape) for n in small}
    for inputs in small, large:
        assert_engine(path, inputs, run_as_written(path, inputs), precision, profiles=[profile])
