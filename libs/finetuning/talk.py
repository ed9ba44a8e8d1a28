"""Talk to a model in the terminal.

Type a message and press Enter. An empty line starts a new conversation, and Ctrl-D exits. With --prompt, the model
answers that one message. For a model that sees images, the line "/image PATH" adds one to the next message.
Answers go to standard output, and everything else to standard error.
"""

import json
import logging
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field

from libs.data import ChatTemplate, RecordError, read_json
from libs.data.chat.conversation import JsonText, Message, image_mark
from libs.data.chat.parsing.tools import Tool, parse_tools
from libs.data.chat.shortening import count_chars, is_huge, token_limit
from libs.errors import UserError, printable
from libs.finetuning.answering.flags import AnswerFlags
from libs.finetuning.rewarding import sampling_for
from libs.finetuning.source import ModelSource
from libs.generation import Generator, Request
from libs.generation.decoding import answer_ids
from libs.generation.episodes.tools import Toolbox, require_tool_template
from libs.generation.messages import for_history, parse_answer, tool_name
from libs.generation.runner import max_positions
from libs.generation.user_code import UserCode
from libs.parallel import Mesh

logger = logging.getLogger(__name__)

_TOOL_SECONDS, _MOST_TURNS = 60, 10


class TalkFlags(AnswerFlags):
    prompt: str | None = None
    """Answer this one message and exit, instead of reading messages from standard input."""
    image: list[str] = []
    """Image files, as a,b, that go in front of the first message."""
    system: str | None = None
    """The system prompt. The default is the --system that a run was trained with, or else the chat template's."""
    tools: str | None = None
    """Functions that the model may call, as FILE.py:f,FILE.py:g. Or a JSON file with a list of tool definitions: you
    are then asked to type each call's result."""
    max_new_tokens: Annotated[int, Field(ge=1, le=2**20)] = 256
    """The most tokens in an answer."""


