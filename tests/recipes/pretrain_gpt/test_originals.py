"""The CS336 and LightGPT presets, against those models written out with torch's own layers."""

import json
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from libs.errors import UserError
from libs.training.flags.parsing import parse_flags
from tests.launch import load_recipe, read_metrics, run_script

VOCAB, WIDTH, HEADS, LENGTH = 40, 16, 4, 8
TRAIN, EVALUATE = "recipes/pretrain_gpt/train.py", "recipes/pretrain_gpt/evaluate.py"


def attend(attention, x):
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return attention(x, x, x, attn_mask=mask, need_weights=False)[0]


def holder(**modules):
    return nn.ModuleDict(modules)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def attention():
    return nn.MultiheadAttention(WIDTH, HEADS, bias=False, batch_first=True)


class CS336(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embeddings, self.position_embeddings = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            holder(
                attn=attention(),
                ln1=nn.RMSNorm(WIDTH, 1e-5),
                ffn=holder(w1=linear(WIDTH, 24), w2=linear(24, WIDTH)),
                ln2=nn.RMSNorm(WIDTH, 1e-5),
            )
            for _ in range(2)
        )
        self.ln_final, self.lm_head = nn.RMSNorm(WIDTH, 1e-5), linear(WIDTH, VOCAB)
        self.lm_head.weight = self.token_embeddings.weight

    def forward(self, ids):
        x = self.token_embeddings(ids) + self.position_embeddings.weight
        for layer in self.layers:
            x = x + attend(layer.attn, layer.ln1(x))
            x = x + layer.ffn.w2(F.gelu(layer.ffn.w1(layer.ln2(x))))
        return self.lm_head(self.ln_final(x))


class LightGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embeddings = nn.Embedding(VOCAB, WIDTH)
        self.body = nn.ModuleList(
            holder(
                norm1=nn.RMSNorm(WIDTH),
                attention=attention(),
                norm2=nn.RMSNorm(WIDTH),
                mlp=holder(layers=nn.Sequential(linear(WIDTH, 2 * WIDTH), nn.SiLU(), linear(2 * WIDTH, WIDTH))),
            )
            for _ in range(2)
        )
        self.output_norm, self.output_layer = nn.RMSNorm(WIDTH), linear(WIDTH, VOCAB)
        self.output_layer.weight = self.token_embeddings.weight

    def forward(self, ids):
        x = self.token_embeddings(ids)
        for layer in self.body:
            x = x + attend(layer.attention, layer.norm1(x))
            x = x + layer.mlp.layers(layer.norm2(x))
        return self.output_layer(self.output_norm(x))


@pytest.fixture
def tokens(tmp_path):
    np.random.default_rng(0).integers(VOCAB, size=12 * LENGTH + 1).astype("<u2").tofile(tmp_path / "tokens.bin")
    return tmp_path / "tokens.bin"


def loss_of(model, tokens, rows=slice(None)):
    windows = torch.from_numpy(np.fromfile(tokens, "<u2").astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)[rows]
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def parse(*argv, world_size=1):
    return parse_flags(load_recipe("pretrain_gpt", "config").Settings, list(map(str, argv)), world_size)


def test_a_cs336_command_line_trains_by_its_schedule_and_writes_its_files(tokens, tmp_path):
    flags = f"""--config cs336 --train-path {tokens} --dev-path {tokens} --output-dir {tmp_path / "run"}
        --vocab-size {VOCAB} --context-length {LENGTH} --d-model {WIDTH} --num-layers 2 --num-heads {HEADS} --d-ff 24
        --attn-pdrop 0.1 --residual-pdrop 0.2 --batch-size 3 --gradient-accumulation-steps 2 --train-steps 10
        --eval-iters 5 --eval-interval 5 --learning-rate 1e-2 --warmup-ratio 0.25 --device cpu --dtype bfloat16"""
    run_script(TRAIN, *flags.split()).ok()
    cosine = [0.001 + 0.009 * (1 + math.cos(math.pi * i / 8)) / 2 for i in range(8)]
    assert read_metrics(tmp_path / "run", "lr") == pytest.approx([0, 0.005, *cosine])
    assert read_metrics(tmp_path / "run", "tokens") == [6 * LENGTH] * 10
    assert "pdrop" not in (tmp_path / "run/run.yaml").read_text()

    sizes = {"vocab_size": VOCAB, "context_length": LENGTH, "d_model": WIDTH, "num_layers": 2, "num_heads": HEADS}
    written = json.loads((tmp_path / "run/model_config.json").read_text())
    assert written == sizes | {"d_ff": 24, "attn_pdrop": 0.1, "residual_pdrop": 0.2}
    model = CS336()
    model.load_state_dict(torch.load(tmp_path / "run/model.pt"))
    assert read_metrics(tmp_path / "run", "eval_loss")[-1] == pytest.approx(loss_of(model, tokens).item(), rel=1e-5)


