"""The whole patched model in bf16 on a GPU, against transformers in fp32, one example at a time.

bf16 allows no fixed tolerance that is also tight, so the measure is transformers' own error under autocast.
"""

import pytest
import torch

from libs.data.forest import Forest
from libs.generation import generate
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.models.lora import Lora
from libs.parallel import Mesh, allocate, optimize_blocks
from tests.tiny_families import family_model
from tests.tiny_models import load_patched, load_reference, random_branches, reference_loss, save_tiny_model, tiny_model

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def loss_and_gradient(model, compute_loss, bf16):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        loss = compute_loss()
    loss.backward()
    gradients = (parameter.grad for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"compile": True}),
        ("qwen3", {}, {"activation_checkpointing": True, "compile": True}),
        ("mistral", {"sliding_window": 100}, {"activation_checkpointing": True}),
    ],
    ids=["llama", "llama-compiled", "qwen3-recomputed-compiled", "mistral-recomputed"],
)
def test_bf16_gradients_are_as_near_to_fp32_as_transformers_own(tmp_path, family, changes, options):
    torch.compiler.reset()
    folder = save_tiny_model(tmp_path, family, **SIZES, **changes)
    reference = load_reference(folder).cuda()
    model = load_patched(folder, device="cuda", kernels="triton", dtype=torch.bfloat16)
    optimize_blocks(model.blocks, **options)
    # Branching rows of two lengths go through FlexAttention, and a plain one through flash attention.
    for seed, share_prefixes in ((0, True), (1, True), (2, False)):
        branches = random_branches(seed, count=8, length=300)
        forest = Forest.of(branches, share_prefixes).to("cuda")
        assert len(forest) > 512
        one_at_a_time = lambda branches=branches: reference_loss(reference, branches)  # noqa: E731
        expected_loss, expected = loss_and_gradient(reference, one_at_a_time, bf16=False)
        _, rounded = loss_and_gradient(reference, one_at_a_time, bf16=True)
        loss, gradient = loss_and_gradient(model, lambda forest=forest: model(forest), bf16=True)
        assert loss == pytest.approx(expected_loss, rel=2e-3)
        assert (gradient - expected).norm() < 3 * (rounded - expected).norm() < 0.2 * expected.norm()


def test_lora_trains_and_generates_on_frozen_bf16_weights(tmp_path):
    folder = save_tiny_model(tmp_path, **SIZES)
    model = load_patched(folder, Lora(8, 16), device="cuda", kernels="triton", dtype=torch.bfloat16)
    branches = random_branches(count=8, length=300)
    forest, reference = Forest.of(branches).to("cuda"), load_reference(folder).cuda()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    losses = []
    for _ in range(5):
        losses.append(loss_and_gradient(model, lambda: model(forest), bf16=True)[0])
        optimizer.step()
    assert losses[0] == pytest.approx(reference_loss(reference, branches).item(), rel=2e-3)
    assert losses[-1] < 0.99 * losses[0]
    assert len(list(generate(model, [5, 6, 7], Mesh.from_env("cuda"), max_new_tokens=4))) == 4


@pytest.mark.parametrize("family", ["qwen3_5", "granitemoehybrid", "gemma2", "gemma4", "gpt_oss", "llama4", "bloom"])
def test_every_path_is_as_near_to_fp32_as_transformers_own(family):
    reference = tiny_model(family) if family == "bloom" else family_model(family, text_only=True)
    model = CausalLM(reference.config, Kernels("triton", "cuda"), dtype=torch.bfloat16)
    allocate(model, torch.device("cuda"))
    model.load_state_dict(reference.cuda().state_dict())
    branches = random_branches(count=8, length=300)
    forest = Forest.of(branches).to("cuda")
    expected_loss, expected = loss_and_gradient(reference, lambda: reference_loss(reference, branches), bf16=False)
    _, rounded = loss_and_gradient(reference, lambda: reference_loss(reference, branches), bf16=True)
    loss, gradient = loss_and_gradient(model, lambda: model(forest), bf16=True)
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    assert (gradient - expected).norm() < 3 * (rounded - expected).norm()
