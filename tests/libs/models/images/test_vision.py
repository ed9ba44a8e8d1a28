"""With images, each family gives the loss and the gradients of transformers' processor and forward pass."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig

from libs.data import Batching, ChatData
from libs.finetuning import FinetuneSettings, ModelSource
from libs.generation import Generator, Request, Sampling
from libs.kernels import Kernels
from libs.models.images.vision import Verdict
from libs.parallel import allocate, fill
from tests.tiny_families import load_family
from tests.tiny_models import assert_near
from tests.tiny_vision import (
    FAMILIES,
    load_processor,
    picture_chats,
    plain_inputs,
    plain_loss,
    save_vision_model,
    write_chats,
)

SLOW = ("idefics3", "gemma4")  # Other tests use the first, and the second differs from "gemma4-two_way" in one setting.
TWO_WAY = {"gemma3": "always", "gemma4-two_way": "in windows"}


def opened(base, data_path, **flags):
    settings = FinetuneSettings(base_model=str(base), last_turn_only=True, seq_len=1024, **flags)
    source = ModelSource(settings)
    data = ChatData(settings.chat_options(str(data_path)), source.tokenizer)
    model, read = source.build(Kernels("torch"), torch.float32, 1024)
    allocate(model, torch.device("cpu"))
    fill(model, read)
    batch = data.train.batches(Batching(8, 8, 1024, shuffle=False))[1]
    return source, model, batch


def assert_plain_loss_and_gradients(base, chats, source, model, batch):
    loss = model(**batch.micro_batches[0])
    loss.backward()
    reference, processor = load_family(base), load_processor(base)
    losses, counts = zip(*(plain_loss(reference, processor, chat) for chat in chats), strict=True)
    sum(losses).backward()
    assert batch.tokens == sum(counts)
    assert_near(loss, sum(losses))
    expected = dict(reference.named_parameters(remove_duplicate=False))
    largest = max(parameter.grad.norm() for parameter in expected.values() if parameter.grad is not None)
    for name, parameter in model.named_parameters():
        wanted = expected[source.base.names.whole(name)].grad
        if wanted is None or wanted.norm() < 1e-6 * largest:  # Unused, or 0 but for rounding, as a key's bias is.
            assert parameter.grad is None or parameter.grad.norm() < 1e-5 * largest, name
        else:
            assert_near(parameter.grad, wanted, 2e-4, name)


@pytest.mark.parametrize("family", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAMILIES])
def test_images_give_the_plain_loss_gradients_and_answers(tmp_path, family, encodings):
    base, chats = save_vision_model(tmp_path / "base", family), picture_chats(tmp_path)
    source, model, batch = opened(base, write_chats(tmp_path / "chats.jsonl", chats), train_vision=True)
    assert model.path != "stock" and model.vision.probe() == Verdict(TWO_WAY.get(family, "never"))
    assert batch.computed_tokens < batch.input_tokens
    assert_plain_loss_and_gradients(base, chats, source, model, batch)
    assert len(encodings) == 3  # Of nine uses.
    assert any(name.startswith("tower.") and p.grad is not None for name, p in model.named_parameters())
    assert_plain_answers(base, chats, source, model)


def assert_plain_answers(base, chats, source, model):
    """Greedy answers, and their log-probabilities, against transformers' forward pass on the whole sequence."""
    reference, processor, generator = load_family(base), load_processor(base), Generator(model.eval())
    records = ChatData(source.settings.chat_options(str(base.parent / "chats.jsonl"), kind="prompts"), source.tokenizer)
    banned = {token for token, added in source.tokenizer.added_tokens_decoder.items() if added.special}
    sampling = Sampling(3, banned_ids=banned)
    requests = [Request(prompt.ids, sampling) for prompt in records.prompts(records.train)]
    list(generator.run(requests[:3]))  # The later ones find some of their images in the cache.
    list(generator.run(requests[3:]))
    for chat, request in zip(chats, requests, strict=True):
        inputs = plain_inputs(processor, chat[:-1], prompt=True)
        length, more = inputs["input_ids"].shape[1], torch.tensor([request.ids[:-1]])
        for name, value in inputs.items():
            if value.shape == (1, length):
                inputs[name] = torch.cat([value, more if name == "input_ids" else value[:, -2:] * 0 + value[:, -1:]], 1)
        logits = reference(**inputs, use_cache=False).logits[0, length - 1 :].detach()
        logits[:, sorted(banned)] = -torch.inf
        assert request.ids == logits.argmax(1).tolist()
        assert_near(torch.tensor([token.log_prob for token in request.tokens]), logits.log_softmax(1).amax(1), 1e-4)


_QWEN = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e6}
# What differs from transformers' defaults in a published checkpoint: its config, its image processor, its processor.
REAL = {
    "qwen2_5_vl": (
        {"text_config": _QWEN | {"num_hidden_layers": 36, "rope_parameters": _ROPE | {"mrope_section": [16, 24, 24]}}}
        | {"vision_config": {"hidden_size": 1280, "out_hidden_size": 2048}},
        {},
        {},
    ),
    "qwen3_vl": ({"text_config": _QWEN, "vision_config": {"out_hidden_size": 2048}}, {"patch_size": 16}, {}),
    "qwen3_5": ({"vision_config": {"out_hidden_size": 4096}}, {"patch_size": 16}, {}),
    "gemma3": (
        {"vision_config": {"image_size": 896, "patch_size": 14, "vision_use_head": False}},
        {"size": {"height": 896, "width": 896}},
        {},
    ),
    "gemma4-two_way": ({"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}}, {}, {}),
    "llava": (
        {},
        {"size": {"shortest_edge": 336}, "crop_size": 336},
        {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
    "mistral3": ({}, {"patch_size": 14}, {"patch_size": 14, "spatial_merge_size": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", REAL)
def test_a_family_takes_the_fast_path_at_its_real_size(tmp_path, family):
    """The probe has to narrow such a model, which it need not do with a tiny one."""
    tiny, (sizes, *settings) = AutoConfig.from_pretrained(save_vision_model(tmp_path, family)), REAL[family]
    ids = {name: value for name, value in tiny.to_dict().items() if name.endswith(("token_id", "token_index"))}
    AutoConfig.for_model(tiny.model_type, **copy.deepcopy(sizes), **ids).save_pretrained(tmp_path)
    for name, own in zip(("preprocessor_config.json", "processor_config.json"), settings, strict=True):
        stored = json.loads((tmp_path / name).read_text())
        kept = {key: value for key, value in stored.items() if key.endswith(("_type", "_class", "_extractor"))}
        (tmp_path / name).write_text(json.dumps(kept | own))
    source = ModelSource(FinetuneSettings(base_model=str(tmp_path)), weights=False)
    model = source.skeleton(Kernels("torch"), torch.float32, 2048)
    assert model.path != "stock" and model.vision.probe() == Verdict(TWO_WAY.get(family, "never"))
