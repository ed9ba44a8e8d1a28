import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from libs.data.forest import Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import Adapter, CausalLM, Pretrained, export_trained
from libs.models.lora import Lora, add_lora
from libs.models.vocabulary import add_special_tokens, require_trained_tokens
from libs.models.weights import weight_reader
from libs.parallel import allocate, fill
from tests.tiny_models import (
    assert_near,
    load_patched,
    load_reference,
    random_branches,
    reference_loss,
    save_tiny_model,
)
from tests.tiny_tokenizer import VOCAB_SIZE, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EVERYTHING = ("all-linear", "embed_tokens", "lm_head")


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def perturb(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in trainable(model).values():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ("all-linear",)),
        ("llama", EVERYTHING),
        ("qwen2", ("q_proj", "lm_head")),
        ("qwen3", ("embed_tokens",)),
        ("gpt2", ("all-linear",)),
    ],
)
def test_an_adapter_has_pefts_gradients_and_loads_merged_or_not(tmp_path, family, targets):
    base, branches = Pretrained(save_tiny_model(tmp_path / "base", family)), random_branches()
    model = load_patched(base.folder, Lora(4, 6, targets=targets)).eval()
    assert_near(model(Forest.of(branches)), reference_loss(load_reference(base.folder), branches))
    perturb(model)
    export_trained(model, base, trainable(model).items(), tmp_path / "adapter")
    export_trained(model, base, trainable(model).items(), tmp_path / "merged", merge=True)

    reference = PeftModel.from_pretrained(load_reference(base.folder), tmp_path / "adapter", is_trainable=True)
    loss, expected = model(Forest.of(branches)), reference_loss(reference.eval(), branches)
    assert_near(loss, expected)
    assert_near(loss, reference_loss(load_reference(tmp_path / "merged"), branches))
    (loss + expected).backward()
    gradients = {name: parameter.grad for name, parameter in trainable(reference.base_model.model).items()}
    assert gradients.keys() == trainable(model).keys()
    for name, parameter in trainable(model).items():
        assert_near(parameter.grad, gradients[name], name=name)

    adapter = Adapter(tmp_path / "adapter")
    assert (adapter.lora.rank, adapter.lora.alpha, adapter.base_name) == (4, 6, str(base.folder))
    assert all(torch.equal(adapter.weights(model)[name], value) for name, value in trainable(model).items())


def test_frozen_weights_are_in_the_compute_type_and_adapters_in_fp32(tmp_path):
    model = load_patched(save_tiny_model(tmp_path), Lora(4, 8), dtype=torch.bfloat16)
    kinds = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_a_misspelt_target_is_refused_even_beside_a_good_one(tmp_path):
    with pytest.raises(UserError, match=r"no vproj\. Did you mean v_proj"):
        load_patched(save_tiny_model(tmp_path), Lora(4, 8, targets=("q_proj", "vproj")))


@pytest.mark.parametrize("untrain", [lambda table: table[1:3].mul_(1e-6), lambda table: table[1].copy_(table[2])])
def test_lora_that_leaves_untrained_template_tokens_frozen_is_refused(tmp_path, untrain):
    folder, tokenizer = save_tiny_model(tmp_path, "mistral"), tiny_tokenizer()
    require_trained_tokens(load_patched(folder, Lora(4, 8)), Pretrained(folder), tokenizer, [1, 2], 2)
    tensors = load_file(folder / "model.safetensors")
    untrain(tensors["lm_head.weight"])
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"uses <\|im_end\|>, which.*all-linear,embed_tokens,lm_head"):
        require_trained_tokens(load_patched(folder, Lora(4, 8)), Pretrained(folder), tokenizer, [1, 2], 2)
    require_trained_tokens(
        load_patched(folder, Lora(4, 8)), Pretrained(folder), tokenizer, [0, 1], 0
    )  # 1 is only read.
    untrain(tensors["model.embed_tokens.weight"])
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"uses <\|im_start\|>, which"):
        require_trained_tokens(load_patched(folder, Lora(4, 8)), Pretrained(folder), tokenizer, [0, 1], 0)
    for lora in (None, Lora(4, 8, targets=EVERYTHING)):
        require_trained_tokens(load_patched(folder, lora), Pretrained(folder), tokenizer, [1, 2], 2)


def test_lora_on_a_reward_model_needs_only_the_embedding_to_be_trained(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral")
    model = load_patched(folder, Lora(4, 8), classifier=True)
    require_trained_tokens(model, Pretrained(folder), tiny_tokenizer(), [1, 2], 2)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][1] = 0
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match="all-linear,embed_tokens, or"):
        require_trained_tokens(model, Pretrained(folder), tiny_tokenizer(), [1, 2], 2)


def test_a_token_that_the_head_has_learnt_counts_as_trained_although_its_embedding_is_like_another(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][1:3] = tensors["model.embed_tokens.weight"][0]
    save_file(tensors, folder / "model.safetensors")
    require_trained_tokens(load_patched(folder, Lora(4, 8)), Pretrained(folder), tiny_tokenizer(), [1, 2], 2)


@pytest.mark.parametrize("lora", [None, Lora(4, 8), Lora(4, 8, targets=EVERYTHING)])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_added_tokens_start_at_the_mean_and_are_exported(tmp_path, family, lora):
    base = Pretrained(save_tiny_model(tmp_path / "base", family))
    tokenizer = base.tokenizer()
    tokenizer.chat_template += "<|new_turn|>"
    new_tokens = add_special_tokens(tokenizer)
    base.config.vocab_size = len(tokenizer)
    assert tokenizer.convert_ids_to_tokens(list(new_tokens)) == ["<unk>", "<|new_turn|>"]
    model = CausalLM(base.config, Kernels("torch"))
    if lora:
        add_lora(model, lora)
    read = weight_reader(model, base, new_tokens=new_tokens)
    allocate(model, torch.device("cpu"))
    fill(model, read)
    old = load_reference(base.folder)
    for name in ("model.embed_tokens", "lm_head"):
        rows = old.get_submodule(name).weight
        assert_near(model.get_submodule(name).weight, torch.cat([rows, rows.mean(0).expand(2, -1)]))

    perturb(model)
    branches = random_branches()
    branches[0].ids[-3:] = VOCAB_SIZE + 1
    options = {"tokenizer": tokenizer, "new_tokens": new_tokens}
    export_trained(model, base, trainable(model).items(), tmp_path / "merged", merge=True, **options)
    assert_near(model(Forest.of(branches)), reference_loss(load_reference(tmp_path / "merged"), branches))
    if lora:
        export_trained(model, base, trainable(model).items(), tmp_path / "adapter", **options)
        old.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        adapted = PeftModel.from_pretrained(old, tmp_path / "adapter")
        assert_near(model(Forest.of(branches)), reference_loss(adapted, branches))
