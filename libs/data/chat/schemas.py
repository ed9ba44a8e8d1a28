"""Recognising which schema a fine-tuning record is written in, and parsing it into one form.

For example, these two records give the same `Conversation`:

    {"instruction": "Add 1 and 1.", "output": "2"}
    {"conversations": [{"from": "human", "value": "Add 1 and 1."}, {"from": "gpt", "value": "2"}]}

A record may fit several schemas. `_choose` then takes the one that the user named, or asks.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from libs.data.chat.conversation import Conversation, Message, RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import MessageParser, Turn, ends_with_answer, is_conversation, is_messages
from libs.data.chat.parsing.token_ids import TRAINED_MASKS, parse_token_ids
from libs.data.chat.parsing.tools import ARROW_NULLS, CallParser, parse_tools, shows_arrow_nulls, without_arrow_nulls
from libs.data.chat.parsing.values import (
    as_list,
    as_switch,
    as_text,
    brief,
    decoded,
    json_list,
    plain_keys,
    repeats,
    texts_in,
)
from libs.data.forest import Branch

MAX_MESSAGES = 4096
"""Some templates have to render each turn with all the turns before it, which takes time in the square of this."""

ALL_MASKED = "have every assistant turn masked, and were left out"
ONLY_AN_ANSWER = "it has only an answer, and no prompt in front of it"
NO_LABELS = "have no token id that is marked as trained, and were left out"

_LIST_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("instruction", "prompt", "question", "problem", "query")
# The keys that each schema needs.
_SCHEMAS = (
    *((key,) for key in _LIST_KEYS),
    *product(["instruction"], ["output", "response"]),
    *product(["prompt"], ["completion", "response", "answer"]),
    *product(["question"], ["answer", "response"]),
)
_TEXT, _TOKEN_IDS, XLAM = ("text",), ("input_ids",), ("query", "answers")
_RECORD_FIELDS = {key for schema in _SCHEMAS for key in schema} | {
    *("text", "system", "history", "tools", "input", "context", "input_ids", "labels", "chosen", "rejected")
}
FIELDS = sorted(_RECORD_FIELDS | {"reasoning", "tool_calls", "arguments", "train", "mask", "role", "content"})
"""The names that `--columns FIELD=KEY` can map a user's own key to."""

_GEMINI_SYSTEM = ("systeminstruction", "system_instruction")
_SHORTEST_QUOTE = 20
"""A prompt may end with a shorter answer by chance, as a list of choices does."""


def parse_record(
    record: Mapping[str, Any], columns: Mapping[str, str], account: Account | None = None
) -> Conversation | Branch | str:
    """Returns a conversation, a sequence that is already tokenized, or plain text.

    `columns` maps fields to the user's own keys, in lower case. `account`, if given, is told which keys were not
    used, and has its `left_out` set if the record must not be trained.
    """
    account = account or Account(columns)
    fields, mapped = open_record(record, account)
    is_preference = fields.keys() >= {"chosen", "rejected"} and not mapped
    try:
        return _parse_fields(record, fields, mapped, account)
    except RecordError:
        if not is_preference:
            raise
    raise RecordError(
        'it is a preference pair, with "chosen" and "rejected" answers. Train on those with the dpo recipe: ladle run '
        "dpo. To fine-tune on the chosen answers alone, pass --columns completion=chosen, or --columns "
        'messages=chosen if "chosen" holds the whole conversation'
    )


