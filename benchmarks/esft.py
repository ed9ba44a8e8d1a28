"""ESFT against transformers with the other experts' gradients masked: Granite on a CPU, DeepSeek-V2-Lite on a GPU.

transformers holds a layer's experts in one tensor, so it can only train them all and zero what it should not have
computed. It gets its best here: everything else frozen, grouped matmuls, no padding, one masking a step, and on a
CPU the same matmul library as Ladle.
"""

import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Bench, Report
from benchmarks.kernels import measure
from libs.data import Batch, Batching, Branch, ChatData, ChatOptions, Forest
from libs.data.batches import prefetch
from libs.kernels import Kernels, training_flops
from libs.kernels.matmul import fastest_matmuls
from libs.models import ExpertConfig, MoeLM, Pretrained, score_experts
from libs.models.moe.experts import PROJECTIONS
from libs.models.moe.model import adapter_key
from libs.parallel import ExpertParallel, Mesh, allocate
from libs.parallel.shards import derive_seed
from libs.training import TorchEngine, TrainSettings, build_optimizer

_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_LEARNING_RATE = 1e-5
_DEEPSEEK_V2_LITE = {
    "vocab_size": 102400,
    "hidden_size": 2048,
    "first_k_dense_replace": 1,
    "intermediate_size": 10944,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "max_position_embeddings": 163840,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 0.707}
    | {"mscale_all_dim": 0.707, "original_max_position_embeddings": 4096},
}
_TOY_SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
_TOY_SIZES |= {"num_attention_heads": 2, "kv_lora_rank": 16, "n_routed_experts": 8}


def expert_kernel(bench: Bench) -> None:
    """One layer's routed experts, forward and backward, with 5 of them training."""
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Experts

    config, device, dtype = deepseek_config(1, bench.toy), bench.device, _dtype(bench.device)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        stock = DeepseekV2Experts(config)
    gate_up, down = (_random(name, p.shape, device) for name, p in stock.named_parameters())
    stock.gate_up_proj, stock.down_proj = nn.Parameter(gate_up), nn.Parameter(down)
    trained = [m.float().requires_grad_() for e in range(-5, 0) for m in (*gate_up[e].chunk(2), down[e])]
    kernels = Kernels("triton", device)

    def compare(tokens: int) -> None:
        hidden = torch.randn(tokens, config.hidden_size, device=device, dtype=dtype)
        routing, ids = torch.randn(tokens, len(down), device=device).softmax(1).topk(config.num_experts_per_tok)
        # `measure` asks for the inputs' gradients. Each side's backward computes its weights' along with them.
        sides: dict[str, Any] = {
            "ladle": lambda x, w: kernels.expert_mlp(x, ids, w, gate_up[:-5], down[:-5], *trained),
            "transformers": lambda x, w: WithWeightGradients.apply(stock, x, ids, w),
        }
        weights, share = 3 * down[0].numel(), 5 / len(down)
        flops = ids.numel() * training_flops(weights * share, frozen=weights * (1 - share))
        measured = measure(sides, [hidden, routing], 1 if bench.toy else 20, device)
        name = f"expert MLP at DeepSeek-V2-Lite's sizes, 5 of {len(down)} training, {tokens} tokens"
        bench.record(name, measured, tolerance=1e-2, dtype=dtype, flops=flops, target="1.5x")

    for tokens in (8,) if bench.toy else (4096, 16384):
        compare(tokens)


