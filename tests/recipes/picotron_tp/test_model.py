import pytest
import torch

from libs.kernels import Kernels
from libs.parallel import allocate, fill
from tests.launch import load_recipe
from tests.recipes.picotron_tp.reference import mean_loss
from tests.tiny_models import assert_near, tiny_model

Llama = load_recipe("picotron_tp", "model").Llama

_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 2048}
CONFIGS = {
    "tied": {},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "rms_norm_eps": 0.01},
    "llama3": {
        "tie_word_embeddings": False,
        "rope_parameters": _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 64.0},
    },
    "yarn": {"rope_parameters": _SCALED | {"rope_type": "yarn"}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_built_on_meta_has_transformers_buffers_logits_and_gradients(name):
    reference = tiny_model(**CONFIGS[name])
    with torch.device("meta"):
        model = Llama(reference.config, Kernels("torch"))
    allocate(model, torch.device("cpu"))
    fill(model, lambda name, slices: reference.get_parameter(name).detach()[slices])
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    assert all(torch.equal(buffer, reference.model.rotary_emb.inv_freq) for buffer in model.buffers())

    rows = torch.randint(320, (2, 41), generator=torch.Generator().manual_seed(0))
    assert_near(model(rows), reference(rows).logits)
    loss, expected = model(rows[:, :-1], rows[:, 1:]) / 80, mean_loss(reference, rows)
    assert_near(loss, expected)
    (loss + expected).backward()
    for name, parameter in model.named_parameters():
        assert_near(parameter.grad, reference.get_parameter(name).grad, name=name)
