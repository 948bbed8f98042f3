"""torch has two kinds of setting for TF32, and refuses to read one after the other was set."""

import pytest
import torch

from labkit.engine.tf32 import torch_tf32

MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
pytestmark = pytest.mark.skipif(not hasattr(CUDNN, "conv"), reason="this torch has only one kind")


def settings():
    return [part.fp32_precision for part in (MATMUL, CUDNN.conv, CUDNN.rnn)]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    "users",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
        lambda: setattr(CUDNN.conv, "fp32_precision", "ieee"),
    ],
    ids=["default", "older", "newer", "newer for convolutions"],
)
def test_it_sets_both_kinds_and_restores_the_users(users, allowed):
    with torch_tf32(False):  # It undoes what the user does here.
        CUDNN.allow_tf32 = True
        users()
        before = settings()
        with torch_tf32(allowed):
            assert settings() == ["tf32" if allowed else "ieee"] * 3
            assert MATMUL.allow_tf32 == CUDNN.allow_tf32 == allowed
        assert settings() == before
    assert torch.get_float32_matmul_precision() == "highest" and CUDNN.allow_tf32