class WithWeightGradients(torch.autograd.Function):
    """Runs a module, and in backward also computes its weights' gradients, which autograd would skip as unasked."""

    @staticmethod
    def forward(ctx: Any, module: nn.Module, hidden: Tensor, ids: Tensor, routing: Tensor) -> Tensor:
        ctx.leaves = [hidden.detach().requires_grad_(), routing.detach().requires_grad_()]
        ctx.leaves += [parameter for parameter in module.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            ctx.out = module(ctx.leaves[0], ids, ctx.leaves[1])
        return ctx.out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_routing, *_ = torch.autograd.grad(ctx.out, ctx.leaves, grad)
        return None, grad_hidden, None, grad_routing


def deepseek_step(bench: Bench) -> None:
    """Optimizer steps on six layers, with random weights and tokens."""
    config, ids = deepseek_config(3 if bench.toy else 6, bench.toy), _random_ids(bench, rows=2)
    sides = {side: partial(function, config, ids, bench.device) for side, function in _DEEPSEEK_SIDES.items()}
    flops = _deepseek_model(config, bench.device).flops_per_token() * ids.numel()
    name = f"ESFT step, {config.num_hidden_layers} layers of DeepSeek-V2-Lite, {ids.numel():,} tokens"
    options = {"dtype": _dtype(bench.device), "flops": flops, "tokens": ids.numel()}
    bench.compare(name, sides, steps=5, warmup=2, tolerance=1e-2, target="2x", **options)


def deepseek_whole(bench: Bench) -> None:
    """All 27 layers on one card, in rows of 4,096 tokens, with nothing recomputed."""
    config, ids = deepseek_config(4 if bench.toy else 27, bench.toy), _random_ids(bench, rows=1)
    flops = _deepseek_model(config, bench.device).flops_per_token() * ids.numel()
    name = f"ESFT step, all {config.num_hidden_layers} layers of DeepSeek-V2-Lite, {ids.numel():,} tokens"
    options = {"dtype": _dtype(bench.device), "flops": flops, "tokens": ids.numel()}
    sides = {"ladle": partial(ladle_deepseek, config, ids, bench.device)}
    bench.compare(name, sides, steps=3, warmup=2, target="fits one card", **options)


def deepseek_config(layers: int, toy: bool = False) -> Any:
    from transformers import DeepseekV2Config

    return DeepseekV2Config(num_hidden_layers=layers, **_DEEPSEEK_V2_LITE | (_TOY_SIZES if toy else {}))


def ladle_deepseek(config: Any, ids: Tensor, device: torch.device, report: Report) -> None:
    """ids: [micro-batches, examples, tokens]. The first quarter of each example is its prompt."""
    model = _deepseek_model(config, device)
    allocate(model, device)
    for name, parameter in model.named_parameters():
        path, _, own = name.partition(".experts.")
        if not own:
            parameter.data.copy_(_random(name, parameter.shape, device))
            continue
        experts: Any = model.get_submodule(f"{path}.experts")
        for piece, value in experts.values(own, partial(_random_expert, config, device, f"{path}.experts")):
            piece.data.copy_(value)
    trained = np.arange(ids.shape[2]) >= ids.shape[2] // 4
    rows = [{"forest": Forest.of([Branch(example, trained) for example in row]).to(device)} for row in ids.numpy()]
    examples = ids.shape[0] * ids.shape[1]
    _train(model, itertools.repeat(Batch(rows, examples * int(trained.sum()), examples, ids.numel())), device, report)


def transformers_deepseek(config: Any, ids: Tensor, device: torch.device, report: Report) -> None:
    """Its weights and optimizer state are in bfloat16, as the original ESFT's are, which costs less than Ladle's."""
    from transformers import AutoModelForCausalLM

    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=_dtype(device), experts_implementation="grouped_mm")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." not in name:
                parameter.copy_(_random(name, parameter.shape, device))
                continue
            path, _, stack = name.rpartition(".")
            for expert, matrices in enumerate(parameter):
                matrices.copy_(_random_expert(config, device, path, stack, expert))
    masks = _freeze_all_but_experts(model, _five_in_each_layer(config))
    optimizer = torch.optim.AdamW(masks, _LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    ids = ids.to(device)
    labels = ids.masked_fill(torch.arange(ids.shape[2], device=device) < ids.shape[2] // 4, -100)
    while True:
        total = torch.zeros((), device=device)
        for rows, wanted in zip(ids, labels, strict=True):
            loss = model(rows, labels=wanted, use_cache=False).loss / len(ids)
            loss.backward()
            total += loss.detach()
        _mask(masks)
        nn.utils.clip_grad_norm_(masks, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(total)


def granite_gsm8k(bench: Bench) -> None:
    """Twelve layers, so that the peer fits in memory. The fifth of the experts that GSM8K uses most train."""
    from benchmarks.sft import gsm8k_file

    with tempfile.TemporaryDirectory() as folder:
        name, path = (_save_toy_granite(folder), None) if bench.toy else (_GRANITE, str(gsm8k_file()))
        # In a process that ends, since the two sides need all the memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            selection = process.submit(_most_used_fifth, name, path).result()
        model, batches = _granite(name, path)
        model.select(selection)
        timed = [batches[step] for step in (2, 3, 4)]
        # The head runs on trained tokens only.
        head = training_flops(0, frozen=model.config.vocab_size * model.config.hidden_size)
        work = [(model.flops_per_token() - head) * batch.computed_tokens + head * batch.tokens for batch in timed]
        sides = {"ladle": _ladle_granite, "trainer": _trainer_granite}
        bench.compare(
            f"ESFT on {len(model.blocks)} layers of Granite, a fifth of the experts, GSM8K, 32 examples a step",
            {side: partial(function, name, path, selection) for side, function in sides.items()},
            steps=3,
            flops=float(np.median(work)),
            tokens=float(np.median([batch.input_tokens for batch in timed])),
            target="2x the speed, at most 0.45x the memory",
        )


def _most_used_fifth(name: str, path: str | None) -> ExpertConfig:
    (model, batches), mesh = _granite(name, path), Mesh(torch.device("cpu"))
    model.load(Pretrained(name), mesh.device)
    scores = score_experts(model, Batch(batches[1].micro_batches[:1], 0, 0, 0), mesh).token_scores
    best = {layer: sorted(row, key=row.__getitem__)[-round(len(row) / 5) :] for layer, row in scores.items()}
    return ExpertConfig(experts=best)


def _granite(name: str, path: str | None) -> tuple[MoeLM, Any]:
    base = Pretrained(name)
    base.config.num_hidden_layers = min(12, base.config.num_hidden_layers)
    examples = ChatData(ChatOptions(path, seq_len=1024), base.tokenizer()).train
    return MoeLM(base.config, Kernels("auto"), seq_len=1024), examples.batches(Batching(32, 1, 1024, shuffle=False))


def _ladle_granite(name: str, path: str | None, selection: ExpertConfig, report: Report) -> None:
    (model, batches), device = _granite(name, path), Mesh.from_env("cpu").device
    model.select(selection)
    model.load(Pretrained(name), device)
    _train(model, prefetch(batches, itertools.count(1), device), device, report)


def _trainer_granite(name: str, path: str | None, selection: ExpertConfig, report: Report) -> None:
    import transformers

    shapes, batches = _granite(name, path)
    options = {"num_hidden_layers": len(shapes.blocks), "dtype": torch.float32, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(Pretrained(name).folder, **options)
    masks, losses = _freeze_all_but_experts(model, selection), []
    branches = [batches.examples[index][0] for index in range(5 * 32)]
    pairs = [(ids.tolist(), np.where(trained, ids.astype(int), -100).tolist()) for ids, trained, _ in branches]
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in pairs]

    class MaskingTrainer(transformers.Trainer):
        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            losses.append(super().training_step(*args, **kwargs))
            if self.accelerator.sync_gradients:
                _mask(masks)
            return losses[-1]

    class Reporter(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            report(sum(losses))
            losses.clear()

    with tempfile.TemporaryDirectory() as folder, fastest_matmuls(model.device, model):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,  # About Ladle's 1,024 tokens a pass.
            gradient_accumulation_steps=8,
            train_sampling_strategy="sequential",
            learning_rate=_LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorWithFlattening()
        MaskingTrainer(model, arguments, collator, rows, callbacks=[Reporter()]).train()


def _save_toy_granite(folder: str) -> str:
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    from libs.data import load_tokenizer

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    GraniteMoeForCausalLM(GraniteMoeConfig(vocab_size=257, **sizes)).save_pretrained(folder)
    load_tokenizer("bytes").to_transformers().save_pretrained(folder)
    return folder


def _train(model: MoeLM, batches: Iterator[Batch], device: torch.device, report: Report) -> None:
    settings = TrainSettings(dtype=str(model.dtype).removeprefix("torch."), learning_rate=_LEARNING_RATE)  # type: ignore[arg-type]
    mesh = Mesh(device)
    parallel = ExpertParallel(model, mesh, model.expert_names)
    engine = TorchEngine(parallel, build_optimizer(model, settings), settings, mesh)
    for batch in batches:
        engine.accumulate(batch)
        report(engine.update()["loss"])


def _freeze_all_but_experts(model: nn.Module, selection: ExpertConfig) -> dict[Tensor, Tensor]:
    """Each stack of experts, with the ids of those that must not train."""
    masks: dict[Tensor, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad_(".experts." in adapter_key(name)).requires_grad:
            chosen = selection.experts[int(name.split(".")[2])]
            others = [expert for expert in range(len(parameter)) if expert not in chosen]
            masks[parameter] = torch.tensor(others, device=parameter.device)
    return masks


def _mask(masks: dict[Tensor, Tensor]) -> None:
    for parameter, others in masks.items():
        assert parameter.grad is not None
        parameter.grad.index_fill_(0, others, 0)


def _deepseek_model(config: Any, device: torch.device) -> MoeLM:
    model = MoeLM(config, Kernels("auto", device), dtype=_dtype(device), seq_len=4096)
    model.select(_five_in_each_layer(config))
    return model


def _five_in_each_layer(config: Any) -> ExpertConfig:
    layers = dict.fromkeys(range(1, config.num_hidden_layers), config.n_routed_experts)
    return ExpertConfig(experts={layer: list(range(5)) for layer in layers}).at_random(layers, seed=0)


def _random_ids(bench: Bench, rows: int) -> Tensor:
    """Four micro-batches, each of `rows` times 4,096 tokens in examples of 1,024."""
    shape = (2, 2, 16) if bench.toy else (4, 4 * rows, 1024)
    return torch.randint(deepseek_config(1, bench.toy).vocab_size, shape, generator=torch.Generator().manual_seed(0))


def _random_expert(config: Any, device: torch.device, path: str, stack: str, expert: int) -> Tensor:
    sizes = (config.hidden_size, config.moe_intermediate_size)
    names, shape = (PROJECTIONS[2:], sizes) if stack == "down_proj" else (PROJECTIONS[:2], sizes[::-1])
    return torch.cat([_random(f"{path}.{expert}.{name}.weight", torch.Size(shape), device) for name in names])


def _random(key: str, shape: torch.Size, device: torch.device) -> Tensor:
    """A weight that depends on its name alone, so that both sides start alike with no file between them."""
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(derive_seed(key))
    # With larger embeddings, tokens stay distinct through the layers, and routing stays spread as a trained model's is.
    std = 1.0 if "embed" in key else 0.02
    return torch.empty(shape, device=device, dtype=_dtype(device)).normal_(0, std, generator=generator)


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


_DEEPSEEK_SIDES = {"ladle": ladle_deepseek, "transformers": transformers_deepseek}
CPU_PARTS = {"esft": granite_gsm8k}
GPU_PARTS = {"expert_mlp": expert_kernel, "esft": deepseek_step, "esft_whole": deepseek_whole}
