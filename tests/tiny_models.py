"""Small transformers models with random weights, built offline, and the plain loop that Ladle must equal."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from libs.data.forest import Branch, Forest
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained
from libs.models.lora import add_lora
from libs.models.weights import weight_reader
from libs.parallel import allocate, fill
from tests.tiny_tokenizer import VOCAB_SIZE, tiny_tokenizer

FAMILIES = ("llama", "qwen2", "qwen3", "mistral")

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
# Each family gets the trait that sets it apart.
_TRAITS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 7},
}


def tiny_config(family="llama", **changes):
    """`family` is any model_type."""
    return AutoConfig.for_model(family, **(_SIZES | _TRAITS.get(family, {}) | changes))


def tiny_model(family="llama", seed=0, **changes):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation="eager")
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Ones and zeros would hide a norm's weight or a bias going unused.
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_tiny_model(folder, family="llama", dtype=torch.float32, tokenizer=None, **changes):
    tiny_model(family, **changes).to(dtype).save_pretrained(folder)
    (tiny_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


def load_reference(folder):
    """The model as plain transformers loads it, which must need every tensor there and no other."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_patched(folder, lora=None, device="cpu", kernels="torch", **options):
    base = Pretrained(folder)
    model = CausalLM(base.config, Kernels(kernels, device), **options)
    if lora:
        add_lora(model, lora)
    read = weight_reader(model, base)
    allocate(model, torch.device(device))
    fill(model, read)
    return model


def with_weights_of(reference, config=None, **options):
    """Ladle's model, in evaluation mode, with the config and the weights of the transformers model `reference`."""
    model = CausalLM(config or reference.config, Kernels("torch"), **options)
    allocate(model, torch.device("cpu"))
    model.load_state_dict(reference.state_dict())
    return model.eval()


def random_branches(seed=0, count=6, length=24):
    """Sequences that share prefixes of many lengths. One repeats another, and one is a prefix of another."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(VOCAB_SIZE, size=length)]
    while len(sequences) < count - 2:
        shared = sequences[random.integers(len(sequences))][: random.integers(length)]
        sequences.append(np.append(shared, random.integers(VOCAB_SIZE, size=random.integers(2, length))))
    sequences += [sequences[1], sequences[0][: length // 2]]
    return [Branch(ids, random.random(len(ids)) < 0.6) for ids in sequences]


def reference_loss(model, branches):
    """The summed loss of a transformers model, one example at a time."""
    total = 0
    for branch in branches:
        ids, trained = (torch.as_tensor(np.array(x), device=model.device) for x in branch[:2])
        logits = model(ids.long()[None], use_cache=False).logits[0, :-1].float()
        total = total + (F.cross_entropy(logits, ids.long()[1:], reduction="none") * trained[1:]).sum()
    return total


def assert_near(actual, expected, tolerance=1e-5, name=""):
    """Relative to the whole tensor's norm, since single elements can cancel to nearly nothing."""
    assert actual.shape == expected.shape, name
    error = (actual.detach().double() - expected.detach().double()).norm()
    assert error <= tolerance * expected.detach().double().norm(), f"{name}: {error} of {expected.norm()}"


def assert_same_loss_and_gradients(model, reference, branches, share_prefixes=True):
    model.zero_grad()
    reference.zero_grad()
    loss, expected = model(Forest.of(branches, share_prefixes)), reference_loss(reference, branches)
    assert_near(loss, expected)
    loss.backward()
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert gradients.keys() == dict(model.named_parameters()).keys()
    scale = torch.nn.utils.get_total_norm(gradients.values())
    for name, parameter in model.named_parameters():
        assert (parameter.grad - gradients[name]).norm() <= 1e-5 * scale, name
