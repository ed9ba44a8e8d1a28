"""Records to generate from: a prompt alone, or a training record, whose last answer becomes the reference."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from libs.data.chat.conversation import AnswerTurn, Question, RecordError
from libs.data.chat.parsing.conversations import XLAM, is_start_of_answer, parse_conversation, read_cell
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import ends_with_answer, is_messages
from libs.data.chat.parsing.values import as_text, brief
from libs.data.chat.schemas import ONLY_AN_ANSWER, find_prompt, is_xlam, open_record

_VERL_ANSWER = "reward_model.ground_truth"
_ANSWER_KEYS = ("completion", "response", "output", "answer", "ground_truth", "solution", "chosen")
_GOLD_KEYS = ("answer", "ground_truth", _VERL_ANSWER)  # Beside these, a "response" is some model's attempt.


def parse_question(
    record: Mapping[str, Any], account: Account, plain_text: bool, turn: AnswerTurn = "last", optional: bool = False
) -> Question:
    fields, mapped = open_record(record, account)
    account.refuse_media(fields, but_images=True)
    account.unnest(fields, _VERL_ANSWER)
    preferred = [] if account.as_released else [*(key for key in _ANSWER_KEYS if key in mapped), *_GOLD_KEYS]
    # An answer in another form, such as a list of test cases, still reaches the reward function as a column.
    answer_key = next((name for name in (*preferred, *_ANSWER_KEYS) if _is_answer(fields.get(name), account)), "")
    answers = [fields[answer_key]] if answer_key and (turn == "last" or "prompt" in fields) else []
    if (key := find_prompt(fields, mapped, answers, account)) is None:
        if optional:  # The tokens stand for the record, which the validation split and the fingerprint go by.
            digest = hashlib.sha256(json.dumps(record, default=str).encode()).hexdigest()[:12]
            answer = as_text(fields.get(answer_key))
            given = {"role": "assistant", "content": answer} if answer else None
            return Question([{"role": "user", "content": digest}], None, given, None, is_blank=True)
        raise RecordError(
            f'it has no prompt: its keys are {brief(list(record))}. Use "prompt" or "messages", or name your own key '
            "with --columns prompt=KEY"
        )
    opening = fields[key]
    may_continue = key == "prompt" and not account.as_released and bool(answers or key not in mapped)
    if ends_with_answer(opening, account) and not (answers and not account.as_released):
        schema: tuple[str, ...] = (key,)
    else:
        schema = XLAM if is_xlam(fields) else (key, answer_key)
    conversation = parse_conversation(fields, schema, mapped, account, needs_answer=False)

    call = conversation.first_call() if turn == "tool_call" else None
    messages = conversation.messages if call is None else conversation.messages[: call + 1]
    has_no_answer = may_continue and not answers and schema == (key,) and is_start_of_answer(messages[-1], account)
    reference = messages.pop() if messages[-1]["role"] == "assistant" and not has_no_answer else None
    continues = may_continue and bool(messages) and is_start_of_answer(messages[-1], account)
    if len(messages) <= continues:
        raise RecordError(ONLY_AN_ANSWER)
    if has_no_answer:
        account.notes.append(
            "end with the assistant's words, which the model has to continue. If those are the answer, pass "
            "--columns messages=prompt"
        )
    if plain_text and not isinstance(opening, list) and (len(messages) > 1 or conversation.tools):
        raise RecordError("with --plain_text, its system prompt, history or tools would be lost")
    text = None if isinstance(opening, list) else messages[-1]["content"]
    return Question(messages, conversation.tools, reference, text, continues)


def _is_answer(value: Any, account: Account) -> bool:
    value = read_cell(value, account)
    if (text := as_text(value)) is not None:
        return bool(text.strip()) or account.as_released  # An empty cell is no answer.
    return is_messages([value], account) or (is_messages(value, account) and not value[1:])
