"""The episode of `--agent`: the user's code gets an OpenAI client whose calls are answered in this process."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from libs.data import Prompt, RecordError
from libs.errors import UserError
from libs.generation.answers import Answer
from libs.generation.api.bodies import ApiError, ChatBody
from libs.generation.api.choices import ChatChoice
from libs.generation.api.endpoint import Call, read_chat
from libs.generation.episodes.scheduler import Seat
from libs.generation.episodes.turns import OutOfRoom, Turns
from libs.generation.messages import with_variables
from libs.generation.user_code import accepted

try:
    import httpx2
    import openai.resources  # Otherwise the first episode would wait for this import.
except ImportError:
    raise UserError("--agent needs the openai package. Install it with: pip install openai") from None


async def play_agent(seat: Seat, prompt: Prompt, turns: Turns, name: str, agent: Callable[..., Any]) -> Answer:
    async def handle(request: httpx2.Request) -> httpx2.Response:
        try:
            if not request.url.path.endswith("/chat/completions"):
                raise ApiError("An episode's client answers only client.chat.completions.create().", status=404)
            body = ChatBody.parse(await request.aread())
            parts = await _answer(body, seat, turns)
        except ApiError as error:
            return httpx2.Response(error.status, json=error.body())
        if not body.stream:
            return httpx2.Response(200, json=parts[0])
        events = "".join(f"data: {text}\n\n" for text in (*map(json.dumps, parts), "[DONE]"))
        return httpx2.Response(200, text=events, headers={"content-type": "text/event-stream"})

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(handle)) as http:
        options: dict[str, Any] = {"http_client": http, "max_retries": 0, "timeout": None}
        client = openai.AsyncOpenAI(api_key="none", base_url="http://episode.invalid/v1", **options)
        record = accepted(agent, prompt.record)
        reward = await seat.call(partial(agent, client, **record), None)
    if isinstance(reward, BaseException):
        if not turns.ran_out:
            raise reward
        reward = 0.0  # Without a reward, running out would not count against the episode.
    return turns.answer({name: reward}, tool_errors=None)


async def _answer(body: ChatBody, seat: Seat, turns: Turns) -> list[dict[str, Any]]:
    """The response, or its chunks. The run's own temperature and seed apply, since the loss depends on them."""
    if body.stop_token_ids or body.top_logprobs:
        raise ApiError("stop_token_ids and top_logprobs are not supported in an episode.")
    try:
        template = with_variables(turns.template, body.chat_template_kwargs)
        messages, tools = read_chat(body, template)
        asked = [
            turns.ask(messages, tools, template, body.max_completion_tokens or body.max_tokens) for _ in range(body.n)
        ]
    except OutOfRoom as error:
        raise ApiError(str(error), "messages", "context_length_exceeded") from None
    except (RecordError, UserError) as error:
        raise ApiError(f"The conversation cannot be used: {error}", "messages") from None
    choices = [ChatChoice(turn.request, template, body, tools) for turn in asked]
    call = Call(seat, body.model or "model", body, choices)  # type: ignore[arg-type]
    parts = [chunk async for chunk in call.chunks()] if body.stream else [await call.response()]
    for turn, choice in zip(asked, choices, strict=True):
        turns.record(turn, choice.tokens, choice.finish_reason != "length")
    return parts
