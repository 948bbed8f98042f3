"""Which values inside an export the torch model computes too."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from labkit.check.problem.on_gpu import activation_of
from labkit.check.problem.steering import Steering
from labkit.check.problem.torch_model import TorchModel
from labkit.check.problem.workdir import Feeds
from labkit.engine.runtime.structure import tensors_in
from labkit.graph.activation_ranges import Activation


class TorchResults(Steering):
    """Runs the model, and keeps a sample of each result of floats, by its number of values."""

    def __init__(self, model: TorchModel, feeds: Feeds, limit: float) -> None:
        super().__init__(feeds, (), limit)
        self.samples: dict[int, list[np.ndarray]] = defaultdict(list)
        model.watch.peek(model.tensors(feeds), self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in tensors_in(result):
            with suppress(RuntimeError, TypeError):  # A sparse one, say, which no graph holds.
                if (sample := activation_of(tensor).sample) is not None:
                    self.samples[tensor.numel()].append(sample)
        return result

    def lacks(self, value: Activation) -> bool:
        if (ours := value.sample) is None:
            return False
        sized, margin = self.samples[math.prod(value.shape)], self.limit * value.peak
        return not any(np.allclose(ours, theirs, self.limit, margin) for theirs in sized)
