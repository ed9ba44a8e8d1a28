"""Preference records: a prompt with a "chosen" and a "rejected" answer.

    {"prompt": "Say hi.", "chosen": "Hi!", "rejected": "No."}              the prompt has a key of its own
    {"chosen": [question, answer], "rejected": [question, other answer]}   the prompt is what both start with
    {"messages": [question, answer], "rejected_response": "No."}           as ms-swift writes them

Each side is parsed as the fine-tuning record that it would be alone, so both take every form that those do.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from libs.data.chat.conversation import NO_PAIR_PROMPT, Pair, RecordError
from libs.data.chat.parsing.conversations import account_for, parse_conversation, read_cell
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import ends_with_answer, is_messages, role_of
from libs.data.chat.parsing.values import as_text, brief
from libs.data.chat.schemas import find_prompt, open_record

SIDE_KEYS = {
    "chosen": ("chosen", "chosen_response", "response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
}
_SHARED = "the shared messages"


def parse_pair(record: Mapping[str, Any], account: Account, plain_text: bool) -> Pair:
    fields, mapped = open_record(record, account)
    account.refuse_media(fields, but_images=True)
    answers = {side: read_cell(account.take(fields, "", *keys), account) for side, keys in SIDE_KEYS.items()}
    if answers["chosen"] is None and ends_with_answer(messages := read_cell(fields.get("messages"), account), account):
        is_whole = _opens_with_question(answers["rejected"], account)
        fields["messages"], answers["chosen"] = messages[:-1], messages if is_whole else messages[-1:]
    if missing := [side for side, answer in answers.items() if answer is None]:
        raise RecordError(
            f'it has no "{missing[0]}" answer; its keys are {brief(list(record))}. If other keys hold the two answers, '
            "pass --columns chosen=KEY,rejected=KEY. For single answers, use --loss kto if they have a label, and "
            "otherwise the sft_llama_fsdp recipe"
        )
    _compare_ratings(fields, account)
    both = list(answers.values())
    # A list that opens with a question holds the prompt. A "prompt" beside such lists only repeats that question.
    if all(_opens_with_question(answer, account) for answer in both):
        shared = _shared_messages(both[0], both[1], account)
        fields[_SHARED], answers = both[0][:shared], {side: answer[shared:] for side, answer in answers.items()}
        key: str | None = _SHARED
    else:
        key = find_prompt(fields, mapped, both, account)
    if key is None or (plain_text and not isinstance(fields[key], list)):
        return _plain_texts(as_text(fields.pop(key)) or "" if key else "", both, fields, account)
    sides = (
        parse_conversation(fields | {side: answer}, (key, side), mapped, account, other_answers=both)
        for side, answer in answers.items()
    )
    return Pair(*sides)


def _opens_with_question(answer: Any, account: Account) -> bool:
    return is_messages(answer, account) and role_of(answer[0], account) != "assistant"


def _shared_messages(chosen: list[Any], rejected: list[Any], account: Account) -> int:
    """The prompt is every message that the two conversations share, except the last message of either."""
    shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1], strict=False)))
    if not any(role_of(message, account) == "user" for message in chosen[:shared]):
        raise RecordError('"chosen" and "rejected" do not start with the same question, so they cannot be compared')
    return shared


def _compare_ratings(fields: dict[str, Any], account: Account) -> None:
    """Keys such as "score_chosen" and "score_rejected" are unused, and matter only if they contradict the pair."""
    for key in [key for key in fields if "chosen" in key and key.replace("chosen", "rejected") in fields]:
        other = key.replace("chosen", "rejected")
        account.unused_keys |= {("record", key): "", ("record", other): ""}
        ours, theirs = fields.pop(key), fields.pop(other)
        with suppress(TypeError, ValueError):
            if any(word in key for word in ("score", "rating", "reward")) and float(ours) < float(theirs):
                account.notes.append(f"rate the rejected answer above the chosen one, in {brief([key, other])}")


def _plain_texts(prompt: str, answers: list[Any], fields: dict[str, Any], account: Account) -> Pair:
    chosen, rejected = map(as_text, answers)
    if not prompt and (chosen is None or rejected is None or (chosen[:1] != rejected[:1] and not account.as_released)):
        raise RecordError(NO_PAIR_PROMPT)
    if chosen is None or rejected is None:
        raise RecordError('with --plain_text, "chosen" and "rejected" must be strings, as the prompt is')
    if not prompt:
        account.remarks.append("are two plain texts, whose common start is the prompt; no chat template is applied")
    elif not account.as_released:
        more = [fields.pop(key) for key in ("input", "context") if isinstance(fields.get(key), str)]
        prompt = "\n\n".join([prompt, *filter(str.strip, more)])
    account_for(fields, [prompt, chosen, rejected], {"context": "context" if prompt else "prompt"}, account)
    return Pair((prompt, chosen), (prompt, rejected))