def test_a_cs336_checkpoint_with_wrappers_prefixes_evaluates_and_samples(tokens, tmp_path):
    model = CS336()
    torch.save({f"module._orig_mod.{name}": w for name, w in model.state_dict().items()}, tmp_path / "model.pt")
    sizes = {"vocab_size": VOCAB, "context_length": LENGTH, "d_model": WIDTH, "num_layers": 2, "num_heads": HEADS}
    (tmp_path / "model_config.json").write_text(
        json.dumps(sizes | {"d_ff": 24, "attn_pdrop": 0.5, "residual_pdrop": 0.5})
    )
    result = run_script(EVALUATE, "--checkpoint", tmp_path, "--dev_path", tokens).json()
    loss = loss_of(model, tokens).item()
    assert result == pytest.approx({"loss": loss, "perplexity": math.exp(loss), "tokens": 12 * LENGTH}, rel=1e-5)
    assert (
        "8 positions" in run_script(EVALUATE, "--checkpoint", tmp_path, "--dev_path", tokens, "--seq_len", 9).refusal()
    )

    flags = [
        "--checkpoint",
        tmp_path / "model.pt",
        "--prompt_ids",
        "1,2,3,4,5,6,7,8",
        "--max_new_tokens",
        1,
        "--top_k",
        1,
    ]
    likeliest = model(torch.arange(1, 9)[None])[0, -1].argmax().item()
    assert run_script("recipes/pretrain_gpt/sample.py", *flags).ok().stdout.split()[-1] == str(likeliest)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lightgpt_checkpoint_continues_as_its_own_optimizer_would_and_is_never_written(tokens, tmp_path, ranks):
    model = LightGPT()
    optimizer, losses = torch.optim.Adafactor(model.parameters(), 1e-2), []
    args = {"vocabulary_size": VOCAB, "embedding_dimensions": WIDTH, "num_heads": HEADS, "num_layers": 2}
    file = tmp_path / "checkpoint.pt"
    for step in range(6):
        if step == 2:
            weights = {f"_orig_mod.{name}": weight for name, weight in model.state_dict().items()}
            saved = {"epoch": 1, "model_args": args | {"feed_forward_ratio": 2}, "token_encoding": "r50k_base"}
            torch.save(saved | {"model": weights, "optimizer": optimizer.state_dict()}, file)
            saved_loss = loss_of(model, tokens).item()
        optimizer.zero_grad()
        losses.append(loss_of(model, tokens, slice(4 * (step % 3), 4 * (step % 3) + 4)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    before = file.read_bytes()

    flags = f"""--config lightgpt --checkpoint_path {file} --resume --train_path {tokens} --shuffle false --dropout 0
        --batch_size 1 --gradient_accumulation_steps 4 --samples_per_epoch 8 --num_epochs 3 --tokens_per_sample {LENGTH}
        --tensorboard false --stop_after_steps 4 --dtype float32"""
    for _ in range(2):
        run_script(TRAIN, *flags.split(), nproc=ranks).ok()
    assert read_metrics(tmp_path / "checkpoint-run") == pytest.approx([loss.item() for loss in losses[2:]], rel=1e-5)
    assert file.read_bytes() == before
    result = run_script(EVALUATE, "--checkpoint", file, "--dev_path", tokens, "--seq_len", LENGTH, nproc=ranks).json()
    assert result["loss"] == pytest.approx(saved_loss, rel=1e-5)


def test_the_presets_have_the_originals_defaults_and_meanings():
    light = parse("--config", "lightgpt", "--dataset_subset", "None", "--seed", 0, world_size=8)
    assert (light.global_batch_size, light.train_steps, light.eval_interval, light.save_interval) == (
        128,
        1686 * 32,
        320,
        640,
    )
    assert (light.d_model, light.num_layers, light.num_heads, light.d_ff, light.seq_len) == (1024, 24, 16, 4096, 1024)
    assert (light.fineweb_subset, light.fineweb_test_documents, light.sharding) == ("all", 8192, "shard_grad_op")
    cs336 = parse("--config", "cs336", "--lr-scheduler", "constant", "--batch-size", 4, "--residual-pdrop", 0.1)
    assert (cs336.batch_size_on(8), cs336.warmup_ratio, cs336.grad_clip, cs336.adam_eps) == (32, None, 0, 1e-9)
    assert cs336.gpt_config(VOCAB).attention_dropout == 0


def test_resume_with_nothing_to_resume_is_refused(tmp_path):
    with pytest.raises(UserError, match="--resume"):
        parse("--config", "lightgpt", "--resume", "--checkpoint_path", tmp_path / "absent.pt")


def test_a_checkpoint_that_holds_code_is_refused_and_not_run(tokens, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Planted()}, tmp_path / "checkpoint.pt")
    assert "code" in run_script(EVALUATE, "--checkpoint", tmp_path / "checkpoint.pt", "--dev_path", tokens).refusal()
    assert not (tmp_path / "ran").exists()
