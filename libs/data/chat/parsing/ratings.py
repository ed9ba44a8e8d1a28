"""Records that judge answers: a preference pair, one answer with a "label", or one answer with a "score".

    {"prompt": "Say hi.", "completion": "Hi!", "label": true}
    {"messages": [question, answer], "score": 4.5}

Without its verdict, a record is parsed as the pair or the fine-tuning record that it then is.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from libs.data.chat.conversation import Conversation, RecordError
from libs.data.chat.parsing.conversations import LIST_KEYS
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.pairs import SIDE_KEYS, parse_pair
from libs.data.chat.parsing.values import as_switch, brief
from libs.data.chat.schemas import parse_record

_KEYS = {"label": ("label", "kto_tag"), "score": ("score",)}
_VERDICTS = {
    **dict.fromkeys(["up", "thumbs_up", "👍", "positive", "desirable"], True),
    **dict.fromkeys(["down", "thumbs_down", "👎", "negative", "undesirable", "-1", "-1.0"], False),
}
_LARGEST = 1e18  # Its square still fits in float32.


def parse_rated(record: Mapping[str, Any], account: Account, plain_text: bool, takes_scores: bool) -> Any:
    """A `Pair`, what `parse_record` gives, or a plain (prompt, answer). Sets `account.form` and `account.value`."""
    keys, forms = account.open(record), ["label", "score"][: 1 + takes_scores]
    named = [form for form in forms if account.columns.get(form) in keys]
    if not named and keys.keys() & {*SIDE_KEYS["rejected"], account.columns.get("rejected")}:
        account.form, account.value = "pair", _number(keys.pop("margin", 0), "margin") if takes_scores else 0.0
        return parse_pair(keys, account, plain_text)
    if not (found := named or [form for form in forms if keys.keys() & _KEYS[form]]):
        wanted = '"label" or "score"' if takes_scores else '"label"'
        raise RecordError(
            f'it has no {wanted}, and no "rejected" answer; its keys are {brief(list(record))}. If another key has the '
            f"verdict, pass --columns {' or '.join(f'{form}=KEY' for form in forms)}"
        )
    account.form = form = found[0]
    given = account.take(keys, form, *_KEYS[form])
    for key in keys.keys() & {*_KEYS["label"], *_KEYS["score"]}:  # In fine-tuning, these would leave the record out.
        account.unused_keys["record", key] = ""
        del keys[key]
    if form == "score":
        account.value = _number(given, "score")
    elif (good := _VERDICTS.get(str(given).strip().lower(), as_switch(given))) is None:
        advice = ". To train on numbers, pass --columns score=KEY" * takes_scores
        raise RecordError(f"its label must be true or 1 (good), or false or 0 (bad), not {brief(given)}{advice}")
    else:
        account.value = float(good)
        account.remarks.append(f"are labelled {'good' if good else 'bad'}")

    example = parse_record(keys, account)
    if not isinstance(example, Conversation) or account.left_out:
        return example
    messages = example.messages
    prompts = (keys.get(account.columns.get(name, name)) for name in ("prompt", *LIST_KEYS))
    if plain_text and not any(isinstance(prompt, list) for prompt in prompts):
        if len(messages) > 2:
            raise RecordError("with --plain_text, a record can have only a prompt and an answer, both strings")
        return messages[0]["content"], messages[-1]["content"]
    # The verdict is on the answer to the last question. Earlier answers are its context.
    asked = max((at for at in range(example.trained[-1]) if messages[at]["role"] == "user"), default=0)
    return replace(example, trained=[at for at in example.trained if at >= asked])


def _number(value: Any, key: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) < _LARGEST:
            return number
    raise RecordError(f"its {key} must be a number under {_LARGEST:g}, not {brief(value)}")
