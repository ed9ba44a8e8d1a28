"""Records to generate from: a prompt alone, or a training record, whose last answer becomes the reference."""

from collections.abc import Mapping
from typing import Any

from libs.data.chat.conversation import AnswerTurn, Question, RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.messages import is_conversation, is_messages
from libs.data.chat.parsing.values import as_text, brief, json_list
from libs.data.chat.schemas import XLAM, find_prompt_key, is_xlam, open_record, parse_conversation, read_cell

_ANSWER_KEYS = ("completion", "response", "output", "answer", "ground_truth", "solution", "chosen")


def parse_question(
    record: Mapping[str, Any], account: Account, plain_text: bool, turn: AnswerTurn = "last"
) -> Question:
    fields, mapped = open_record(record, account)
    account.refuse_media(fields)
    lists = [key for key, value in fields.items() if is_conversation(json_list(value), account)]
    key = find_prompt_key(fields, mapped, account) or (lists[0] if len(lists) == 1 else None)
    if key is None:
        raise RecordError(
            f'it has no prompt: its keys are {brief(list(record))}. Use "prompt" or "messages", or name your own key '
            "with --columns prompt=KEY"
        )
    opening = fields[key] = json_list(fields[key]) if key in lists else fields[key]
    # An answer in another form, such as a list of test cases, still reaches the reward function as a column.
    answers = [name for name in _ANSWER_KEYS if name != key and _is_answer(fields.get(name), account)]
    if isinstance(opening, list) and is_conversation(opening[-1:], account):
        schema: tuple[str, ...] = (key,)
    elif is_xlam(fields):
        schema = XLAM
    else:
        schema = (key, answers[0] if answers else "")
    conversation = parse_conversation(fields, schema, mapped, account, needs_answer=False)

    # The reward functions get every key, so only a key that seems to belong in the prompt is worth a word.
    account.unused_keys = {name: text for name, text in account.unused_keys.items() if text or name[0] != "record"}
    call = conversation.first_call() if turn == "tool_call" else None
    messages = conversation.messages if call is None else conversation.messages[: call + 1]
    reference = messages.pop() if messages[-1]["role"] == "assistant" else None
    if not messages:
        raise RecordError("it has only an answer, and no prompt in front of it")
    if plain_text and not isinstance(opening, list) and (len(messages) > 1 or conversation.tools):
        raise RecordError("with --plain_text, its system prompt, history or tools would be lost")
    text = None if isinstance(opening, list) else messages[-1]["content"]
    return Question(messages, conversation.tools, reference, text)


def _is_answer(value: Any, account: Account) -> bool:
    value = read_cell(value, account)
    return (
        as_text(value) is not None or is_messages([value], account) or (is_messages(value, account) and not value[1:])
    )
