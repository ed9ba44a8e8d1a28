"""The generator that stays open: its cache, its queue, its streams and its drafts."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import torch

from libs.errors import UserError
from libs.generation import Generator, Request, Sampling
from libs.generation.batching import batch
from libs.models.lora import Lora
from tests.generating import branching_prompts, completed, greedy
from tests.tiny_families import load_family, save_family
from tests.tiny_models import load_patched, load_reference, save_tiny_model

PROMPTS = branching_prompts()
TOKEN_BYTES = 256


@pytest.fixture(scope="module")
def model(llama):
    return load_patched(llama)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5", text_only=True)
    return load_patched(folder, seq_len=64), load_family(folder)


@pytest.fixture
def pair(request, llama, model, tmp_path):
    """A model of the kind that the test asks for, and transformers' own."""
    if request.param == "stock":
        return load_patched(save_tiny_model(tmp_path, "bloom"), seq_len=64), load_reference(tmp_path)
    return (model, load_reference(llama)) if request.param == "llama" else request.getfixturevalue("hybrid")


def answered(generator, prompt, sampling, **options):
    (request,) = generator.run([Request(prompt, sampling, **options)])
    return request


@pytest.mark.parametrize("pair", ["llama", "hybrid"], indirect=True)
def test_the_sixth_turn_of_a_conversation_computes_only_its_own_tokens(pair):
    generator, history = Generator(pair[0]), []
    for turn in range(6):
        history += [10 + turn] * 5
        before, request = generator.prefilled_tokens, answered(generator, history, Sampling(3))
        assert request.ids == greedy(pair[1], history, 3)
        # The last token of an answer is not fed back until the next turn.
        assert generator.prefilled_tokens - before == len(history) - request.cached_tokens == 5 + (turn > 0)
        history += request.ids


def test_a_hybrid_continues_from_the_last_state_that_it_kept(hybrid):
    generator, trunk = Generator(hybrid[0]), list(range(10, 30))
    prompts = [[*trunk, 1, 1], [*trunk, 2, 2], [*trunk, 3, 3], [*trunk, 3, 3], [4]]
    requests = [answered(generator, prompt, Sampling(3)) for prompt in prompts]
    assert [request.ids for request in requests] == [greedy(hybrid[1], prompt, 3) for prompt in prompts]
    assert [request.cached_tokens for request in requests] == [0, 0, 20, 21, 0]


def test_the_cache_drops_what_was_used_least_recently(model):
    generator, prompts = Generator(model, cache_bytes=70 * TOKEN_BYTES), {name: [ord(name)] * 20 for name in "abcd"}
    cached = [answered(generator, prompts[name], Sampling(1)).cached_tokens for name in "abcadab"]
    assert cached == [0, 0, 0, 19, 0, 19, 0]


@pytest.mark.parametrize(
    ("pair", "cache_bytes"), [("llama", 120 * TOKEN_BYTES), ("hybrid", 150_000)], indirect=["pair"]
)
def test_a_result_depends_neither_on_the_batch_nor_on_the_cache_however_full(pair, cache_bytes):
    random, generator = np.random.default_rng(0), Generator(pair[0], cache_bytes=cache_bytes)
    settings = [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 5}, {"temperature": 0.7, "top_p": 0.8}]
    settings += [{"temperature": 1.0, "vocab_size": 50}, {"banned_ids": range(0, 200, 2)}]
    jobs = [(PROMPTS[n % 9][:30], Sampling(int(random.integers(1, 40)), seed=n, **settings[n % 6])) for n in range(18)]
    requests, cancelled = [Request(*job) for job in jobs], (3, 8)
    for number, request in enumerate(requests):  # They enter while others run.
        generator.submit(request)
        generator.step()
        if number - 2 in cancelled:
            generator.cancel(requests[number - 2])
    while generator.busy:
        generator.step()
    assert generator._engine._tree.held == 0
    alone = Generator(pair[0])
    for number, (request, job) in enumerate(zip(requests, jobs, strict=True)):
        alone.clear()
        expected = answered(alone, *job).ids
        assert request.ids == (expected[: len(request.ids)] if number in cancelled else expected)


def test_sequences_that_outgrow_the_cache_take_turns(model):
    generator, sampling = Generator(model, cache_bytes=80 * TOKEN_BYTES), Sampling(60, temperature=1.0)
    assert completed(generator, [[1], [2], [3]], None, sampling) == completed(model, [[1], [2], [3]], None, sampling)
    assert generator.prefilled_tokens > 3, "no sequence had to wait again"


@pytest.mark.parametrize("pair", ["llama", "hybrid", "stock"], indirect=True)
def test_log_probabilities_of_the_answer_and_of_the_prompt_are_transformers(pair, monkeypatch):
    monkeypatch.setattr(batch, "_SCORED_TOKENS", 10)
    generator, prompts = Generator(pair[0]), [PROMPTS[0][:25], PROMPTS[1][:24], [7]]
    answered(generator, prompts[0], Sampling(1))
    requests = [Request(ids, Sampling(3, t), top=3, echo=True) for ids, t in zip(prompts, (0, 0.5, 0), strict=True)]
    for request in generator.run(requests):
        ids, tokens = request.prompt.tolist() + request.ids, request.prompt_tokens + request.tokens
        logits = pair[1](torch.tensor([ids])).logits[0, :-1].detach()
        logits[-3:] /= request.sampling.temperature or 1
        expected = logits.log_softmax(1)
        assert [token.id for token in tokens] == ids[1:]
        assert [token.log_prob for token in tokens] == pytest.approx(expected[range(len(tokens)), ids[1:]], abs=1e-4)
        top = torch.tensor([token.top for token in tokens])
        assert torch.allclose(top[..., 1], expected.topk(3).values, atol=1e-4)
        assert torch.allclose(top[..., 1], expected.gather(1, top[..., 0].long()), atol=1e-4)


