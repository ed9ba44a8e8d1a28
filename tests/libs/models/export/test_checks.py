"""An export of a changed model loads with the same logits, or is refused."""

import pytest
import torch
from torch import nn

from libs.data import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import CausalLM, Pretrained, export_model, export_trained
from libs.models.lora import Lora
from libs.models.weights import weight_reader
from libs.parallel import Mesh, data_parallel, fill, whole
from tests.launch import on_ranks
from tests.tiny_models import (
    assert_near,
    load_patched,
    load_reference,
    random_branches,
    reference_loss,
    save_tiny_model,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("base"))


def trained(model):
    return [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]


def halve_an_mlp(model):
    model.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: output / 2)


def add_a_parameter(model):
    model.blocks[0].gain = nn.Parameter(torch.ones(3))


def add_a_buffer(model):
    model.blocks[0].register_buffer("load", torch.ones(3))


def change_rope(model):
    model.model.rotary_emb.inv_freq.mul_(0.9)


@pytest.mark.parametrize(("lora", "merge"), [(None, False), (Lora(2, 4), False), (Lora(2, 4), True)])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (halve_an_mlp, "logits of transformers' LlamaForCausalLM differ"),
        (change_rope, "logits of transformers' LlamaForCausalLM differ"),
        (add_a_parameter, r"no place for model\.layers\.0\.gain"),
        (add_a_buffer, r"model\.layers\.0\.load, which transformers' class has no place for"),
    ],
)
def test_a_changed_model_is_refused_and_leaves_no_files(base, tmp_path, change, cause, lora, merge):
    model = load_patched(base, lora)
    change(model)
    with pytest.raises(UserError, match=f"{cause}.*The training is not lost"):
        export_trained(model, Pretrained(base), trained(model), tmp_path, merge=merge)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("tensors", "changes", "cause"),
    [
        ({}, {"num_hidden_layers": 3}, r"needs model\.layers\.2\.input_layernorm\.weight and 8 more"),
        ({}, {"num_hidden_layers": 1}, r"no place for model\.layers\.1\."),
        ({"model.norm.weight": torch.ones(5)}, {}, r"model\.norm\.weight to have shape \[32\], not \[5\]"),
        (
            {"model.embed_tokens.weight": torch.ones(320, 32), "lm_head.weight": torch.zeros(320, 32)},
            {},
            "ties lm_head",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_by_name(base, tmp_path, tensors, changes, cause):
    with pytest.raises(UserError, match=cause):
        export_model(Pretrained(base), tensors.items(), tmp_path, config_changes=changes)


def test_a_weight_that_trained_beside_an_adapter_is_merged_too(base, tmp_path):
    model, branches = load_patched(base, Lora(2, 4)), random_branches()
    model.model.norm.weight.requires_grad_().data.mul_(2)
    export_trained(model, Pretrained(base), trained(model), tmp_path, merge=True)
    assert_near(model(Forest.of(branches)), reference_loss(load_reference(tmp_path), branches))


def test_a_sharded_model_is_checked_and_then_trains_on_as_before(base, tmp_path):
    def export():
        mesh, pretrained, forest = Mesh.from_env("cpu"), Pretrained(base), Forest.of(random_branches())
        model = CausalLM(pretrained.config, Kernels("torch"))
        read = weight_reader(model, pretrained)
        data_parallel(model, model.blocks, mesh, "full_shard")
        fill(model, read)
        weights = [(name, whole(weight)) for name, weight in model.named_parameters()]
        state = torch.get_rng_state()
        export_trained(model, pretrained, weights, tmp_path / "same", mesh)
        assert model.training and torch.equal(torch.get_rng_state(), state)
        (loss := model(forest)).backward()
        if mesh.is_main:
            halve_an_mlp(model)
            with pytest.raises(UserError, match="differ"):
                export_trained(model, pretrained, weights, tmp_path / "changed", mesh)
        return loss.detach()

    for loss in on_ranks(2, export):
        assert_near(loss, reference_loss(load_reference(tmp_path / "same"), random_branches()))