def open_record(record: Mapping[str, Any], account: Account) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record's fields under Ladle's names, and those among them that `--columns` named."""
    columns, keys = account.columns, account.open(record)
    mapped = {field: keys[key] for field, key in columns.items() if field in _RECORD_FIELDS and key in keys}
    rest = {key: value for key, value in keys.items() if key not in {columns[field] for field in mapped}}
    account.unused("record", {key: rest[key] for key in rest if key in mapped})
    fields = rest | mapped
    switch = account.take_mapped_switch(fields)
    if switch is False:
        account.left_out = "are switched off by the key that --columns names, and were left out"
    account.has_mapped_switch = switch is not None
    if "chat_template_kwargs" in fields and not account.as_released:
        variables = decoded(fields.pop("chat_template_kwargs"), '"chat_template_kwargs"') or {}
        if not isinstance(variables, dict):
            raise RecordError(f'"chat_template_kwargs" must be an object, not {brief(variables)}')
        account.template_kwargs = {name: value for name, value in variables.items() if value is not None}
    return fields, mapped


def _parse_fields(
    record: Mapping[str, Any], fields: dict[str, Any], mapped: Mapping[str, Any], account: Account
) -> Conversation | Branch | str:
    schema = _find_schema(record, fields, mapped, account)
    account.refuse_media(fields)
    if schema == _TEXT:
        return _plain_text(fields, account, on_request="text" in mapped)
    if schema == _TOKEN_IDS:
        branch = parse_token_ids(fields)
        account.left_out = account.left_out or ("" if branch.trained.any() else NO_LABELS)
        account.unused("record", fields)
        return branch
    if not account.has_mapped_switch:
        _honour_label(fields, account)
    if schema[1:] or "completion" in mapped:
        _remove_finished_answer(fields, schema[0], [fields[(*schema, "completion")[1]]], account)
    return parse_conversation(fields, schema, mapped, account)


def _find_schema(
    record: Mapping[str, Any], fields: dict[str, Any], mapped: Mapping[str, Any], account: Account
) -> tuple[str, ...]:
    found = [schema for schema in _SCHEMAS if all(key in fields for key in schema)]
    if account.as_released:
        found = [schema for schema in found if schema != ("prompt", "answer")]
    elif mapped and not fields.keys() & _LIST_KEYS:  # A key that the user named goes with any key of the other kind.
        pairs = product(_TEXT_KEYS, ("completion", "output", "response", "answer"))
        found += [keys for keys in pairs if keys not in found and fields.keys() >= {*keys} and mapped.keys() & keys]
    if any(mapped.keys() & schema for schema in found):
        return _choose(found, fields, mapped, account)
    if "text" in mapped:
        return _TEXT
    if "input_ids" in fields:
        # Beside a text, ids alone may be left over from another tokenizer, and "labels" may be classes.
        ids = json_list(fields["input_ids"]) or []
        has_labels = any(len(json_list(fields.get(key)) or []) == len(ids) > 0 for key in ("labels", *TRAINED_MASKS))
        if has_labels or not (found or "text" in fields) or "input_ids" in mapped:
            return _TOKEN_IDS
    if found:
        return _choose(found, fields, mapped, account)

    lists = _conversation_keys(fields, account)
    if len(lists) == 1 and "rejected" not in lists[0]:
        return (lists[0],)
    if is_xlam(fields):
        return XLAM
    # A question whose answer is missing must not pass for plain text because the record has a "text" too.
    openings = {schema[0] for schema in _SCHEMAS} - {*account.ignored}
    if "text" in fields and not any(key.strip().lower() in openings for key in record):
        return _TEXT
    if lists:
        raise RecordError(
            f"it has lists of messages under {' and '.join(map(brief, lists))}, and Ladle cannot tell which to train "
            "on. Name it with --columns messages=KEY"
        )
    present = plain_keys(record)
    names = ", ".join(key if key.strip().lower() in present else f"{key} (null)" for key in record)
    raise RecordError(
        f"its keys ({names[:200]}) fit no schema. Use messages, conversations, instruction and output, "
        "prompt and completion, question and answer, text, or input_ids; or name your own keys with "
        "--columns prompt=KEY,completion=KEY"
    )


def find_prompt(fields: dict[str, Any], mapped: Mapping[str, Any], answers: list[Any], account: Account) -> str | None:
    """The field that holds the prompt for `answers`, which are elsewhere in the record. There may be none of those."""
    keys = [key for key in (*_LIST_KEYS, *_TEXT_KEYS) if key in fields]
    if not keys:
        lists = [key for key in _conversation_keys(fields, account) if "rejected" not in key]
        keys = ["input"] if "input" in fields else lists if len(lists) == 1 else []
    for key in keys:
        if account.from_table or key not in (*_TEXT_KEYS, "input"):
            fields[key] = read_cell(fields[key], account)
    if answers and not account.as_released:  # A conversation that has its own answer is the last resort.
        keys = [key for key in keys if key in (*mapped, "prompt") or not ends_with_answer(fields[key], account)] or keys
    if not keys:
        return None
    (key,) = _choose([(key,) for key in keys], fields, mapped, account, answers)
    _remove_finished_answer(fields, key, answers, account)
    return key


def _choose(
    readings: list[tuple[str, ...]],
    fields: Mapping[str, Any],
    mapped: Mapping[str, Any],
    account: Account,
    answers: Sequence[Any] = (),
) -> tuple[str, ...]:
    """One of the ways to read a record: the one that --columns names, or else the one with the key "prompt".

    Keys that only repeat the first reading are no second reading, and nor is an "answer" beside a worked solution.
    """
    if len(readings) == 1:
        return readings[0]
    most = max(len(mapped.keys() & keys) for keys in readings)
    first, *others = (keys for keys in readings if len(mapped.keys() & keys) == most)
    known = [fields[key] for key in first]
    rivals = [keys for keys in others if not all(key == "answer" or repeats(fields[key], known) for key in keys)]
    if not rivals or account.as_released:
        return first
    explicit = [keys for keys in (first, *rivals) if keys[0] == "prompt"]
    quotes = tuple(text.strip() for text in texts_in(answers) if len(text.strip()) >= _SHORTEST_QUOTE)
    if len(explicit) == 1 and not str(fields["prompt"]).rstrip().endswith(quotes):
        return explicit[0]
    flags = (
        ",".join(
            f"{name}={account.columns.get(key, key)}"
            for name, key in zip(["messages" if keys[0] in _LIST_KEYS else "prompt", "completion"], keys, strict=False)
        )
        for keys in (first, *rivals)
    )
    raise RecordError(f"it can be read in several ways, which differ. Pass --columns {' or --columns '.join(flags)}")


def _remove_finished_answer(fields: dict[str, Any], key: str, answers: list[Any], account: Account) -> None:
    """If the messages under `key` end with the assistant's turn, `answers` replace that turn.

    Only a "prompt" may end with the start of the answer, and then it must not give the answer away.
    """
    messages = read_cell(fields[key], account) if account.from_table or key in _LIST_KEYS else fields[key]
    if account.as_released or not (answers and ends_with_answer(messages, account)):
        return
    if is_messages(answers[0], account) and not ends_with_answer(answers[0][:1], account):
        return  # The answer starts with a tool's result, say, so the turn before it is context.
    said = " ".join(texts_in(messages[-1])).strip()
    if key != "prompt" or (not said.endswith(":") and any(text.strip() in said for text in texts_in(answers))):
        fields[key] = messages[:-1]
        account.remarks.append("have a finished answer at the end of their prompt, which was removed from it")
        if not fields[key]:
            raise RecordError(ONLY_AN_ANSWER)


def _conversation_keys(fields: Mapping[str, Any], account: Account) -> list[str]:
    return [key for key, value in fields.items() if is_conversation(json_list(value), account)]


def is_xlam(fields: Mapping[str, Any]) -> bool:
    calls = json_list(fields.get("answers")) if fields.keys() >= {"query", "tools"} else None
    return calls is not None and all(isinstance(item, dict) and "name" in item for item in calls)


def _honour_label(fields: dict[str, Any], account: Account) -> None:
    """KTO data marks a bad answer with false. A label of 0 is as often a class, so it only gets a warning."""
    for key in ("label", "kto_tag"):
        value = fields.get(key)
        if isinstance(value, bool | str) and (word := str(value).strip().lower()) in ("true", "false"):
            del fields[key]
            if word == "false":
                account.left_out = (
                    f'are labelled as bad answers ("{key}": false), and were left out; '
                    f"--ignore_keys {key} trains on them"
                )


def _plain_text(fields: dict[str, Any], account: Account, on_request: bool) -> str:
    if not on_request and fields.keys() >= {"relation", "h", "t"}:
        raise RecordError(
            "it is an OpenNRE relation record. The sft_llama_fsdp recipe reads those, from files that hold "
            "no other kind of record"
        )
    text = MessageParser(account, CallParser(account, [], False)).text(fields.pop("text"), "text")
    if not text.strip():
        raise RecordError('"text" is empty')
    account_for(fields, [text], {"answer": f"prompt={account.columns.get('text', 'text')},completion"}, account)
    return text


def parse_conversation(
    fields: dict[str, Any],
    schema: tuple[str, ...],
    mapped: Mapping[str, Any],
    account: Account,
    needs_answer: bool = True,
    other_answers: Sequence[Any] = (),
) -> Conversation:
    """`schema` is the key of a list of messages, or the keys of a prompt and of its answer."""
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
    if from_arrow and (cleaned := without_arrow_nulls(given_tools)) != given_tools:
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

    messages = [turn.message for turn in turns]
    if fields:
        missing = {name: name for name in ("system", "tools", "history")}
        missing["context"] = "system" if isinstance(opening, list) else context_field
        if schema[0] in _TEXT_KEYS:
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
    if not any(text.strip() for text in texts):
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
    if (
        isinstance(value, list)
        and sum(not (isinstance(item, dict) and "type" in plain_keys(item)) for item in value) > 1
    ):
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
