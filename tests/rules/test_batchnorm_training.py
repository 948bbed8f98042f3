"""A batch norm in training mode keeps its meaning, running statistics included."""

import numpy as np
import pytest
import torch
from rewriting import assert_exact


@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 5), (2, 3, 4, 5)])
def test_the_rewrite_gives_what_torch_does(graph_file, shape):
    rng, axes = np.random.default_rng(0), ",".join("?" * len(shape))
    x, (scale, bias, mean, var) = rng.normal(size=shape).astype("f"), rng.random((4, 3), "f")
    path = graph_file(
        f"""g (float[{axes}] x) => (float[{axes}] y, float[3] new_mean, float[3] new_var) {{
        y, new_mean, new_var = BatchNormalization<training_mode=1, momentum=0.7, epsilon=0.01>(
            x, scale, bias, mean, var) }}""",
        **{"scale": scale, "bias": bias, "mean": mean, "var": var},
    )
    tensors = map(torch.from_numpy, (scale, bias))
    y = torch.nn.functional.batch_norm(torch.from_numpy(x), None, None, *tensors, True, eps=0.01)
    channels = x.swapaxes(0, 1).reshape(3, -1)
    expected = {
        "y": y.numpy(),
        "new_mean": 0.7 * mean + 0.3 * channels.mean(1),
        "new_var": 0.7 * var + 0.3 * channels.var(1),
    }
    assert_exact(path, {"x": x}, expected)
