import pytest
import torch

from libs.errors import UserError
from libs.generation import Sampling, complete, layers
from libs.generation.single import with_plain_cache
from tests.generating import branching_prompts
from tests.libs.models.test_every_type import CAUSAL_TYPES, UNCHECKED, VOCABULARY, default_config, tiny_reference
from tests.tiny_models import with_weights_of

# An attention module that is called twice, a looped model, a mixer with no state to store, and a window of 0.
QUICK = ("diffllama", "hrm_text", "minimax", "qwen2_moe")
# With random weights, changing each by 1e-7 changes these models' logits by 0.4. So their matmuls must round alike.
CHAOTIC = ("gemma3n", "gemma3n_text")
TYPES = [t if t in QUICK else pytest.param(t, marks=pytest.mark.slow) for t in sorted({*CAUSAL_TYPES} - {*UNCHECKED})]


@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_that_trains_samples_with_transformers_probabilities(model_type, monkeypatch):
    monkeypatch.setattr(layers, "_MIN_PACKED_ELEMENTS", 2**62 if model_type in CHAOTIC else 0)
    config = default_config(model_type)
    if config.is_encoder_decoder:
        pytest.skip("an encoder-decoder does not train")
    reference, prompts = tiny_reference(config), branching_prompts(VOCABULARY)[1:4]
    try:
        model = with_weights_of(reference, seq_len=64)
    except UserError as error:
        pytest.skip(str(error))
    for done in complete(model, prompts, None, Sampling(4, temperature=0.2, top_k=1)):
        ids = torch.tensor([prompts[done.prompt] + done.ids])
        with torch.no_grad():
            logits = reference(ids, use_cache=False).logits[0, -5:-1]
        if model.path == "stock" and done.log_prob != log_prob(logits, done.ids):
            # For some types, transformers' own cache gives other logits than its forward pass without one.
            options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "output_logits": True}
            logits = torch.cat(reference.generate(ids[:, :-4], return_dict_in_generate=True, **options).logits)
        assert done.log_prob == log_prob(logits, done.ids), model.path
    if model.path != "stock":  # The cache of a model that is too large to gather.
        next_logits, ids = with_plain_cache(model), ids[0].tolist()
        with torch.no_grad():
            logits = torch.cat([next_logits(ids[:end]) for end in range(-4, 0)])
        assert done.log_prob == log_prob(logits, done.ids)


def log_prob(logits, ids):
    return pytest.approx((logits / 0.2).log_softmax(1)[range(len(ids)), ids].sum().item(), abs=2e-3)
