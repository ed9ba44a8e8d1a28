"""Each recipe's train.py, on 8 to 512 ranks: the ranks' calls match, and a step communicates only what it needs.

To add a recipe, give its flags in `RECIPES`. To add a layout, add a `Case` with its formula from needs.py.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.launch import ROOT
from tests.scale import needs
from tests.scale.needs import HEADS, KV_HEADS, MICRO_BATCHES, MLP, TOKENS, VOCAB, WIDTH, line
from tests.scale.recording import RANKS_PER_NODE, STEPS, record
from tests.scale.replay import MismatchError, replay
from tests.tiny_models import save_tiny_model
from tests.tiny_moe import save_tiny_moe

SIZES = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
SHARED = f"--seq_len {TOKENS} --micro_batch_size 1 --gradient_accumulation_steps {MICRO_BATCHES} --eval_iters 1"
CHATS = "--val_set_size 4 --share_prefixes false"  # Each example is then exactly one micro-batch.
RECIPES = {
    "pretrain_gpt": f"--vocab_size {VOCAB} --d_model {WIDTH} --d_ff {MLP} --num_heads {HEADS} --num_layers 2 "
    f"--num_kv_heads {KV_HEADS} --optimizer adamw",
    "picotron_tp": f"--vocab_size {VOCAB} " + " ".join(f"--{name} {size}" for name, size in SIZES.items()),
    "sft_llama_fsdp": CHATS + " --base_model {llama} --data_path {examples} --preview_tokens 0",
    "dpo": CHATS + " --base_model {llama} --data_path {pairs} --plain_text true",
    "grpo": "--val_set_size 4 --base_model {llama} --data_path {pairs} --plain_text true --max_new_tokens 2 "
    "--num_generations 2 --reward {reward}:first_id --beta 0.1",
    "distill": CHATS + " --base_model {llama} --teacher_model {llama} --data_path {examples} --on_policy 0",
    "reward_model": CHATS + " --base_model {llama} --data_path {pairs} --plain_text true",
    "esft_deepseek_moe": CHATS + " --base_model_path {moe} --train_dataset {examples} --selection all",
}


@dataclass
class Case:
    recipe: str
    flags: str
    world: int
    ranks: list[int]
    """The ranks that are simulated."""
    needs: Callable | None
    """`needs(rank, world)` yields what a step must communicate. None checks only that the ranks' calls match."""
    bookkeeping: int = 2
    """A step's all-reduces of a few numbers: one for the loss and the gradient's norm, and one to vote on stopping."""

    def __str__(self):
        return "-".join([self.recipe, str(self.world), *self.flags.replace("--", "").split()])

    def record(self, inputs, folder, before=None):
        words = f"{SHARED} {RECIPES[self.recipe]} {self.flags} --output_dir {{folder}}".split()
        flags = [word.format(**inputs, folder=folder) for word in words]
        return record(
            self.recipe, flags + ["--dtype=float32"] * ("--dtype" not in flags), self.world, self.ranks, before
        )


def corners(world):
    """Rank 0, a rank on its node and, if there are other nodes, the same two on the last."""
    return sorted({0, RANKS_PER_NODE - 1, world - RANKS_PER_NODE, world - 1})


def pretrain(world, level, ranks=None):
    sharding = {0: "none", 2: "shard_grad_op", 3: "full_shard"}[level]
    formula = partial(needs.data_parallel, blocks=[needs.gpt_block()] * 2, root=needs.llama_root(), sharding=sharding)
    # On a CPU, DDP also tells the ranks which parameters were used.
    return Case(
        "pretrain_gpt", f"--ddp_sharding_level {level}", world, ranks or [0, world - 1], formula, 2 + (not level)
    )


def sft(world, sharding, flags="", lora=0, ranks=None, **options):
    adapters = needs.lora_block(lora) if lora else []
    options |= {"blocks": [needs.llama_block() + adapters] * 2, "root": needs.llama_root(), "sharding": sharding}
    formula = partial(needs.data_parallel, trained=[adapters] * 2 if lora else None, **options)
    flags = (
        f"--fsdp {sharding}{',offload' * options.get('offload', False)} {f'--lora_rank {lora}' * bool(lora)} {flags}"
    )
    return Case("sft_llama_fsdp", flags, world, ranks or corners(world), formula, 2 + (sharding == "none"))


