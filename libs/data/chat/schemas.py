"""Recognising which schema a fine-tuning record is written in, and parsing it into one form.

For example, these two records give the same `Conversation`:

    {"instruction": "Add 1 and 1.", "output": "2"}
    {"conversations": [{"from": "human", "value": "Add 1 and 1."}, {"from": "gpt", "value": "2"}]}

A record may fit several schemas. `_choose` then takes the one that the user named, or asks.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from libs.data.chat.conversation import Conversation, RecordError
from libs.data.chat.parsing.conversations import LIST_KEYS, TEXT_KEYS, XLAM, account_for, parse_conversation, read_cell
from libs.data.chat.parsing.generated import is_generated, open_generated
from libs.data.chat.parsing.keys import IMAGE_KEYS, Account
from libs.data.chat.parsing.messages import MessageParser, ends_with_answer, is_conversation, is_messages
from libs.data.chat.parsing.token_ids import TRAINED_MASKS, parse_token_ids
from libs.data.chat.parsing.tools import CallParser
from libs.data.chat.parsing.values import brief, decoded, json_list, plain_keys, repeats, texts_in
from libs.data.forest import Branch

ONLY_AN_ANSWER = "it has only an answer, and no prompt in front of it"
NO_LABELS = "have no token id that is marked as trained, and were left out"

# The keys that each schema needs.
_SCHEMAS = (
    *((key,) for key in LIST_KEYS),
    *product(["instruction"], ["output", "response"]),
    *product(["prompt"], ["completion", "response", "answer"]),
    *product(["question"], ["answer", "response"]),
)
_TEXT, _TOKEN_IDS = ("text",), ("input_ids",)
_RECORD_FIELDS = {key for schema in _SCHEMAS for key in schema} | {
    *("text", "system", "history", "tools", "input", "context", "input_ids", "labels", "chosen", "rejected"),
    *IMAGE_KEYS,
}
FIELDS = sorted(_RECORD_FIELDS | {"reasoning", "tool_calls", "arguments", "train", "mask", "role", "content"})
"""The names that `--columns FIELD=KEY` can map a user's own key to."""

_SHORTEST_QUOTE = 20
"""A prompt may end with a shorter answer by chance, as a list of choices does."""


def parse_record(record: Mapping[str, Any], account: Account) -> Conversation | Branch | str:
    """Returns a conversation, a sequence that is already tokenized, or plain text.

    `account` is told which keys were not used, and has its `left_out` set if the record must not be trained.
    """
    if is_generated(record) and not account.as_released:
        record = open_generated(record, account) or {}
    if account.left_out:
        return ""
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
    mapped = {field: value for field, value in mapped.items() if field not in IMAGE_KEYS}  # They choose no schema.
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
    account.refuse_media(fields, but_images=True)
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
    elif mapped and not fields.keys() & LIST_KEYS:  # A key that the user named goes with any key of the other kind.
        pairs = product(TEXT_KEYS, ("completion", "output", "response", "answer"))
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
    keys = [key for key in (*LIST_KEYS, *TEXT_KEYS) if key in fields]
    if not keys:
        lists = [key for key in _conversation_keys(fields, account) if "rejected" not in key]
        keys = ["input"] if "input" in fields else lists if len(lists) == 1 else []
    for key in keys:
        if account.from_table or key not in (*TEXT_KEYS, "input"):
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
            for name, key in zip(["messages" if keys[0] in LIST_KEYS else "prompt", "completion"], keys, strict=False)
        )
        for keys in (first, *rivals)
    )
    raise RecordError(f"it can be read in several ways, which differ. Pass --columns {' or --columns '.join(flags)}")


def _remove_finished_answer(fields: dict[str, Any], key: str, answers: list[Any], account: Account) -> None:
    """If the messages under `key` end with the assistant's turn, `answers` replace that turn.

    Only a "prompt" may end with the start of the answer, and then it must not give the answer away.
    """
    messages = read_cell(fields[key], account) if account.from_table or key in LIST_KEYS else fields[key]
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
