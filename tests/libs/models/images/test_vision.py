"""With images, each family gives the loss and the gradients of transformers' processor and forward pass."""

import pytest
import torch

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


@pytest.mark.parametrize("family", FAMILIES)
def test_images_give_the_plain_loss_gradients_and_answers(tmp_path, family):
    base, chats = save_vision_model(tmp_path / "base", family), picture_chats(tmp_path)
    source, model, batch = opened(base, write_chats(tmp_path / "chats.jsonl", chats), train_vision=True)
    assert model.path != "stock" and model.vision.probe() == Verdict(TWO_WAY.get(family, "never"))
    assert batch.computed_tokens < batch.input_tokens
    assert_plain_loss_and_gradients(base, chats, source, model, batch)
    assert model.vision.encodings == 3  # Of nine uses.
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
    return generator
