"""At inference, nn.TransformerEncoder skips padding and gives zeros there. Its export does not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def zeros_for_padding(model: nn.Module) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in model.modules() if torch.backends.mha.get_fastpath_enabled() else ():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                last = module.layers[-1]
                hooks.enter_context(last.register_forward_hook(_zeroed, with_kwargs=True))
        yield


def _zeroed(layer: nn.Module, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
    """torch skips it only if there is no other mask, and every row has its padding at the end."""
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or result.dim() != 3:
        return result
    padding = mask != 0
    after_padding = padding.int().cumsum(1) > 0
    return result.masked_fill((padding & (padding == after_padding).all())[..., None], 0)
