"""The rows that `ladle generate` writes, as training data. An answer is trained in the context that it was given in."""

from collections.abc import Mapping
from typing import Any

from libs.data.chat.conversation import RecordError
from libs.data.chat.parsing.keys import Account
from libs.data.chat.parsing.values import json_list

_ROW_KEYS = {"record", "completions", "stopped", "new_tokens"}


def is_generated(record: Mapping[str, Any]) -> bool:
    return all(record.get(key) is not None for key in _ROW_KEYS)


def training_record(row: Mapping[str, Any], answer: Any, key: str = "completion") -> dict[str, Any]:
    """The record that trains `answer`, a text or a message, after the row's prompt. Earlier turns are not trained."""
    if isinstance(answer, Mapping) and "messages" in answer:  # An episode's conversation.
        return {key: row[key] for key in ("chat_template_kwargs",) if row.get(key)} | dict(answer)
    if row.get("plain_text"):
        return {"text": f"{row['prompt']}{answer}"}
    context = {name: row[name] for name in ("tools", "chat_template_kwargs") if row.get(name)}
    return {"prompt": row.get("messages") or row.get("prompt"), key: answer} | context


def answers_of(row: Mapping[str, Any], side: str = "") -> list[Any]:
    """Each sample's conversations if it is an episode, its message if that has reasoning or tool calls, or else its
    text. None if the sample was cut off."""
    episodes, answers, stopped = (json_list(row.get(side + key)) for key in ("episodes", "answers", "stopped"))
    answers = episodes or answers or json_list(row.get(side + "completions"))
    if answers is None or stopped is None or len(answers) != len(stopped):
        raise RecordError(f'"{side}completions" and "{side}stopped" must be lists with one entry for each sample')
    return [answer if has_ended else None for answer, has_ended in zip(answers, stopped, strict=True)]


def open_generated(row: Mapping[str, Any], account: Account) -> dict[str, Any] | None:
    """The row's training record, or None if it is left out. --columns may name another key as the completion."""
    account.open(row)
    key = account.columns.get("completion", "completion")
    is_sampled = key in ("completion", "completions", "baseline_completions")
    answers = answers_of(row, "baseline_" * key.startswith("baseline")) if is_sampled else [row.get(key)]
    if len(answers) > 1:
        raise RecordError(
            f"it is a row of `ladle generate` with {len(answers)} answers. Run that command with --reward and "
            "--keep_best FILE, and train on that file"
        )
    if is_sampled and row.get("episodes") and answers == [[]]:  # An agent may never call the model.
        answers = []
    if not answers or answers[0] is None:
        # An answer that is trained to its end would teach the model to stop in the middle of a sentence.
        was_cut = answers and is_sampled
        account.left_out = f"{'were cut off at --max_new_tokens' if was_cut else 'have no answer'}, and were left out"
        return None
    if is_sampled and row.get("episodes"):
        if len(answers[0]) > 1:
            raise RecordError("it is an episode of several conversations. Train on what --keep_best FILE writes")
        return training_record(row, answers[0][0])
    if not (row.get("messages") or row.get("plain_text")):
        account.notes.append(
            "are from an earlier `ladle generate`, which kept only the prompt's last message. If there was a system "
            "prompt, a history or tools, generate them again"
        )
    return training_record(row, answers[0], key)
