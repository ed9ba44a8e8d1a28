"""Preference records: a prompt with a "chosen" and a "rejected" answer.

    {"prompt": "Say hi.", "chosen": "Hi!", "rejected": "No."}              the prompt has a key of its own
    {"chosen": [question, answer], "rejected": [question, other answer]}   the prompt is what both start with

Each side is parsed as the fine-tuning record that it would be alone, so both take every form that those do.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from libs.data.chat.conversation import Conversation, Pair, RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import is_messages, role_of
from libs.data.chat.parsing.values import as_text, brief
from libs.data.chat.schemas import find_prompt_key, open_record, parse_conversation, read_cell

_SIDES = ("chosen", "rejected")


def parse_pair(record: Mapping[str, Any], account: Account, plain_text: bool) -> Pair:
    fields, mapped = open_record(record, account)
    if missing := [side for side in _SIDES if side not in fields]:
        raise RecordError(
            f'it has no "{missing[0]}" answer; its keys are {brief(list(record))}. If other keys hold the two answers, '
            "pass --columns chosen=KEY,rejected=KEY. For records with one answer, use the sft_llama_fsdp recipe"
        )
    account.refuse_media(fields)
    answers = {side: read_cell(fields.pop(side), account) for side in _SIDES}
    # A list that opens with a question holds the prompt. A "prompt" beside such lists only repeats that question.
    if all(is_messages(answer, account) and role_of(answer[0], account) != "assistant" for answer in answers.values()):
        return _split_conversations(answers, fields, mapped, account)

    key = find_prompt_key(fields, mapped, account)
    if key is None or (plain_text and not isinstance(fields[key], list)):
        return _plain_texts(as_text(fields.pop(key)) or "" if key else "", answers, fields, account)
    return Pair(*(parse_conversation(fields | {side: answers[side]}, (key, side), mapped, account) for side in _SIDES))


def _split_conversations(
    answers: dict[str, list[Any]], fields: dict[str, Any], mapped: Mapping[str, Any], account: Account
) -> Pair:
    """The prompt is every message that the two conversations share, except the last message of either."""
    chosen, rejected = answers.values()
    shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1], strict=False)))
    if not any(role_of(message, account) == "user" for message in chosen[:shared]):
        raise RecordError('"chosen" and "rejected" do not start with the same question, so they cannot be compared')
    fields["messages"] = chosen[:shared]  # Any "messages" that the record has is a copy of "chosen".
    sides: list[Conversation] = [
        parse_conversation(fields | {side: messages[shared:]}, ("messages", side), mapped, account)
        for side, messages in answers.items()
    ]
    return Pair(*sides)


def _plain_texts(prompt: str, answers: dict[str, Any], fields: dict[str, Any], account: Account) -> Pair:
    chosen, rejected = map(as_text, answers.values())
    if chosen is None or rejected is None:
        raise RecordError(
            'it has no prompt for its answers. Use the key "prompt", or name yours with --columns prompt=KEY'
            if not prompt
            else 'with --plain_text, "chosen" and "rejected" must be strings, as the prompt is'
        )
    account.unused("record", fields, {} if prompt else {"context": "prompt"})
    if not prompt:
        account.remarks.append("are two plain texts, whose common start is the prompt; no chat template is applied")
    return Pair((prompt, chosen), (prompt, rejected))
