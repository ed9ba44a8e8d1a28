import asyncio

import openai
import pytest

from libs.data import ChatTemplate
from libs.errors import UserError
from tests.launch import read_metrics
from tests.libs.generation.episodes.scripted import END, assert_trains_each_call_once, call, in_turn, play, prompt
from tests.recipes.sft_llama_fsdp.cases import call as run_recipe
from tests.tiny_models import save_tiny_model
from tests.tiny_tokenizer import CHATML, tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def user(text):
    return {"role": "user", "content": text}


async def say(client, *messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0].message


async def three_calls(client):
    """The second call extends the first, and the third forks."""
    first = await say(client, user("Plan."))
    second = await say(client, user("Plan."), first, user("Go on."))
    await say(client, user("Plan. Be brief."))
    return len(second.content)


@pytest.mark.gpu
def test_on_a_gpu_the_trainer_gives_every_turn_the_samplers_log_probabilities(tmp_path):
    flags = {"base_model": save_tiny_model(tmp_path / "base"), "device": "cuda", "dtype": "float32", "val_set_size": 0}
    flags |= {"agent": f"{__name__}:three_calls", "max_new_tokens": 8, "train_steps": 2, "output_dir": tmp_path / "run"}
    run_recipe("train", "grpo", **flags)
    assert read_metrics(tmp_path / "run", "turns") == [3, 3] and min(read_metrics(tmp_path / "run", "grad_norm")) > 0
    assert max(read_metrics(tmp_path / "run", "sampler_gap")) < 1e-3


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_is_sent_back_keeps_its_sampled_ids(stream):
    async def agent(client, question):
        messages = [user(question)]
        while True:
            if stream:
                async with client.chat.completions.stream(model="m", messages=messages, tools=TOOLS) as events:
                    message = (await events.get_final_completion()).choices[0].message
            else:
                message = await say(client, *messages, tools=TOOLS, temperature=0, metadata={"run": "a"}, user="b")
            if not message.tool_calls:
                return len(message.content)
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}]

    reply = in_turn(call("add", a=False), "Now the " + call("add", a=1.50), f"the end{END}")
    [answer], generator = play(reply, [prompt(question="Add.", other=1)], agent=agent)
    assert len(answer.episode.branches) == len(answer.episode.records) == 1 and answer.episode.rewards == {"agent": 7}
    assert_trains_each_call_once(answer, generator.done)
    assert {request.sampling.temperature for request in generator.done} == {1}
    assert answer.episode.prompt == [user("Add.")] and answer.episode.counts == {"turns": 3, "tool_calls": 2}


def test_rewritten_histories_and_sub_agents_fork_and_no_token_is_trained_twice():
    async def agent(client):
        first = await say(client, user("Plan."))
        await asyncio.gather(*(say(client, user("Plan."), first, user(part)) for part in ("Left.", "Right.")))
        await say(client, user("Plan."), {"role": "assistant", "content": "the edit"}, user("Again."))
        await say(client, user(f"Sum up: {first.content}"), n=2)
        return 1

    [answer], generator = play(lambda context: f"the {len(context)}{END}", agent=agent)
    assert len(generator.done) == 6 and len(answer.episode.branches) == 5
    assert_trains_each_call_once(answer, generator.done)
    first, *later = generator.done
    assert [each.prompt[: len(first.prompt) + len(first.ids)] == first.prompt + first.ids for each in later].count(
        True
    ) == 2
    turns = [each for record in answer.episode.records for each in record["messages"] if each["role"] == "assistant"]
    assert sum(turn.get("weight", 1) for turn in turns) == 6
    assert {branch.parts for branch in answer.episode.branches} == {5}, "a balance loss counts the episode once"


def test_a_calls_own_template_variables_are_kept_in_its_record():
    async def agent(client):
        first = await say(client, user("Go."))
        await say(client, user("Go."), first, user("On."), extra_body={"chat_template_kwargs": {"tone": "dry"}})
        return 1

    template = ChatTemplate(tiny_tokenizer("{{ tone }}" + CHATML))
    [answer], _ = play(lambda _: f"No{END}", template=template, agent=agent)
    assert [record.get("chat_template_kwargs") for record in answer.episode.records] == [None, {"tone": "dry"}]


def test_a_stop_string_ends_what_is_trained():
    async def agent(client):
        return float((await say(client, user("Go."), stop=["Result:"])).content == "Look. ")

    [answer], generator = play(lambda _: f"Look. Result: made up{END}", agent=agent)
    assert generator.tokenizer.decode(answer.ids) == "Look. Result:" and answer.episode.rewards == {"agent": 1}
    assert answer.stopped and answer.text == "Look. Result:"


def test_a_refused_call_uses_no_turn():
    async def agent(client):
        with pytest.raises(openai.BadRequestError, match="top_logprobs"):
            await say(client, user("Go."), logprobs=True, top_logprobs=1)
        return len((await say(client, user("Go."))).content)

    assert play(lambda _: f"No{END}", agent=agent, max_turns=1)[0][0].episode.rewards == {"agent": 2}


@pytest.mark.parametrize(("catches", "reward"), [(False, 0), (True, -1)])
def test_an_agent_that_runs_out_of_turns_is_counted(catches, reward):
    async def agent(client):
        try:
            while True:
                await say(client, user("Again."))
        except openai.BadRequestError:
            if not catches:
                raise
            return -1

    [answer], generator = play(lambda _: f"No{END}", agent=agent, max_turns=3)
    assert (answer.stopped, answer.episode.rewards, answer.episode.counts["turns"]) == (False, {"agent": reward}, 3)
    assert len({request.seed for request in generator.done}) == 3


def test_an_agent_that_fails_hangs_or_never_asks_is_named():
    async def fails(client):
        await client.responses.create(model="m", input="Hi")

    async def hangs(client):
        await asyncio.sleep(60)

    async def idles(client):
        return 1

    for agent, message in (
        (fails, "answers only client.chat"),
        (hangs, "stood still"),
        (idles, "must call the client"),
    ):
        with pytest.raises(UserError, match=message):
            play(None, agent=agent, timeout_minutes=0.02)
