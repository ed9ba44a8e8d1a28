"""The episode of `--tools` and `--environment`: the model calls tools until it answers without one, as in TRL."""

import copy
import inspect
import random
import re
import secrets
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from libs.data import ChatTemplate, Prompt, RecordError
from libs.data.chat.conversation import Message
from libs.errors import UserError
from libs.generation.answers import Answer
from libs.generation.episodes.scheduler import Seat
from libs.generation.episodes.turns import OutOfRoom, Turns
from libs.generation.messages import tool_name
from libs.generation.user_code import UserCode, accepted

Functions = Mapping[str, Callable[..., Any]]


class Toolbox:
    """The tools of one kind of episode. `make` gives a new environment, and is None if there is none."""

    def __init__(self, functions: Functions, name: str, make: Callable[[], Any] | None, code: UserCode) -> None:
        self._functions, self._name, self._make, self._code = functions, name, make, code
        probe = code.call(name, make) if make else None
        if make and not callable(getattr(probe, "reset", None)):
            raise UserError(f"--environment {name} needs a method reset(self, **record).")
        if twice := functions.keys() & _methods_of(probe).keys():
            raise UserError(f'--tools and --environment {name} both have a tool called "{min(twice)}". Rename one.')
        self.schemas = [_schema(*each) for each in {**functions, **_methods_of(probe)}.items()]
        self.has_reward = hasattr(probe, "get_reward")
        self._need_main_thread: set[str] = set()

    def schemas_for(self, prompt: Prompt) -> list[dict[str, Any]] | None:
        """A record that has tools of its own gets only those."""
        if unknown := {*map(tool_name, prompt.tools or ())} - {*map(tool_name, self.schemas)}:
            raise UserError(
                f'{prompt.where} offers the tool "{min(unknown)}", which neither --tools nor --environment defines. '
                "Define it, or pass --ignore_keys tools."
            )
        return prompt.tools or self.schemas or None

    async def play(self, seat: Seat, prompt: Prompt, turns: Turns, seconds: float, tool_seconds: float) -> Answer:
        """`seconds` limits each call of the environment that is no tool."""

        async def require(name: str, function: Callable[[], Any]) -> Any:
            if isinstance(result := await self._run(seat, name, function, seconds), BaseException):
                raise result
            return result

        messages, schemas, errors = list(prompt.messages), self.schemas_for(prompt), 0
        environment: Any = None
        if self._make:
            environment = await require("__init__", self._make)
            record = accepted(environment.reset, prompt.record)
            observation = await require("reset", partial(environment.reset, **record))
            if observation is not None:
                messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _as_text(observation)}
        every = {**self._functions, **_methods_of(environment)}
        offered = {name: every[name] for name in map(tool_name, schemas or ())}
        while True:
            try:
                turn = turns.ask(messages, schemas, turns.template)
            except (OutOfRoom, RecordError):  # A template may refuse what the model wrote, such as two calls at once.
                turns.ran_out = True
                break
            done = await seat.finish(turn.request)
            messages.append(message := turns.record(turn, done.tokens, done.stopped))
            if not (done.stopped and message.get("tool_calls")):
                break
            for call in message["tool_calls"] if turns.left else ():
                function = call["function"]
                result = await self._run(seat, function["name"], _bound(function, offered), tool_seconds)
                messages.append(_message(call, result))
                errors += isinstance(result, BaseException)
        rewards = {self._name: await require("get_reward", environment.get_reward)} if self.has_reward else {}
        return turns.answer(rewards, errors, environment)

    def answer(self, call: dict[str, Any], seconds: float) -> Message:
        """The result of one of the model's calls, for a conversation that is no episode."""
        name, function = call["function"]["name"], _bound(call["function"], self._functions)
        return _message(call, self._code.attempt(name, function, secrets.randbits(62), seconds))

    async def _run(self, seat: Seat, name: str, function: Callable[[], Any], seconds: float) -> Any:
        """What the user's `function` returns, or its exception."""
        if name not in self._need_main_thread:
            result = await seat.call(function, seconds)
            # TRL runs this code in the main thread, so it may set an alarm, or use a connection that its file opened.
            if not _wants_main_thread(result):
                return result
            self._need_main_thread.add(name)
        return await seat.in_main_thread(partial(self._code.attempt, name, function, random.getrandbits(62), seconds))


def require_tool_template(template: ChatTemplate) -> None:
    if not (template.renders_tools and template.renders_calls and template.renders_results):
        raise UserError(
            f"--tools: the {template.name} would leave out the tools, their calls or their results. Pass a "
            "--chat_template that renders them, such as chatml."
        )


def _bound(call: dict[str, Any], offered: Functions) -> Callable[[], Any]:
    if call["name"] not in offered:
        return partial(ValueError, f"Tool {call['name']} not found.")
    # A copy, because a tool that sorts a list in place would change the model's turn in the history.
    return lambda: offered[call["name"]](**copy.deepcopy(call["arguments"]))


def _message(call: dict[str, Any], result: Any) -> Message:
    content = _as_text({"error": str(result)} if isinstance(result, BaseException) else result)
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


def _wants_main_thread(result: Any) -> bool:
    """A library such as Math-Verify raises an error of its own from Python's, so the causes count too."""
    text = "".join(traceback.format_exception(result, limit=0)) if isinstance(result, Exception) else ""
    return bool(re.search(r"^(ValueError: signal only works in main|sqlite3\.\w+: .* in that same thread)", text, re.M))


def _methods_of(environment: Any) -> Functions:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {
        name: getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")
    }


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"The tool {name} cannot be described to the model: {error}. Give each argument a type, and a line under "
            '"Args:" in the docstring.'
        ) from None
    return schema | {"function": schema["function"] | {"name": name}}


def _as_text(result: Any) -> str:
    """A list of parts such as {"type": "text", "text": ...} gives its text, and anything else what `print` would."""
    if isinstance(result, list) and all(isinstance(part, dict) and str(part.get("type")) in part for part in result):
        kinds = {str(part.get("type")) for part in result}
        if kinds & {"image", "audio", "video"}:
            raise UserError("A tool or an environment returned an image, audio or video. Episodes take only text.")
        if kinds == {"text"}:
            result = "".join(str(part["text"]) for part in result)
    return str(result).encode(errors="replace").decode()  # A tokenizer fails on half of a surrogate pair.
