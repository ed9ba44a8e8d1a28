"""Recognising which schema a fine-tuning record is written in, and parsing it into one form.

For example, these two records give the same `Conversation`:

    {"instruction": "Add 1 and 1.", "output": "2"}
    {"conversations": [{"from": "human", "value": "Add 1 and 1."}, {"from": "gpt", "value": "2"}]}
"""

from collections.abc import Mapping
from typing import Any

from libs.data.chat.conversation import Conversation, RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import MessageParser, Turn, is_conversation, is_messages
from libs.data.chat.parsing.token_ids import TRAINED_MASKS, parse_token_ids
from libs.data.chat.parsing.tools import ARROW_NULLS, CallParser, parse_tools, shows_arrow_nulls, without_arrow_nulls
from libs.data.chat.parsing.values import as_list, as_switch, as_text, brief, json_list, plain_keys
from libs.data.forest import Branch

MAX_MESSAGES = 4096
"""Some templates have to render each turn with all the turns before it, which takes time in the square of this."""

ALL_MASKED = "have every assistant turn masked, and were left out"
NO_LABELS = "have no token id that is marked as trained, and were left out"

# The keys that each schema needs. A record that fits several is read by the first.
_SCHEMAS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("text",),
)
_TEXT, _TOKEN_IDS, XLAM = ("text",), ("input_ids",), ("query", "answers")
_RECORD_FIELDS = {key for schema in _SCHEMAS for key in schema} | {
    *("system", "history", "tools", "input", "context", "input_ids", "labels", "chosen", "rejected")
}
FIELDS = sorted(_RECORD_FIELDS | {"reasoning", "tool_calls", "arguments", "train", "mask", "role", "content"})
"""The names that `--columns FIELD=KEY` can map a user's own key to."""

_OPENING_KEYS = {schema[0] for schema in _SCHEMAS} - {"text"}
_PROMPT_KEYS = (*dict.fromkeys(schema[0] for schema in _SCHEMAS[:-1]), "problem", "query", "input")
_GEMINI_SYSTEM = ("systeminstruction", "system_instruction")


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
    return fields, mapped


def _parse_fields(
    record: Mapping[str, Any], fields: dict[str, Any], mapped: Mapping[str, Any], account: Account
) -> Conversation | Branch | str:
    schema = _find_schema(record, fields, mapped, account)
    account.refuse_media(fields)

    example: Conversation | Branch | str
    if schema == _TEXT:
        example = _plain_text(fields, account, on_request="text" in mapped)
    elif schema == _TOKEN_IDS:
        example = parse_token_ids(fields)
        account.left_out = account.left_out or ("" if example.trained.any() else NO_LABELS)
        account.unused("record", fields)
    else:
        if not account.has_mapped_switch:
            _honour_label(fields, account)
        example = parse_conversation(fields, schema, mapped, account)
    return example


def _find_schema(
    record: Mapping[str, Any], fields: dict[str, Any], mapped: Mapping[str, Any], account: Account
) -> tuple[str, ...]:
    found = [schema for schema in _SCHEMAS if all(key in fields for key in schema)]
    best = max(found, key=lambda keys: len(mapped.keys() & keys), default=None)
    if best and mapped.keys() & best:
        return best
    if "input_ids" in fields:
        # Beside a text, ids alone may be left over from another tokenizer, and "labels" may be classes.
        ids = json_list(fields["input_ids"]) or []
        has_labels = any(len(json_list(fields.get(key)) or []) == len(ids) > 0 for key in ("labels", *TRAINED_MASKS))
        if has_labels or not best or "input_ids" in mapped:
            return _TOKEN_IDS
    if best and best != _TEXT:
        return best

    lists = [key for key, value in fields.items() if is_conversation(json_list(value), account)]
    if len(lists) == 1 and "rejected" not in lists[0]:
        return (lists[0],)
    if is_xlam(fields):
        return XLAM
    # A question whose answer is missing must not pass for plain text because the record has a "text" too.
    if best and not any(key.strip().lower() in _OPENING_KEYS - {*account.ignored} for key in record):
        return best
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


def find_prompt_key(fields: dict[str, Any], mapped: Mapping[str, Any], account: Account) -> str | None:
    """The field that holds the prompt of a record whose answers are elsewhere. If it spells messages, they are read."""
    key = max((key for key in _PROMPT_KEYS if key in fields), key=lambda key: key in mapped, default=None)
    if key and (account.from_table or (key,) in _SCHEMAS):
        fields[key] = read_cell(fields[key], account)
    return key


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
    _account_for(fields, [text], {"answer": f"prompt={account.columns.get('text', 'text')},completion"}, account)
    return text


def parse_conversation(
    fields: dict[str, Any],
    schema: tuple[str, ...],
    mapped: Mapping[str, Any],
    account: Account,
    needs_answer: bool = True,
) -> Conversation:
    """`schema` is the key of a list of messages, or the keys of a prompt and of its answer."""
    is_pair = len(schema) == 2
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
        account.note(ARROW_NULLS)
    tools = parse_tools(given_tools, flat_parameters=schema == XLAM)
    parser = MessageParser(account, CallParser(account, tools, from_arrow))

    turns = _parsed(_history(fields), parser) if is_pair or "history" in mapped else []
    turns += _prompt(opening, schema[0], fields, parser, account) if is_pair else _parsed(opening, parser)
    if schema == XLAM:
        turns += parser.parse({"role": "assistant", "content": "", "tool_calls": answer})
    elif answer is not None:
        turns += _parsed(_answer(answer, schema[-1] if is_pair else "completion", account), parser)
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
        missing = {name: name for name in ("system", "reasoning", "tool_calls", "tools", "history")}
        if needs_answer and schema[-1] not in ("chosen", "rejected"):
            missing["answer"] = schema[1] if is_pair else "completion"
        missing["context"] = ("input" if "context" in mapped else "context") if is_pair else "system"
        texts = [message.get(key) or "" for message in messages for key in ("content", "reasoning_content")]
        _account_for(fields, texts, missing, account)
    trained = [index for index, turn in enumerate(turns) if turn.has_trained_piece]
    if needs_answer and not trained:
        account.left_out = account.left_out or ALL_MASKED
    elif needs_answer and trained[-1] < len(turns) - 1:
        account.remarks.append("end with messages that no trained answer follows, so the model never reads those")
    untrained = {index: turns[index].untrained for index in trained if turns[index].untrained}
    return Conversation(messages, trained, tools + parser.tools or None, untrained)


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


def _account_for(fields: dict[str, Any], texts: list[str], missing: Mapping[str, str], account: Account) -> None:
    """Reports the keys that are left. One that only repeats some of the example's `texts` needs no advice."""
    account.unused("record", fields, missing)
    for key, value in fields.items():
        if account.unused_keys["record", key] and isinstance(value, str) and as_switch(value) is None:
            is_repeat = any(value.strip() in text for text in texts)
            account.unused_keys["record", key] = "" if is_repeat else account.unused_keys["record", key]
