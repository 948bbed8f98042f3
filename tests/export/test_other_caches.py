"""A result may hold a cache that is more than keys and values."""

import json

import pytest
import torch

from labkit.engine.runtime.structure import as_stored, assemble, constant, describe, gather
from labkit.errors import UsageError


@torch.no_grad()
def test_a_hybrids_cache_is_rebuilt_from_a_manifest_and_the_original_decodes_from_it():
    hf = pytest.importorskip("transformers", "5.5")
    config = hf.Lfm2Config(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, layer_types=["conv", "full_attention"],
        initializer_range=0.5,
    )  # fmt: skip
    model, ids, tensors = hf.Lfm2Model(config).eval(), torch.randint(50, (2, 6)), {}

    def keep(tensor):
        tensors[name := str(len(tensors))] = tensor.clone()
        return name

    stored = as_stored(describe(model(ids[:, :5]).past_key_values, keep), constant)
    rebuilt = assemble(json.loads(json.dumps(stored)), tensors)
    last = model(ids[:, 5:], past_key_values=rebuilt).last_hidden_state
    torch.testing.assert_close(last, model(ids).last_hidden_state[:, 5:], atol=1e-4, rtol=1e-4)
    with pytest.raises(UsageError, match="cannot take past, with 'DynamicCache', 'Linear"):
        gather(stored, rebuilt, "past", {})


def test_a_manifest_cannot_name_just_any_class():
    stored = {"kind": "object", "class": "subprocess:Popen", "keys": ["pid"]}
    assert assemble(stored | {"items": [{"value": 7}]}, {}) == {"pid": 7}
