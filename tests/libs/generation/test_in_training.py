"""Generating inside a run, on every engine: it sees the current weights, and changes nothing in the run."""

from unittest.mock import patch

import pytest
import torch

from libs.data import Batch, ChatTemplate, Forest, Prompt
from libs.errors import UserError
from libs.finetuning import FinetuneSettings, build_engine
from libs.generation import Episodes, Generator, Sampling, complete, generate
from libs.generation.snapshot import is_sharded
from libs.kernels import Kernels
from libs.models import CausalLM, MoeLM, Pretrained
from libs.models.lora import Lora, add_lora
from libs.models.weights import weight_reader
from libs.parallel import Mesh
from tests.generating import branching_prompts, completed, greedy
from tests.launch import ROOT, on_ranks
from tests.tiny_families import save_family
from tests.tiny_models import load_patched, load_reference, random_branches, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer

PROMPTS = branching_prompts()[:5]
SAMPLING = Sampling(6, temperature=1.0, stop_ids=tuple(range(3, 400, 9)))


def lora_for(folder):
    has_experts = hasattr(Pretrained(folder).config, "num_local_experts")
    return Lora(4, 8, targets=("all-linear",) + ("experts",) * has_experts)


def train(folder, mesh, flags, generates):
    settings = FinetuneSettings(base_model=str(folder), dtype="float32", learning_rate=0.05, **flags)
    base = Pretrained(folder)
    model = CausalLM(base.config, Kernels("torch"))
    if settings.lora_rank:
        add_lora(model, lora_for(folder))
    engine = build_engine(model, weight_reader(model, base), settings, mesh)
    answers = []
    for step in range(2):
        branches = random_branches(step)
        tokens = sum(int(branch.trained[1:].sum()) for branch in branches)
        forest = Forest.of(branches[mesh.rank :: mesh.world_size])
        engine.accumulate(Batch([{"forest": forest}], tokens, len(branches), tokens))
        engine.update()
        if generates:  # Rank 1 has no prompts in the first step, and most of them in the second.
            mine = ([range(5), range(0)], [range(1), range(1, 5)])[step][mesh.rank]
            answers = completed(model, [PROMPTS[i] for i in mine], mesh, SAMPLING, num_samples=2, prompt_indices=mine)
        if generates and step == 0 and is_sharded(model):
            check_refusals(model, mesh)
    return {name: weight.clone() for name, weight in engine.weights()}, answers


def check_refusals(model, mesh):
    """One rank's trouble is every rank's. `generate` still answers when the model cannot be gathered."""
    with pytest.raises(UserError, match="at least one token"):
        complete(model, [[1] * mesh.rank], mesh, SAMPLING)
    expected = list(generate(model, PROMPTS[0], mesh, max_new_tokens=3))
    with patch("libs.generation.generator.spare_bytes", lambda device: mesh.rank * 2**40):
        with pytest.raises(UserError, match="gathers the whole model"):
            complete(model, PROMPTS, mesh, SAMPLING)
        assert list(generate(model, PROMPTS[0], mesh, max_new_tokens=3)) == expected


def train_each(folder, layouts):
    mesh = Mesh.from_env("cpu")
    return [[train(folder, mesh, flags, generates) for generates in (True, False)] for flags in layouts]


def check(folder, mesh, layouts):
    for flags, first, second in zip(layouts, *on_ranks(2, train_each, folder, layouts), strict=True):
        (weights, answers), (undisturbed, _) = first
        assert all(torch.equal(weights[name], undisturbed[name]) for name in undisturbed), flags
        model = load_patched(folder, lora_for(folder) if flags.get("lora_rank") else None)
        untrained = completed(model, PROMPTS, mesh, SAMPLING, num_samples=2)
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        assert answers + second[0][1] == completed(model, PROMPTS, mesh, SAMPLING, num_samples=2) != untrained, flags


def test_ranks_with_uneven_prompts_sample_from_the_current_weights_and_leave_training_alone(llama, mesh):
    sharded = {"fsdp": "full_shard", "activation_checkpointing": True}
    check(llama, mesh, [{"fsdp": None}, sharded, {"fsdp": "shard_grad_op", "lora_rank": 4}])


@pytest.mark.slow
def test_the_same_holds_under_zero(llama, mesh):
    configs = ROOT / "recipes/sft_llama_fsdp/configs"
    zero2, zero3 = ({"deepspeed_config": str(configs / f"zero{stage}.json")} for stage in (2, 3))
    check(llama, mesh, [zero2, zero3, zero3 | {"lora_rank": 4}])


@pytest.mark.slow
def test_the_same_holds_with_offloading_and_compiled_blocks(llama, mesh):
    check(llama, mesh, [{"fsdp": "full_shard offload"}, {"fsdp": None, "compile": True}])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bloom", "qwen3_5", "gpt_oss"])
def test_the_same_holds_on_the_other_paths(tmp_path, mesh, family):
    folder = save_tiny_model(tmp_path, family) if family == "bloom" else save_family(tmp_path, family, text_only=True)
    check(folder, mesh, [{"fsdp": "full_shard"}, {"fsdp": "full_shard", "lora_rank": 4}])


def check_answering_together(generator, mesh):
    """The ranks' prefills add up. A rank whose prompt is refused serves its experts, and then both raise."""
    episodes, template = Episodes(), ChatTemplate(tiny_tokenizer(), "chatml")

    def answer(*all_ids):
        prompts = [Prompt(ids, [], None, None, None, [], {}, "data.jsonl:1") for ids in all_ids]
        return episodes.answer(generator, template, prompts, mesh, Sampling(3), 1, 99)

    answer([5, 6, 7], [8, 9])
    assert episodes.prefilled_tokens == 5
    with pytest.raises(UserError, match="Prompt 1 must be a list of at least one token"):
        answer([5, 6, 7], [])


def with_experts_spread(folder):
    mesh, base = Mesh.from_env("cpu", ep=2), Pretrained(folder)
    model = MoeLM(base.config, Kernels("torch"), ep=mesh.ep)
    model.load(base, mesh.device)
    own = completed(model, PROMPTS[: 3 * mesh.rank + 1], mesh, Sampling(2 + 3 * mesh.rank))
    check_answering_together(Generator(model, mesh), mesh)
    return own, list(generate(model, PROMPTS[0], mesh, max_new_tokens=5))


@pytest.mark.slow
def test_a_rank_that_has_finished_still_serves_its_experts(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    reference = load_reference(save_tiny_model(tmp_path, "qwen3_moe", initializer_range=0.3, **sizes))
    expected = [greedy(reference, prompt, 5) for prompt in PROMPTS[:4]]
    assert on_ranks(2, with_experts_spread, tmp_path) == [([expected[0][:2]], expected[0]), (expected, expected[0])]
