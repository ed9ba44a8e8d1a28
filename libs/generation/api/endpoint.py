"""Turns a request's body into the generator's requests, and their tokens into a response or a stream of chunks.

    call = endpoint.chat(ChatBody.parse(text))  # Every refusal is raised here, before anything is generated.
    response = await call.response()

Messages and tools are read by the parser of training data, and rendered by the template that training used.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from libs.data import ChatTemplate, RecordError
from libs.data.chat.conversation import Message
from libs.data.chat.parsing.conversations import parse_conversation
from libs.data.chat.parsing.keys import Account
from libs.data.chat.shortening import is_huge
from libs.errors import UserError
from libs.generation.api.bodies import MAX_CHOICES, ApiError, ChatBody, CompletionBody
from libs.generation.api.choices import ChatChoice, Choice, Json, TextChoice
from libs.generation.generator import Generator
from libs.generation.messages import Tools, tool_name, with_variables
from libs.generation.sampling import Request, Sampling


@dataclass(frozen=True)
class Call:
    """One accepted request. Ask once for its `response` or, if `body.stream`, for its `chunks`."""

    generator: Generator
    model: str
    body: CompletionBody | ChatBody
    choices: Sequence[Choice]

    async def response(self) -> Json:
        await self._generate(lambda index: None)
        parts = [{"index": index} | choice.part() for index, choice in enumerate(self.choices)]
        return self._heading() | self._prompt_ids() | {"choices": parts, "usage": self._usage()}

    async def chunks(self) -> AsyncGenerator[Json]:
        """Closing this, like cancelling `response`, frees the call's place in the generator."""
        heading, opening, changed, wake = self._heading(), self._prompt_ids(), set[int](), asyncio.Event()

        def notice(index: int) -> None:
            changed.add(index)
            wake.set()

        work = asyncio.create_task(self._generate(notice))
        work.add_done_callback(lambda _: wake.set())
        try:
            while changed or not work.done():
                if not changed:
                    wake.clear()
                    await wake.wait()
                elif self.choices[index := changed.pop()].is_due:
                    yield heading | opening | {"choices": [{"index": index} | self.choices[index].part()]}
                    opening = {}
            work.result()
        finally:
            work.cancel()
        if self.body.stream_options.include_usage:
            yield heading | {"choices": [], "usage": self._usage()}

    async def _generate(self, notice: Callable[[int], None]) -> None:
        async def follow(index: int, choice: Choice) -> None:
            if self.body.stream or self.body.stop:
                async with aclosing(self.generator.stream(choice.request)) as stream:
                    async for tokens in stream:
                        choice.extend(tokens)
                        if choice.finish_reason:
                            break
                        notice(index)
            else:
                choice.extend((await self.generator.finish(choice.request)).tokens)
            choice.finish()
            notice(index)

        async with asyncio.TaskGroup() as group:
            for index, choice in enumerate(self.choices):
                group.create_task(follow(index, choice))

    def _heading(self) -> Json:
        is_chat = isinstance(self.body, ChatBody)
        kind = "chat.completion" + ".chunk" * self.body.stream if is_chat else "text_completion"
        identity = f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self.model}

    def _prompt_ids(self) -> Json:
        is_wanted = isinstance(self.body, ChatBody) and self.body.return_token_ids
        return {"prompt_token_ids": self.choices[0].prompt} if is_wanted else {}

    def _usage(self) -> Json:
        requests = [choice.request for choice in self.choices[:: self.body.n]]  # A prompt counts once.
        read, written = sum(len(each.prompt) for each in requests), sum(len(each.tokens) for each in self.choices)
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in requests)}}