def after_sft(recipe, sharding):
    """A step needs what a step of fine-tuning does. Every rank is simulated, since each adds its own samples."""
    case = sft(8, sharding, ranks=list(range(8)))
    # GRPO's ranks also tell one another their samples, and then the rewards.
    own = [needs.Need("all_gather_object", tuple(range(8)), 2, 0)] * (recipe == "grpo")
    return replace(case, recipe=recipe, needs=lambda rank, world: [*case.needs(rank, world), *own])


def picotron(world, tp=1, pp=1, cp=1, engine="1f1b", sharded=False):
    chunks = 2 if engine == "interleaved" else 1
    layers = max(2, pp * chunks)
    flags = f"--num_hidden_layers {layers} --tp_size {tp} --pp_size {pp} --cp_size {cp} --pp_engine {engine}"
    shape = (world // (pp * cp * tp), pp, cp, tp)
    # Rank 0's whole pipeline and ring, its neighbours on the other two axes, or every rank if there are only 8.
    ranks = {*line(0, shape, 1), *line(0, shape, 2), *line(0, shape, 3)[:2], line(0, shape, 0)[-1]}
    formula = partial(needs.four_axes, layers=layers, tp=tp, pp=pp, cp=cp, chunks=chunks, sharded=sharded)
    return Case("picotron_tp", flags + " --fsdp" * sharded, world, sorted(range(8) if world == 8 else ranks), formula)


def mixture(world, flags, ranks):
    """Where the tokens go depends on the routers, so only the order and the pairing of the calls are checked."""
    sizes = '"num_experts":8,"num_experts_per_tok":2,"moe_intermediate_size":32,"mlp_only_layers":[0]'
    model = '--num_hidden_layers 4 --architecture {{"model_type":"qwen3_moe",' + sizes + "}}"
    return Case("picotron_tp", f"{flags} {model}", world, ranks, None)


def esft(world, ep):
    ranks = sorted({0, ep - 1, world - ep})
    return Case("esft_deepseek_moe", f"--ep_size {ep}", world, ranks, partial(needs.expert_parallel, ep=ep))


QUICK = [
    pretrain(512, 0),
    sft(32, "hybrid_shard", ranks=[0, 7, 24]),
    sft(8, "full_shard", ranks=[0, 7]),
    picotron(512, tp=2, pp=2, cp=2, sharded=True),
    esft(16, ep=4),
]
WIDER = [
    pretrain(8, 0, ranks=list(range(8))),
    pretrain(64, 2),
    pretrain(512, 3),
    *(sft(64, sharding) for sharding in ("none", "no_shard", "shard_grad_op", "full_shard")),
    sft(512, "hybrid_shard", ranks=[0, 7, 504]),
    sft(24, "hybrid_shard", offload=True),
    sft(64, "full_shard", lora=4),
    sft(8, "full_shard", "--dtype bfloat16 --activation_checkpointing", itemsize=2),
    picotron(8, tp=2, pp=2, cp=2),
    picotron(512, tp=4),
    picotron(64, tp=4, sharded=True),
    picotron(64, cp=4, sharded=True),
    picotron(64, pp=4),
    picotron(64, pp=4, engine="afab"),
    picotron(512, tp=2, pp=4, engine="interleaved", sharded=True),
    mixture(8, "--ep_size 2 --tp_size 2 --pp_size 2 --fsdp --optimizer muon", list(range(8))),
    mixture(64, "--ep_size 4 --tp_size 2 --fsdp", [0, 1, 2, 6, 62]),
    after_sft("dpo", "none"),
    after_sft("dpo", "full_shard"),
    after_sft("grpo", "none"),
    after_sft("distill", "none"),
    after_sft("distill", "full_shard"),
    Case("distill", "--fsdp full_shard --shard_teacher", 64, corners(64), None),
    Case("reward_model", "--fsdp none", 8, list(range(8)), None),
    Case("reward_model", "--fsdp full_shard", 64, corners(64), None),
    esft(8, ep=1),
    esft(8, ep=8),
    esft(512, ep=8),
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = np.random.default_rng(0).integers(3, VOCAB, size=((STEPS + 1) * MICRO_BATCHES * 512 + 4, TOKENS))
    (folder / "examples.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    llama, moe = save_tiny_model(folder / "llama", **SIZES), save_tiny_moe(folder / "moe", hidden_size=WIDTH)
    # Each pair is too long to share a micro-batch with another.
    pairs = ({"prompt": f"{index:05}", "chosen": "zzzzzz", "rejected": "qqqqqq"} for index in range(len(rows)))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (folder / "reward.py").write_text("def first_id(completion_ids): return [ids[0] for ids in completion_ids]")
    files = {name: folder / f"{name}.jsonl" for name in ("examples", "pairs")}
    return files | {"reward": folder / "reward.py", "llama": llama, "moe": moe}


def add_up(items):
    """{(kind, partners): (count, bytes)}. A collective in a group of one rank communicates nothing."""
    totals = {}
    for kind, partners, count, size in items:
        if len(partners) > (0 if kind in ("send", "recv") else 1):
            so_far = totals.get((kind, partners), (0, 0))
            totals[kind, partners] = (so_far[0] + count, so_far[1] + size)
    return totals


def traffic(calls, world):
    """The last step's totals, and its number of small all-reduces. The first step also sets things up."""
    step = [call for call in calls if call.step == STEPS]
    rest = [call for call in step if not call.is_bookkeeping(world)]
    totals = add_up((call.kind, call.ranks if call.peer is None else (call.peer,), 1, call.bytes) for call in rest)
    return totals, len(step) - len(rest)


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in WIDER)], ids=str)
def test_ranks_make_matching_calls_and_a_step_sends_what_the_algorithm_needs(case, inputs, tmp_path):
    calls = case.record(inputs, tmp_path)
    replay(calls)
    assert all(traffic(calls[rank], case.world)[0] for rank in case.ranks)
    for rank in case.ranks if case.needs else []:
        assert traffic(calls[rank], case.world) == (add_up(case.needs(rank, case.world)), case.bookkeeping), rank


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_ranks_make_matching_calls_and_send_what_their_stage_needs(stage, inputs, tmp_path):
    """DeepSpeed chooses its own buckets, so only the bytes are checked."""
    pytest.importorskip("deepspeed")
    case = Case("sft_llama_fsdp", f"--deepspeed_config zero{stage}", 16, [0, 15], None)
    calls = case.record(inputs, tmp_path)
    replay(calls)
    model = needs.FP32 * needs.elements([*needs.llama_block() * 2, *needs.llama_root()])
    for rank in case.ranks:
        sent = {kind: size / model for (kind, _), (_, size) in traffic(calls[rank], case.world)[0].items()}
        gathered, reduced = sent.pop("all_gather"), sum(sent.values())
        assert reduced == pytest.approx(1 if stage == 1 else MICRO_BATCHES, rel=0.01), sent
        if stage < 3:
            assert gathered == pytest.approx(1, rel=0.01)
        else:  # At most for each forward and each backward pass. DeepSpeed keeps weights that it will soon need again.
            assert 1 <= gathered <= 2 * MICRO_BATCHES


def test_every_recipe_is_checked():
    assert {case.recipe for case in QUICK + WIDER} == {file.parent.name for file in ROOT.glob("recipes/*/train.py")}


def reduce_on_the_first_rank_only():
    from libs.training import TorchEngine

    accumulate = TorchEngine.accumulate

    def with_extra_call(engine, *args):
        accumulate(engine, *args)
        if engine.mesh.is_main:
            dist.all_reduce(torch.zeros(100))

    TorchEngine.accumulate = with_extra_call


def test_a_collective_that_only_one_rank_makes_is_caught(inputs, tmp_path):
    case = pretrain(8, 0)
    calls = case.record(inputs, tmp_path, before=reduce_on_the_first_rank_only)
    with pytest.raises(MismatchError, match=r"all_reduce of 400 bytes .* step 1"):
        replay(calls)
    assert [traffic(calls[rank], 8)[0] == add_up(case.needs(rank, 8)) for rank in (0, 7)] == [False, True]