def run_chat(flags: TalkFlags) -> None:
    """What `ladle chat` does."""
    if flags.prompt is not None and not flags.prompt.strip():
        raise UserError("--prompt is empty. Give a message, or leave the flag out to type messages.")
    tools, box = None, None
    if flags.tools and ":" in flags.tools and not os.path.exists(flags.tools):
        code = UserCode("--tools", _TOOL_SECONDS / 60)
        box = Toolbox(dict(map(code.load, flags.tools.split(","))), "", None, code)
        tools = box.schemas
    elif flags.tools:
        tools = read_tools(flags.tools)
    mesh = Mesh.from_env(flags.device)
    source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
    source.read_images_with(flags)
    tokenizer, marks = source.tokenizer, "".join(_mark(source, name) for name in flags.image)
    template = ChatTemplate(tokenizer, flags.chat_template) if flags.chat_template else source.template
    if source.run_settings.get("plain_text"):
        logger.warning("This run trained with --plain_text, but a chat uses a template. `ladle generate` uses none.")
    if tools:
        require_tool_template(template)
    model = source.load(flags.kernels_on(mesh.device), flags.dtype_on(mesh.device))
    sampling = sampling_for(source, template, **flags.model_dump(include={"max_new_tokens", "temperature", "top_p"}))
    positions, seeds = max_positions(model), torch.Generator().manual_seed(flags.seed)
    generator = Generator(model, mesh)  # It stays open, so each turn computes only its own tokens.

    def answer(messages: list[Message]) -> Message:
        if is_huge(chars := count_chars(messages), token_limit(positions or 1)):  # Tokenizing it would take gigabytes.
            raise UserError(f"This conversation has {chars:,} characters, far too many for the model. Shorten it.")
        try:
            prompt = template.prompt_ids(messages, tools)
        except RecordError as error:
            raise UserError(f"This conversation cannot be rendered: {error}.") from None
        if positions and len(prompt) > positions:
            raise UserError(
                f"This conversation has {len(prompt)} tokens, and the model has only {positions} positions. Use "
                "shorter messages, or enter an empty line sooner to start a new conversation."
            )
        seed = int(torch.randint(2**62, (), generator=seeds))
        done = Request(prompt, replace(sampling, seed=seed))
        _print_as_it_comes(answer_ids(generator, done), tokenizer)
        if not done.stopped and len(done.ids) < flags.max_new_tokens:
            logger.warning("The model has %d positions, so this answer got %d tokens.", positions, len(done.ids))
        return for_history(parse_answer(tokenizer, prompt, done.ids, done.stopped, tools), messages)

    def converse(messages: list[Message], can_ask: bool) -> None:
        """Add the model's answer, after any calls and their results. A call is added parsed, not as the text that the
        model wrote, so that the chat template renders it exactly as it did in training."""
        for turn in count(1):
            messages.append(answer(messages))
            if not (calls := messages[-1].get("tool_calls")) or not (box or can_ask):
                return
            if box and turn == _MOST_TURNS:
                return logger.warning("The model still calls tools after %d turns, so it was stopped.", turn)
            for call in calls:
                if box:
                    messages.append(box.answer(call, _TOOL_SECONDS))
                    logger.info("The model calls %s, which gives: %s", _describe_call(call), messages[-1]["content"])
                else:
                    logger.info("The model calls %s. Type the result on one line.", _describe_call(call))
                    messages.append(_result_message(call, _read_line("result")))

    system = flags.system if "system" in flags.model_fields_set else source.settings.system
    opening = [{"role": "system", "content": system}] if system else []
    if flags.prompt is not None:
        return converse([*opening, {"role": "user", "content": marks + flags.prompt}], can_ask=False)
    messages: list[dict[str, Any]] = list(opening)
    with suppress(EOFError):
        while True:
            if not (turn := _read_line()).strip():
                messages = list(opening)
                continue
            if source.images and turn.startswith("/image "):
                try:
                    marks += _mark(source, turn.removeprefix("/image ").strip())
                except UserError as error:
                    logger.warning("%s", error)
                continue
            messages.append({"role": "user", "content": marks + turn})
            marks = ""
            converse(messages, can_ask=True)


def read_tools(name: str) -> list[Tool]:
    """The definitions in a JSON file: a list of them, a single one, or an object that has them under "tools"."""
    value = read_json(Path(name).expanduser())
    try:
        tools = parse_tools(value.get("tools", value) if isinstance(value, dict) else value)
    except RecordError as error:
        raise UserError(f"--tools {name}: {error}.") from None
    if not tools or not all(isinstance(tool_name(tool), str) for tool in tools):
        raise UserError(
            f'--tools {name}: every tool needs a name. Write [{{"name": ..., "description": ..., "parameters": ...}}].'
        )
    return tools


def _describe_call(call: dict[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return f"{name}({', '.join(f'{key}={json.dumps(value, ensure_ascii=False)}' for key, value in arguments.items())})"


def _result_message(call: dict[str, Any], text: str) -> Message:
    with suppress(ValueError, RecursionError):
        text = JsonText(text) if isinstance(json.loads(text), dict | list) else text
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


def _mark(source: ModelSource, name: str) -> str:
    if source.images is None:
        raise UserError(f"--image: {source.base.name} reads text only.")
    try:
        return image_mark(source.images.add(os.path.expanduser(name), Path()))
    except RecordError as error:
        raise UserError(f"{name}: {str(error).split('. ')[0]}.") from None


def _print_as_it_comes(ids: Iterable[int], tokenizer: Any) -> None:
    """Print each word as soon as it is complete."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    streamer = Streamer(tokenizer, skip_special_tokens=True)
    for token in ids:
        streamer.put(torch.tensor([token]))
    streamer.end()


def _read_line(label: str = "") -> str:
    if sys.stdin.isatty():
        print(f"{label}> ", end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.rstrip("\r\n")
