"""Runs a chat template, after learning its habits from a few made-up conversations.

A template does not declare which token ends a turn, where it expects reasoning, or whether it renders tool calls.
Each of these is found by rendering messages that hold marker text, and looking for the markers in the result.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from libs.data.chat.conversation import IMAGE_MARK, JsonText, Message, RecordError, image_keys
from libs.data.chat.rendering.probes import ANSWER, CALLER, REASONING, RESULT, TAG, TOOLS, USER, shared_start
from libs.data.chat.rendering.reasoning import ReasoningFormat
from libs.data.images.processor import Images, images_of
from libs.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Header(NamedTuple):
    """How the text between a question and its answer differs between the generation prompt and a finished turn.

    GLM-4.7's prompt ends with `<|assistant|><think>`, but its finished turn starts with `<|assistant|></think>`.
    """

    prompt_only: str
    """What only the generation prompt ends with: `<think>` in the example."""
    turn_only: str
    """What only the finished turn has in front of the answer: `</think>` in the example."""
    length: int
    """The number of characters between the question and the answer in the finished turn."""


class Renderer:
    """Renders conversations with the template that is set on `tokenizer`. `name` is how messages refer to it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", name: str, kwargs: Mapping[str, Any]) -> None:
        self.tokenizer, self.name, self.kwargs = tokenizer, name, kwargs
        self.added_ids = frozenset(tokenizer.added_tokens_decoder)
        self.images = images_of(tokenizer)
        self._arguments_as_text = self._content_as_null = self._content_as_parts = False
        if self.images and ANSWER["content"] not in self.try_render([USER, ANSWER]):
            self._content_as_parts = True  # Some multimodal templates read only lists of parts.
        answer_tail = self._text_after_answer()
        self.renders_calls = self._choose_call_form()
        self.reasoning = ReasoningFormat.find(lambda message: self.try_render([USER, message]))
        self._stop_after_answer = self._stop_after_call = ""
        self.stop_token, self.after_stop = self._find_stop(answer_tail)

    def render(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None, prompt: bool = False
    ) -> str:
        """The conversation as text. With `prompt`, the text ends with the header of the assistant's next turn.

        Reasoning, tool calls and tool results are first put in the form that this template expects.
        """
        text = self._apply([self._adapt(message) for message in messages], tools, prompt)
        if not (keys := image_keys(messages)):
            return text
        if self.images is None:
            raise RecordError("it has an image, and this model reads text only")
        first, *rest = text.split(self.images.placeholder)
        if len(rest) != len(keys):
            raise RecordError(
                f"it has {len(keys)} image(s), but the {self.name} and its text have {self.images.placeholder} "
                f"{len(rest)} time(s). If the template leaves images out, give the processor's as --chat_template"
            )
        return first + "".join(self.images.text(key) + after for key, after in zip(keys, rest, strict=True))

    def keyed(self, ids: Any, messages: Sequence[Message]) -> Any:
        """`ids`, of a text that `messages` were rendered to, with each image's key as the id of its tokens."""
        keys = image_keys(messages)
        return self.images.keyed(ids, keys) if self.images and keys else ids

    def prompt_ids(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> list[int]:
        """The ids that the model continues with its next turn."""
        return list(map(int, self.keyed(self.ids_of(self.render(messages, tools, prompt=True)), messages)))

    @cached_property
    def turn_endings(self) -> tuple[str, ...]:
        """The token that ends an answer, then the one that ends a tool call if that is another.

        Most templates end both kinds of turn with the same token. GLM's and gpt-oss's do not.
        """
        tokens = [self.stop_token] if self.stop_token else []
        if tokens and self.renders_calls:
            tail = self.try_render([USER, CALLER], TOOLS).rpartition("marker_argument")[2] + self._stop_after_call
            added = self._added_tokens(tail)
            if added and self.stop_token not in added and tail.rstrip().endswith(added[-1]):
                # A token that also stands between two calls would stop generation after the first.
                two_calls = self.try_render([USER, CALLER | {"tool_calls": CALLER["tool_calls"] * 2}], TOOLS)
                between_calls = two_calls.partition("marker_argument")[2].rpartition("marker_argument")[0]
                if added[-1] not in between_calls:
                    tokens.append(added[-1])
        return tuple(tokens)

    @cached_property
    def shared_endings(self) -> tuple[str, ...]:
        """The endings after which a turn always shares its token sequence with the later turns, if the texts agree."""
        return self.turn_endings if self._stop_after_call else self.turn_endings[:1]

    @cached_property
    def renders_results(self) -> bool:
        return RESULT["content"] in self.try_render([USER, CALLER, RESULT, ANSWER], TOOLS)

    @cached_property
    def header(self) -> Header:
        in_prompt = self.try_render([USER], prompt=True).rpartition(USER["content"])[2]
        in_turn = self.try_render([USER, ANSWER]).rpartition(USER["content"])[2].partition(ANSWER["content"])[0]
        shared = shared_start(in_prompt, in_turn)
        return Header(in_prompt[shared:], in_turn[shared:], len(in_turn))

    def missing_stop(self, messages: Sequence[Message]) -> str:
        """The stop token to add to a rendered turn, if the template only writes it when the next message begins.

        `messages` is the assistant's turn, followed by the next message if there is one.
        """
        awaits_result = "tool_calls" in messages[0] or messages[-1]["role"] == "tool"
        return self._stop_after_call if awaits_result else self._stop_after_answer

    def unwrap_result(self, content: str) -> str:
        """A tool result without the tags that the template is going to write around it, such as <tool_response>."""
        opener, closer = self._result_tags
        stripped = content.strip()
        if opener and stripped.startswith(opener) and stripped.endswith(closer):
            return stripped[len(opener) : -len(closer)].strip("\n")
        return content

    @cached_property
    def _result_tags(self) -> tuple[str, str]:
        text = self.try_render([USER, CALLER, RESULT, ANSWER], TOOLS)
        tags = re.search(rf"({TAG})\s*{RESULT['content']}\s*({TAG})", text)
        return (tags[1], tags[2]) if tags else ("", "")

    @cached_property
    def _writes_results_as_json(self) -> bool:
        """Whether the template applies `tojson` to a tool result, and so would quote JSON text a second time."""
        rows = [{"text": RESULT["content"]}]
        as_text, as_object = (
            self.try_render([USER, CALLER, RESULT | {"content": content}, ANSWER], TOOLS)
            for content in (json.dumps(rows), rows)
        )
        return json.dumps(rows) not in as_text and json.dumps(rows) in as_object

    def _text_after_answer(self) -> str:
        """What the template writes after the last answer. A template that cannot render an answer is refused."""
        try:
            text = self._apply([USER, ANSWER])
        except RecordError as error:
            raise UserError(f"A question and its answer cannot be rendered: {error}.") from None
        if USER["content"] not in text or ANSWER["content"] not in text:
            raise UserError(f"The {self.name} leaves out the messages. Pass a Jinja template with --chat_template.")
        return text.rpartition(ANSWER["content"])[2]

    def _find_stop(self, tail: str) -> tuple[str, str]:
        """The token that ends an answer, if any, and the text that the template writes after that token."""
        between_turns = self.try_render([USER, ANSWER, USER], prompt=True).partition(ANSWER["content"])[2]
        added = self._added_tokens(tail)
        if not added:
            if unknown := re.search(r"<[^<>\s]+>", tail):
                raise UserError(
                    f"The {self.name} ends a turn with {unknown[0]}, which is not one of this model's "
                    "tokens, so the model would not learn to stop. Use --chat_template esft, or a "
                    "template that ends turns with eos_token."
                )
            return self._find_next_role_stop(tail, between_turns), ""
        # Some templates add eos_token after the last turn only. There it ends the whole text, not the turn.
        eos = self.tokenizer.eos_token
        if eos in added and eos in between_turns:
            return eos, tail.partition(eos)[2]
        # A token that also stands between the reasoning and the answer would stop generation too early.
        reasoned = self.try_render([USER, self.reasoning.place(ANSWER | {"reasoning_content": REASONING})])
        inside_turn = reasoned.partition(REASONING)[2].partition(ANSWER["content"])[0]
        stop = next((token for token in added if token not in inside_turn), added[0])
        return stop, tail.partition(stop)[2]

    def _find_next_role_stop(self, tail: str, between_turns: str) -> str:
        """GLM's templates write nothing after a turn: the model stops by writing <|user|> or <|observation|>."""

        def opening_of_next(alone: str, continued: str) -> str:
            rest = continued[len(alone) :] if continued.startswith(alone) else ""
            token = next(iter(self._added_tokens(rest)), "")
            return "".join(rest.partition(token)[:2]) if token and rest.lstrip().startswith(token) else ""

        self._stop_after_answer = opening_of_next(tail, between_turns)
        if self._stop_after_answer:
            call = self.try_render([USER, CALLER], TOOLS).rpartition("marker_argument")[2]
            answered = self.try_render([USER, CALLER, RESULT], TOOLS).rpartition("marker_argument")[2]
            self._stop_after_call = opening_of_next(call, answered) or self._stop_after_answer
        return self._stop_after_answer.lstrip()

    def _choose_call_form(self) -> bool:
        """Finds the form of tool call that this template expects, and returns whether there is one.

        Some templates want the arguments as an object and others as a JSON string. Given the wrong form, they
        fail, quote the JSON a second time, or print a Python dict.
        """
        for self._arguments_as_text in (False, True):
            for self._content_as_null in (False, True):
                text = self.try_render([USER, CALLER], TOOLS)
                if "marker_argument" in text and not re.search(r"""{'query': 'marker|\\"marker_argument""", text):
                    return True
        return False

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "assistant":
            return self._in_call_form(self.reasoning.place(message))
        if isinstance(message.get("content"), JsonText) and self._writes_results_as_json:
            return message | {"content": json.loads(message["content"])}
        if message["role"] == "tool" and isinstance(message.get("content"), str):
            return message | {"content": self.unwrap_result(message["content"])}
        return message

    def _in_call_form(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if self._content_as_null and not message["content"]:
            message = message | {"content": None}
        if self._arguments_as_text:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message

    def _apply(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        if self.images:
            messages = [in_parts(each) if self._content_as_parts or image_keys([each]) else each for each in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.kwargs
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RecordError(f"the {self.name} fails on it: {error}") from None

    def try_render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """Renders made-up messages. A template that rejects them gives an empty string."""
        try:
            return self._apply([self._in_call_form(message) for message in messages], tools, prompt)
        except RecordError:
            return ""

    def ids_of(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _added_tokens(self, text: str) -> list[str]:
        """The tokenizer's added tokens in `text`, in order, without those that are only whitespace."""
        added = [self.tokenizer.convert_ids_to_tokens(id_) for id_ in self.ids_of(text) if id_ in self.added_ids]
        return [token for token in added if token.strip() and token in text]


def in_parts(message: Message, images: Images | None = None) -> Message:
    """`message` with a list of parts as its content. With `images`, each image's part names its file."""

    def image(key: str) -> dict[str, str]:
        return {"type": "image"} | ({"path": str(images.known[int(key, 16)].source)} if images else {})

    if not isinstance(message.get("content"), str):
        return message
    pieces = IMAGE_MARK.split(message["content"])  # Texts, with a key between each two.
    parts = [image(text) if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces)]
    return message | {"content": [part for part in parts if part.get("text") != ""] or parts}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
