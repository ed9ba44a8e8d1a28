"""The model calls of one episode: the ids that each call reads, and the tree that the calls form.

Every call's conversation is rendered by the chat template, as a server would render it. But rendering a turn that the
model wrote does not give back its ids: the JSON is spaced anew, and the tokenizer merges other pieces. So where the
text still has that turn, in the context that it was written in, the sampled ids take its place. The call then extends
the earlier one. Where the template or the agent has changed the history, the call forks, and is a branch of its own.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from libs.data import Branch, ChatTemplate
from libs.data.chat.conversation import Message
from libs.data.chat.shortening import is_huge
from libs.generation.answers import Answer, Episode
from libs.generation.messages import Tools, for_history, parse_answer
from libs.generation.sampling import Request, Sampling, Token
from libs.parallel import derive_seed


class OutOfRoom(Exception):
    """The episode has had its most turns, or its conversation has become too long."""


@dataclass
class Turn:
    """One model call. `Turns.record` fills in the fields from `tokens` on."""

    messages: list[Message]
    tools: Tools
    variables: dict[str, Any]
    """The chat template's variables, if the call changed them."""
    text: str
    """The rendered prompt."""
    plain_context: list[int]
    context: list[int]
    """The ids that the model reads. Unlike in `plain_context`, an image's tokens have its key."""
    request: Request
    tokens: Sequence[Token] = ()
    stopped: bool = False
    message: Any = None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class Turns:
    """`sampling.max_new_tokens` limits one turn, and `max_tokens` a turn together with its context."""

    def __init__(self, template: ChatTemplate, sampling: Sampling, max_turns: int, max_tokens: int) -> None:
        self.template, self._sampling, self._max_tokens = template, sampling, max_tokens
        self.left = max_turns
        self.ran_out = False
        self._turns: list[Turn] = []
        self._asked: Counter[str] = Counter()

    def ask(self, messages: list[Message], tools: Tools, template: ChatTemplate, most: int | None = None) -> Turn:
        """The next call. Generate its `request`, which has at `most` that many new tokens, and then `record` it."""
        text = template.render(messages, tools, prompt=True)
        plain = self._ids_of(text) if self.left and not is_huge(len(text), self._max_tokens) else []
        context = list(map(int, template.keyed(plain, messages))) if plain else []
        if not 0 < len(context) < self._max_tokens:
            self.ran_out = True
            raise OutOfRoom(
                f"The conversation is over {self._max_tokens:,} tokens." if self.left else "No turn is left."
            )
        self.left, self._asked[text] = self.left - 1, self._asked[text] + 1
        # The draws do not depend on the order in which an agent's parallel calls arrive.
        seed = derive_seed(self._sampling.seed, text, self._asked[text])
        most = min(self._sampling.max_new_tokens, self._max_tokens - len(context), most or self._max_tokens)
        request = Request(context, replace(self._sampling, seed=seed, max_new_tokens=most))
        variables = {} if template.kwargs == self.template.kwargs else dict(template.kwargs)
        return Turn(list(messages), tools, variables, text, plain, context, request)

    def record(self, turn: Turn, tokens: Sequence[Token], stopped: bool) -> Message:
        """Returns the turn as a message for the history."""
        turn.tokens, turn.stopped = tokens, stopped
        turn.message = for_history(self._parse(turn, turn.ids), turn.messages)
        self._turns.append(turn)
        return turn.message

    def answer(self, rewards: dict[str, float | None], tool_errors: int | None, environment: Any = None) -> Answer:
        """The whole episode. Each sampled token is trained in exactly one branch."""
        branches = self._branches()
        tokens = [token for turns in branches for turn in turns for token in turn.tokens]
        calls = sum(len(turn.message.get("tool_calls", ())) for turn in self._turns)
        counts = {"turns": len(self._turns), "tool_calls": calls, "tool_errors": tool_errors}
        prompt, written, text = [], [{"role": "assistant", "content": ""}], ""
        if self._turns:
            first, last = self._turns[0], self._turns[-1]
            # A worked example in the prompt may say just what the model says.
            given = sum(takewhile(bool, map(eq, first.messages, last.messages)))
            whole = [*last.messages, last.message]
            start = next(at for at in range(given, len(whole)) if self._wrote(whole[at]))
            prompt, written = whole[:start], whole[start:]
            words = [each for each in last.ids if each not in self._sampling.stop_ids]
            text = self.template.tokenizer.decode(words, skip_special_tokens=True)
        episode = Episode(
            [_as_branch(turns, len(branches)) for turns in branches],
            self._records(),
            prompt,
            written,
            {name: count for name, count in counts.items() if count is not None},
            rewards,
            environment,
        )
        log_probs = [token.log_prob for token in tokens]
        stopped = not self.ran_out and all(turn.stopped for turn in self._turns)
        total = sum(log_probs) if self._sampling.temperature else 0.0
        ids = [token.id for token in tokens]
        return Answer(ids, text, stopped, total, [True] * len(ids), written[-1], log_probs, episode)

    def _ids_of(self, text: str) -> list[int]:
        earlier = (turn for turn in self._turns if text.startswith(turn.text))
        endings = re.compile("|".join(map(re.escape, self.template.turn_endings)))
        for turn in sorted(earlier, key=lambda turn: len(turn.text), reverse=True):
            end = endings.search(text, len(turn.text))
            if end and end[0] and self._says_the_same(turn, self.template.ids_of(text[len(turn.text) : end.end()])):
                # The stop token stays in front, or SentencePiece would start the rest with a space.
                return turn.plain_context + turn.ids[:-1] + self.template.ids_of(text[end.start() :])
        return self.template.ids_of(text)

    def _says_the_same(self, turn: Turn, rendered: list[int]) -> bool:
        ours, theirs = ([each for each in ids if each in self.template.added_ids] for ids in (turn.ids, rendered))
        is_alike = ours == theirs and turn.ids[-1] == rendered[-1]
        return is_alike and _gist(for_history(self._parse(turn, rendered), [])) == _gist(turn.message)

    def _parse(self, turn: Turn, ids: list[int]) -> Message:
        has_stop = ids[-1] in self._sampling.stop_ids
        return parse_answer(self.template.tokenizer, turn.context[-64:], ids, has_stop, turn.tools)

    def _wrote(self, message: Message) -> bool:
        return message["role"] == "assistant" and any(_gist(message)[:2] == _gist(t.message)[:2] for t in self._turns)

    def _branches(self) -> list[list[Turn]]:
        """Chains of turns, each of which reads the ids of the one before it."""
        chains: list[list[Turn]] = []
        for turn in sorted(self._turns, key=lambda turn: (len(turn.context), turn.context, turn.ids)):
            ends = ((chain, chain[-1].context + chain[-1].ids) for chain in chains)
            if chain := next((chain for chain, ids in ends if turn.context[: len(ids)] == ids), None):
                chain.append(turn)
            else:
                chains.append([turn])
        return chains

    def _records(self) -> list[dict[str, Any]]:
        """The same for messages: fine-tuning records in which each turn is trained once."""
        records: list[dict[str, Any]] = []
        for turn in self._turns:
            given = [(each["role"], _gist(each)[:2]) for each in turn.messages]
            context = {"tools": turn.tools or None, "chat_template_kwargs": turn.variables or None}
            for record in records:
                held = [(each["role"], _gist(each)[:2]) for each in record["messages"]]
                if context == {key: record.get(key) for key in context} and given[: len(held)] == held:
                    break
            else:
                records.append(record := {"messages": []} | {key: value for key, value in context.items() if value})
            new = turn.messages[len(record["messages"]) :]
            record["messages"] += [each | {"weight": 0} if each["role"] == "assistant" else each for each in new]
            record["messages"].append(turn.message)
        return records


def _gist(message: Message) -> tuple[Any, ...]:
    """What a message says, apart from its spacing and its calls' ids: the content, the calls and the reasoning."""
    inline, _, content = str(message.get("content") or "").rpartition("</think>")
    reasoning = message.get("reasoning_content") or inline.replace("<think>", "")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = json.dumps([[each["name"], each["arguments"]] for each in functions], sort_keys=True, default=str)
    return content.split(), calls, reasoning.split()


def _as_branch(turns: list[Turn], parts: int) -> Branch:
    ids = np.array(turns[-1].context + turns[-1].ids)
    trained = np.zeros(len(ids), bool)
    for turn in turns:
        trained[len(turn.context) : len(turn.context) + len(turn.tokens)] = True
    return Branch(ids, trained, parts)
