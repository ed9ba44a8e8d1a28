"""Every causal language model type in the installed transformers either trains rightly or is refused for a true reason.

Each test also writes its type's row in docs/reference/model-types.md, so the sweep can run in pieces, with `-k`.
"""

import contextlib
import copy
import fcntl
import re
import resource
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from libs.data.forest import Branch, Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.probe.twin import CHUNK, VOCABULARY, WINDOW, small_config
from libs.models.stored.multimodal import text_config_of
from tests.launch import ROOT
from tests.tiny_models import assert_near, random_branches, reference_loss, with_weights_of

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/reference/model-types.md"
SEQ_LEN = 64
BRANCHES = [Branch(branch.ids % (VOCABULARY - 4) + 4, branch.trained) for branch in random_branches(count=5)]

# Values that a real checkpoint's config has, where transformers' defaults alone do not make a model that runs.
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# At its full depth, a random Gemma 4 magnifies rounding errors beyond any useful tolerance.
_SHALLOW = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
COMPLETIONS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    **{name: {"text_config": _SHALLOW} for name in ("gemma4", "gemma4_unified")},
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _SHALLOW),
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xlstm": {"num_hidden_layers": 2},
    "zamba": {"num_hidden_layers": 9},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True, "num_attention_heads": 2},
    "xmod": {"default_language": "en_XX"},
}
# Types whose own forward and backward do not run on token ids alone, and why.
UNCHECKED = dict.fromkeys(
    ("gemma4_assistant", "gemma4_unified_assistant"), "a draft head, which runs only on another model's keys and values"
) | {"reformer": "in training mode, its own forward takes sequences of only one length"}


@pytest.fixture(autouse=True)
def at_most_3_gib_more():
    """A type whose sizes were not recognised then fails its own test, instead of exhausting the machine."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        in_use = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + 3 * 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def default_config(model_type):
    config = AutoConfig.for_model(model_type, **copy.deepcopy(COMPLETIONS.get(model_type, {})))
    return first_layers(text_config_of(config))


def first_layers(config):
    """`config` with only as many layers as it takes to have one of each kind, if it lists its layers' kinds."""
    depth = getattr(config, "num_hidden_layers", None)
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == depth}
    if not depth or any(
        re.search("shared_layers|_period|_layer_index|per_stack|_ids$|heterog", n) and v
        for n, v in vars(config).items()
    ):
        return config
    kinds = list(zip(*lists.values(), strict=True))
    depth = min(depth, max([4, *(kinds.index(kind) + 1 for kind in kinds)]))
    config = copy.deepcopy(config)
    vars(config).update({name: value[:depth] for name, value in lists.items()})
    with contextlib.suppress(AttributeError, NotImplementedError):  # Some configs compute it from other values.
        config.num_hidden_layers = depth
    return config


def tiny(config):
    """`config` at a tiny width. Its windows are not the size of the twin's."""
    config = small_config(config)
    for name, size in (("sliding_window", WINDOW), ("attention_chunk_size", CHUNK)):
        if vars(config).get(name) == size:
            setattr(config, name, size + 2)
    return config


def tiny_reference(config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        tiny(config), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in model.parameters():  # A weight that starts at zero would hide whatever it multiplies.
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model.eval()


@torch.no_grad()
def sees_later_tokens(model):
    ids = torch.from_numpy(BRANCHES[0].ids)[None]
    first, second = (model(x, use_cache=False).logits[0, :8] for x in (ids, torch.cat([ids[:, :8], ids[:, :16]], 1)))
    return (first - second).norm() > 1e-5 * first.norm()


def write_row(model_type, path, note=""):
    with open(PAGE, "r+", encoding="utf-8") as page:
        fcntl.flock(page, fcntl.LOCK_EX)  # Several pytest workers may write at once.
        before, table = re.split(r"(?<=\| type \| path \| why \|\n\|---\|---\|---\|\n)", page.read())
        rows = {row.split("`")[1]: row for row in table.splitlines()}
        rows[model_type] = f"| `{model_type}` | {path} | {note} |".replace("|  |", "| |")
        before = re.sub(r"(?<=types in transformers )\d+\.\d+", transformers.__version__.rpartition(".")[0], before)
        page.seek(0)
        page.write(before + "".join(f"{rows[name]}\n" for name in sorted(rows) if name in CAUSAL_TYPES))
        page.truncate()


@pytest.mark.parametrize("model_type", sorted(CAUSAL_TYPES))
def test_a_type_trains_with_transformers_gradient_or_is_refused_for_a_true_reason(model_type):
    if model_type in UNCHECKED:
        with pytest.raises(Exception):  # noqa: B017  If this starts to run, take the type off the list.
            reference_loss(tiny_reference(default_config(model_type)).train(), BRANCHES).backward()
        return write_row(model_type, "not checked", UNCHECKED[model_type])
    config = default_config(model_type)
    if config.is_encoder_decoder:
        with pytest.raises(UserError, match="has an encoder and a decoder"):
            CausalLM(config, Kernels("torch"), seq_len=SEQ_LEN)
        return write_row(model_type, "refused", "an encoder-decoder")
    reference = tiny_reference(config)
    if sees_later_tokens(reference):
        with pytest.raises(UserError, match="is not causal"):
            CausalLM(tiny(config), Kernels("torch"), seq_len=SEQ_LEN)
        return write_row(model_type, "refused", "not causal: tokens see later tokens, as in an encoder")

    model = with_weights_of(reference, tiny(config), seq_len=SEQ_LEN)
    loss, expected = model(Forest.of(BRANCHES)), reference_loss(reference, BRANCHES)
    assert_near(loss, expected)
    loss.backward()
    expected.backward()
    gradients = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    total = torch.nn.utils.get_total_norm(gradients.values())
    for name, parameter in model.named_parameters():
        actual = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        wanted = gradients.get(name, torch.zeros_like(parameter))
        assert (actual - wanted).norm() <= 1e-3 * wanted.norm() + 1e-6 * total, name
    write_row(model_type, model.path, re.sub(r" \(.*", "", model.findings.obstacle or ""))