def test_new_weights_empty_the_cache_and_keep_the_buffers(llama):
    model = load_patched(llama, Lora(4, 8)).eval()
    generator = Generator(model)
    before, buffer = answered(generator, PROMPTS[0], Sampling(6)), generator._engine.cache.layers[0][0]
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    with generator.loaded():
        after = answered(generator, PROMPTS[0], Sampling(6))
        assert generator._engine.cache.layers[0][0] is buffer and after.cached_tokens == 0
    assert before.ids != after.ids == completed(model, PROMPTS[:1], None, Sampling(6))[0]
    with pytest.raises(UserError, match="weights may have changed"):
        answered(generator, PROMPTS[0], Sampling(6))


@pytest.mark.parametrize(("temperature", "samples"), [(0, 1), (0.3, 1), (0.3, 3)])
def test_drafts_save_steps_and_change_no_token(tmp_path, limit, monkeypatch, temperature, samples):
    model, steps, step = load_patched(save_tiny_model(tmp_path, initializer_range=0.1)), [], batch.Batch._step
    monkeypatch.setattr(batch.Batch, "_step", lambda *args: steps.append(0) or step(*args))
    sampling, results = Sampling(60, temperature, vocab_size=4), []  # With so few ids, the text repeats itself.
    for rows in (8, 1):
        limit(rows_with_drafts=rows)
        steps.clear()
        results.append((completed(model, [[1, 2, 3]], None, sampling, num_samples=samples), len(steps)))
    assert results[0][0] == results[1][0] and results[0][1] < results[1][1] == 60


def test_drafts_that_are_wrong_stop(model, monkeypatch):
    rows, step = [], batch.Batch._step
    monkeypatch.setattr(batch.Batch, "_step", lambda self, ids, *rest: rows.append(len(ids)) or step(self, ids, *rest))
    completed(model, [list(range(100))], None, Sampling(100, temperature=100.0, vocab_size=100))
    assert sum(rows[:10]) > 15 and sum(rows[-50:]) < 60


def test_streams_run_together_and_one_that_is_closed_frees_its_place(model):
    generator, sampling = Generator(model), Sampling(12, temperature=1.0)
    endless = Request(PROMPTS[0], Sampling(10**6))

    async def streamed(request, most=10**6):
        ids = []
        async with aclosing(generator.stream(request)) as stream:
            async for tokens in stream:
                if len(ids := ids + [token.id for token in tokens]) >= most:
                    break
        return ids

    async def main():
        requests = [Request(ids, sampling, index) for index, ids in enumerate(PROMPTS)]
        *ids, last, _ = await asyncio.gather(
            *map(streamed, requests[:-1]), generator.finish(requests[-1]), streamed(endless, 2)
        )
        await generator._driver
        return [*ids, last.ids]

    assert asyncio.run(main()) == completed(model, PROMPTS, None, sampling)
    assert endless.done and len(endless.ids) < 12 and not generator.busy


def test_an_error_reaches_every_stream_and_the_generator_goes_on(model, monkeypatch):
    generator = Generator(model)

    async def both():
        requests = [Request(ids, Sampling(3)) for ids in PROMPTS[:2]]
        return await asyncio.gather(*map(generator.finish, requests), return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(batch.Batch, "_step", lambda *_: 1 / 0)
        assert [type(each) for each in asyncio.run(both())] == [ZeroDivisionError] * 2
    assert [each.ids for each in asyncio.run(both())] == completed(model, PROMPTS[:2], None, Sampling(3))


def test_a_slow_reader_gets_the_error_and_not_an_answer_that_seems_whole(model, monkeypatch):
    generator = Generator(model)

    async def read():
        async for _ in generator.stream(Request(PROMPTS[0], Sampling(10**6))):
            await asyncio.sleep(0.05)  # More tokens come in the meantime.
            monkeypatch.setattr(batch.Batch, "_step", lambda *_: 1 / 0)
            await generator._driver

    with pytest.raises(ZeroDivisionError):
        asyncio.run(read())


@pytest.mark.parametrize("cancelled", [True, False])
def test_requests_end_when_the_weights_are_given_up(model, cancelled):
    generator, request = Generator(model), Request(PROMPTS[0], Sampling(10**6))

    async def main():
        with generator.loaded():
            task = asyncio.create_task(generator.finish(request))
            await asyncio.sleep(0.02)
            if cancelled:
                generator.cancel(request)
        await asyncio.wait_for(generator._driver, 5)
        return await asyncio.gather(task, return_exceptions=True)

    [result] = asyncio.run(main())
    assert (result is request if cancelled else isinstance(result, UserError)) and not generator.busy


def test_a_stream_ends_although_another_caller_ran_its_steps(model):
    generator = Generator(model)

    async def main():
        task = asyncio.create_task(generator.finish(Request(PROMPTS[0], Sampling(2))))
        await asyncio.sleep(0)
        answered(generator, PROMPTS[1], Sampling(30))
        return await asyncio.wait_for(task, 5)

    assert asyncio.run(main()).ids == completed(model, PROMPTS[:1], None, Sampling(2))[0]


def test_a_request_is_refused_or_cut_off_at_the_size_of_the_cache(model):
    generator = Generator(model, cache_bytes=21 * TOKEN_BYTES)
    with pytest.raises(UserError, match="has 21 tokens, and the cache holds 20"):
        generator.submit(Request([1] * 21, Sampling(1)))
    request = asyncio.run(generator.finish(Request([1] * 18, Sampling(9))))
    assert 18 + len(request.ids) == generator.max_tokens == 21 and not request.stopped