@dataclass(frozen=True)
class Endpoint:
    """A model that answers under `name`. `sampling` has its stop ids, and the ids that it may not choose."""

    name: str
    generator: Generator
    template: ChatTemplate
    sampling: Sampling
    positions: int
    """The most tokens that the model may read, of a prompt and its answer together."""

    @property
    def context_length(self) -> int:
        return min(self.positions, self.generator.max_tokens - 1)

    def complete(self, body: CompletionBody) -> Call:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(f"This request asks for over {MAX_CHOICES:,} answers. Send fewer prompts at once.", "prompt")
        prompts = [self._encode(each, "prompt") if isinstance(each, str) else each for each in body.prompt]
        if any(each < 0 for prompt in prompts for each in prompt):  # That would name an image of another request.
            raise ApiError("A token id cannot be negative.", "prompt")
        scores_prompt = body.echo and body.logprobs is not None
        requests = self._requests(body, prompts, body.max_tokens or 1, top=body.logprobs or 0, echo=scores_prompt)
        return Call(self.generator, self.name, body, [TextChoice(each, self.template, body) for each in requests])

    def chat(self, body: ChatBody) -> Call:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if len(limits := {body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Send only one of them.", "max_tokens")
        try:
            template = with_variables(self.template, body.chat_template_kwargs)
        except UserError as error:
            raise ApiError(str(error).removeprefix("--"), "chat_template_kwargs") from None
        try:
            messages, tools = read_chat(body, template)
            prompt = self._encode(template.render(messages, tools, prompt=True), "messages")
            prompt = list(map(int, template.keyed(prompt, messages)))
        except RecordError as error:  # Its advice is about flags for training data.
            raise ApiError(f"The conversation cannot be used: {str(error).split('. ')[0]}.", "messages") from None
        limit = next(iter(limits), None) or self.context_length
        requests = self._requests(body, [prompt], limit, top=body.top_logprobs, echo=False)
        return Call(self.generator, self.name, body, [ChatChoice(each, template, body, tools) for each in requests])

    def _encode(self, text: str, param: str) -> list[int]:
        if is_huge(len(text), self.context_length):  # Tokenizing it could take seconds and gigabytes.
            raise self._too_long(f"{len(text):,} characters", param)
        return self.template.tokenizer.encode(text, add_special_tokens=param == "prompt", verbose=False)

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"The prompt has {size}, and the maximum context length is {self.context_length:,} tokens."
        return ApiError(message, param, "context_length_exceeded")

    def _requests(
        self, body: CompletionBody | ChatBody, prompts: list[list[int]], max_tokens: int, top: int, echo: bool
    ) -> list[Request]:
        param = "messages" if isinstance(body, ChatBody) else "prompt"
        if (longest := max(map(len, prompts))) > self.context_length:
            raise self._too_long(f"{longest:,} tokens", param)
        sampling = replace(
            self.sampling,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(0, body.top_k),
            seed=secrets.randbits(62) if body.seed is None else body.seed % 2**63,
            stop_ids=(*self.sampling.stop_ids, *body.stop_token_ids),
        )
        requests = []
        for index, prompt in enumerate(prompts):
            own = replace(sampling, max_new_tokens=min(max_tokens, 1 + self.context_length - len(prompt)))
            requests += [Request(prompt, own, index, sample, top, echo) for sample in range(body.n)]
        try:
            for request in requests[:: body.n]:
                self.generator.check(request)
        except UserError as error:
            raise ApiError(str(error), param) from None
        return requests


def read_chat(body: ChatBody, template: ChatTemplate) -> tuple[list[Message], Tools]:
    """The messages and tools as training would read them. A `RecordError` says what `template` would leave out."""
    fields = {"messages": body.messages, "tools": body.tools if body.tool_choice == "auto" else []}
    account = Account(add_image=template.images.add if template.images else None)
    chat = parse_conversation(fields, ("messages",), {}, account, needs_answer=False)
    if not all(isinstance(tool_name(tool), str) for tool in chat.tools or ()):
        raise RecordError('every tool must be a "function" with a "name"')
    for what, is_used, is_rendered in (
        ("tools", chat.tools, template.renders_tools),
        ("tool calls", any("tool_calls" in message for message in chat.messages), template.renders_calls),
        ("tool results", any(message["role"] == "tool" for message in chat.messages), template.renders_results),
    ):
        if is_used and not is_rendered:
            raise RecordError(f"the {template.name} has no place for {what}")
    return chat.messages, chat.tools
