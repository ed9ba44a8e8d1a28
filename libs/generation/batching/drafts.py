"""Guessing a sequence's next tokens from text that the model has seen: its prompt, its answer and its group's answers.

With few sequences, a step's time goes into reading the weights, and a few more rows cost almost nothing. So the guesses
run as further rows. Each row draws its token with the random numbers that it would have had in a later step, and a
guess counts only if that token equals it. The output is therefore the same as without guesses.
"""

from collections.abc import Iterable, Sequence

# By the number of the sequence's last tokens that are found elsewhere: how many of those that follow there to try.
_LENGTHS = {6: 7, 3: 3, 2: 3, 1: 1}
# Below this share of right guesses, a sequence guesses only now and then, to see whether that has changed.
_PAYS, _STEPS_BETWEEN_TRIES = 0.15, 16


class Drafter:
    def __init__(self, ids: Sequence[int]) -> None:
        self.text = "".join(chr(max(each, 0)) for each in ids)
        """One character for each token, an image's being 0, so that searching runs in C."""
        self._share, self._rested = 0.5, 0

    def propose(self, others: Iterable[str], most: int, least_match: int) -> list[int]:
        self._rested += 1
        if self._share < _PAYS and self._rested < _STEPS_BETWEEN_TRIES:
            return []
        texts = [self.text, *others]
        for match, length in _LENGTHS.items():
            for text in texts if least_match <= match <= len(self.text) else ():
                if (found := text.rfind(self.text[-match:], 0, -1)) >= 0:
                    return list(map(ord, text[found + match : found + match + min(length, most)]))
        return []

    def add(self, ids: Sequence[int], proposed: int) -> None:
        """Note a step's new tokens. If any were proposed, all but the last were right guesses."""
        self.text += "".join(map(chr, ids))
        if proposed:
            self._share, self._rested = 0.9 * self._share + 0.1 * (len(ids) - 1) / proposed, 0
