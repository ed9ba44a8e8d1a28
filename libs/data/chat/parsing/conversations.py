"""Builds the `Conversation` of a record, once it is known which keys hold its messages, or its prompt and answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from libs.data.chat.conversation import Conversation, Message, RecordError
from libs.data.chat.parsing.keys import IMAGE_KEYS, Account
from libs.data.chat.parsing.messages import MessageParser, Turn, is_messages, place_images
from libs.data.chat.parsing.tools import ARROW_NULLS, CallParser, parse_tools, shows_arrow_nulls, without_arrow_nulls
from libs.data.chat.parsing.values import as_list, as_switch, as_text, brief, json_list, plain_keys, repeats

MAX_MESSAGES = 4096
"""Some templates have to render each turn with all the turns before it, which takes time in the square of this."""

ALL_MASKED = "have every assistant turn masked, and were left out"

LIST_KEYS = ("messages", "conversations", "conversation")
TEXT_KEYS = ("instruction", "prompt", "question", "problem", "query")
XLAM = ("query", "answers")

_GEMINI_SYSTEM = ("systeminstruction", "system_instruction")


def parse_conversation(
    fields: dict[str, Any],
    schema: tuple[str, ...],
    mapped: Mapping[str, Any],
    account: Account,
    needs_answer: bool = True,
    other_answers: Sequence[Any] = (),
) -> Conversation:
    """`schema` is the key of a list of messages, or the keys of a prompt and of its answer."""
    if schema == ("completion",) and "completion" in mapped:
        raise RecordError(
            "it has no prompt for its completion, which is a list of messages. If that is the whole conversation, "
            f"pass --columns messages={account.columns['completion']}"
        )
    is_pair = len(schema) == 2
    context_field = "input" if "context" in fields else "context"
    opening = fields.pop(schema[0])
    opening = opening if is_pair else as_list(opening, schema[0])
    # A list of messages has its answer inside, unless the user names another key, such as "chosen".
    answer = fields.pop(schema[1], None) if is_pair else fields.pop("completion") if "completion" in mapped else None
    if account.from_table:  # Elsewhere, a string that spells a list of messages may really be the text.
        opening, answer = read_cell(opening, account), read_cell(answer, account)

    given_tools = account.take(fields, "", "tools", "functions")
    from_arrow = shows_arrow_nulls(opening if isinstance(opening, list) else [], given_tools)
    if from_arrow and (cleaned := without_arrow_nulls(given_tools, account.as_released)) != given_tools:
        given_tools = cleaned
        account.notes.append(ARROW_NULLS)
    tools = parse_tools(given_tools, flat_parameters=schema == XLAM)
    parser = MessageParser(account, CallParser(account, tools, from_arrow))

    turns = _parsed(_history(fields), parser) if is_pair or "history" in mapped else []
    turns += _prompt(opening, schema[0], fields, parser, account) if is_pair else _parsed(opening, parser)
    if schema == XLAM:
        turns += parser.parse({"role": "assistant", "content": "", "tool_calls": answer})
    elif answer is not None:
        first, *rest = _parsed(_answer(answer, schema[-1] if is_pair else "completion", account), parser)
        if needs_answer and first.trained and turns and is_start_of_answer(turns[-1].message, account):
            first.start_with(turns.pop().message["content"])
        turns += [first, *rest]
    if len(turns) > MAX_MESSAGES:
        raise RecordError(f"it has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}")
    answers = [turn for turn in turns if turn.message["role"] == "assistant"]
    if needs_answer and not answers:
        raise RecordError(
            "it has no assistant message, so there is nothing to train on. If another key holds the answer, "
            "pass --columns completion=KEY"
        )
    if account.columns and answers:
        parser.add_reasoning(answers[-1], account.take(fields, "reasoning"))
        parser.add_calls(answers[-1], account.take(fields, "tool_calls"))
    _add_system(turns, fields, parser, on_request="system" in mapped)
    if account.system and turns:
        if turns[0].message["role"] != "system":
            turns.insert(0, Turn({"role": "system", "content": account.system}))
        elif account.system != turns[0].message["content"]:
            account.notes.append("have a system prompt of their own, which they keep in place of --system")

    messages = [turn.message for turn in turns]
    if (marks := account.take_images(fields)) or parser.expects_images:
        place_images(messages, marks)
    if fields:
        missing = {name: name for name in ("system", "tools", "history")}
        missing["context"] = "system" if isinstance(opening, list) else context_field
        if schema[0] in TEXT_KEYS:
            missing["messages"] = "messages"
        if needs_answer and not other_answers:
            missing |= {"reasoning": "reasoning", "tool_calls": "tool_calls", "answer": "completion"}
        elif not needs_answer and schema[-1] in ("completion", "response", "output", "solution", "chosen"):
            missing["answer"] = "completion"  # Another key may be the better reference.
        account_for(fields, [messages, *other_answers], missing, account)
    trained = [index for index, turn in enumerate(turns) if turn.has_trained_piece]
    if needs_answer and not trained:
        account.left_out = account.left_out or ALL_MASKED
    elif needs_answer and trained[-1] < len(turns) - 1:
        account.remarks.append("end with messages that no trained answer follows, so the model never reads those")
    untrained = {index: turns[index].untrained for index in trained if turns[index].untrained}
    return Conversation(messages, trained, tools + parser.tools or None, untrained)


def is_start_of_answer(message: Message, account: Account) -> bool:
    """Whether the last message of a prompt is one that the model has to continue."""
    return message["role"] == "assistant" and "tool_calls" not in message and not account.as_released


def read_cell(value: Any, account: Account) -> Any:
    """The list of messages that `value` spells in JSON, or else `value`."""
    items = json_list(value)
    return items if is_messages(items, account) else value


def _parsed(messages: list[Any], parser: MessageParser) -> list[Turn]:
    return [turn for raw in messages for turn in parser.parse(raw)]


def _history(fields: dict[str, Any]) -> list[Any]:
    messages = []
    for item in as_list(fields.pop("history", None), "history"):
        if isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict):
            messages.append(item)
        else:
            raise RecordError('"history" must be a list of [question, answer] pairs, or of messages')
    return messages


def _prompt(value: Any, key: str, fields: dict[str, Any], parser: MessageParser, account: Account) -> list[Turn]:
    if is_messages(value, account):  # Assistant turns inside a prompt are context, and are not trained.
        return [Turn(turn.message) for turn in _parsed(value, parser)]
    texts = [parser.text(value, key)]
    for name in ("input", "context"):
        more = fields.pop(name, "")
        is_lines = isinstance(more, list) and all(isinstance(line, str) for line in more)
        texts.append("\n".join(more) if is_lines else parser.text(more, name))
    if not any(text.strip() for text in texts) and not any(map(fields.get, IMAGE_KEYS)):
        raise RecordError(f'"{key}" is empty')
    return [Turn({"role": "user", "content": "\n\n".join(text for text in texts if text.strip())})]


def _answer(value: Any, key: str, account: Account) -> list[Any]:
    """The answer as a list of messages."""
    if is_messages(value, account):
        return value
    if is_messages([value], account):
        return [value]
    if not isinstance(value, list) and as_text(value) is None:
        raise RecordError(f'"{key}" must be text or a list of text parts, not {brief(value)}')
    # Pieces of one answer say what type they are. A list without types is how QA data sets give alternatives.
    items = value if isinstance(value, list) else []
    if sum(not (isinstance(item, dict) and "type" in plain_keys(item)) for item in items) > 1:
        raise RecordError(
            f'"{key}" is a list of {len(value)} alternative answers, {brief(value)}. Keep one of them, or write '
            "one record for each"
        )
    return [{"role": "assistant", "content": value}]


def _add_system(turns: list[Turn], fields: dict[str, Any], parser: MessageParser, on_request: bool) -> None:
    key = next((key for key in ("system", *_GEMINI_SYSTEM) if key in fields), None)
    if key is None:
        return
    value, first = fields[key], turns[0].message
    if isinstance(value, dict) and "parts" in plain_keys(value):
        system = parser.parse({"role": "system"} | plain_keys(value))[-1].message["content"]
    elif key == "system":
        system = parser.text(value, key)
    else:
        return
    if system.strip() and first["role"] != "system":
        turns.insert(0, Turn({"role": "system", "content": system}))
    elif system.strip() and system.strip() not in first["content"]:
        if not on_request:
            return  # The conversation has its own system message, so this one is reported as unused.
        first["content"] = f"{system}\n\n{first['content']}"
    del fields[key]


def account_for(fields: dict[str, Any], used: list[Any], missing: Mapping[str, str], account: Account) -> None:
    """Reports the keys that are left. One that only repeats text that is `used` needs no advice."""
    account.unused("record", fields, missing)
    for key, value in fields.items():
        could_repeat = isinstance(value, str | list) and as_switch(value) is None and "history" not in key
        if account.unused_keys["record", key] and could_repeat and repeats(value, used):
            account.unused_keys["record", key] = ""
