"""--choice_path: accuracy on multiple-choice questions, as lm-evaluation-harness scores them with no examples.

A choice's score is the log-probability of its text after the question. `accuracy` takes the choice with the highest
score, and `accuracy_norm` the one with the highest score per character. The questions are packed into forests (see
libs/data/forest.py), so each is computed once for all its choices, and none is padded.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from libs.data import Batch, Batches, Branch, Forest, MicroBatch, Tokenizer, TransformersTokenizer, pack
from libs.errors import UserError
from libs.parallel import Mesh
from libs.parallel.context import zigzag_positions
from libs.pretraining.attention import ForestMask
from libs.pretraining.questions import Question, read_questions
from libs.training import Engine, Run

Predict = Callable[[Batch, Callable[[Any, MicroBatch], Tensor]], list[Tensor]]
"""`Engine.predict`, or a function like it."""

_IGNORED = -100
_ROW_TOKENS = 2048
_PASSES_AT_ONCE = 16  # A pipeline has a buffer for each.


class Choices:
    """Reads the files at once, so that a bad one is refused before any long work. `paths` may be None."""

    def __init__(self, paths: str | None) -> None:
        self.files = read_questions(paths) if paths else {}

    def add_to(self, run: Run[Any], engine: Engine, tokenizer: Tokenizer | None, dev_batches: Batches | None) -> None:
        """Have each of the run's evaluations log the scores."""
        if self.files and dev_batches is None:
            raise UserError("--choice_path is scored beside the validation loss. Give --dev_path or --val_fraction.")
        if self.files:
            seq_len = run.settings.seq_len
            self.prepare(tokenizer, seq_len, run.mesh, min(_ROW_TOKENS, run.settings.micro_batch_size * seq_len))
            run.add_to_evaluations(lambda _: self.accuracies(self.log_probs(engine.predict)))

    def prepare(self, tokenizer: Tokenizer | None, seq_len: int, mesh: Mesh, row_tokens: int = _ROW_TOKENS) -> None:
        """Tokenize and pack. The start of a question that does not fit in `seq_len` with a choice is left out."""
        if tokenizer is None:
            raise UserError("--choice_path has text, and this model has no tokenizer. Give --tokenizer.")
        start = []
        if isinstance(tokenizer, TransformersTokenizer):  # Some, such as Llama's, begin every text with a token.
            theirs = tokenizer.to_transformers()
            start = [token for token in theirs.encode("a")[:1] if token == theirs.bos_token_id]
        questions = [question for file in self.files.values() for question in file]
        pairs = [pair for question in questions for pair in _encode(question, tokenizer, start, seq_len)]
        # A position has one target, so two choices can share a token only if its target is the same too. So the
        # forest is made of numbers that each stand for a token and its target. 0 stands for padding.
        self._pairs, numbers = np.unique(np.concatenate([[-1], *pairs]), return_inverse=True)
        self._sequences = np.split(numbers[1:], np.cumsum(list(map(len, pairs)))[:-1])
        self._rows = pack(self._sequences, max(row_tokens, *map(len, pairs)), mesh.dp.size).rows[mesh.dp.rank]
        self._mesh, self._seq_len = mesh, seq_len

    def log_probs(self, predict: Predict) -> np.ndarray:
        """The score of each choice of each question of each file. Every rank must call this."""
        mesh, totals = self._mesh, torch.zeros(len(self._sequences), dtype=torch.float64)
        for first in range(0, len(self._rows), _PASSES_AT_ONCE):
            forests = self._forests(rows := self._rows[first : first + _PASSES_AT_ONCE])
            batch = Batch(list(map(self._micro_batch, forests)), tokens=0, examples=0, input_tokens=0)
            with torch.compiler.set_stance("force_eager"):  # Each row has another shape.
                results = predict(batch, lambda model, micro_batch: model(**micro_batch, log_probs=True))
            # Only a pipeline's last stage has results, and tensor-parallel ranks have the same ones.
            for row, forest, ours in zip(rows, forests, results if mesh.tp.rank == 0 else [], strict=False):
                values = torch.zeros(len(forest), 1, dtype=torch.float64)
                columns = zigzag_positions(len(forest), mesh.cp, values.device) if mesh.cp.size > 1 else slice(None)
                values[columns, 0] = ours[0].cpu().double()
                totals[row] = forest.sum_along_branches(values)[: len(row), 0]
        if mesh.world_size > 1:
            dist.all_reduce(totals, group=mesh.host_group)
        return totals.numpy()

    def accuracies(self, log_probs: np.ndarray) -> dict[str, float]:
        """`accuracy/NAME` and `accuracy_norm/NAME` of each file."""
        remaining, scores = iter(log_probs), {}
        for name, questions in self.files.items():
            right = []
            for question in questions:
                values = np.array([next(remaining) for _ in question.choices], np.float32)  # Equal texts must tie.
                with np.errstate(divide="ignore"):
                    per_character = values / list(map(len, question.choices))
                right.append([values.argmax() == question.answer, per_character.argmax() == question.answer])
            scores[f"accuracy/{name}"], scores[f"accuracy_norm/{name}"] = np.mean(right, 0).tolist()
        return scores

    def _forests(self, rows: list[list[int]]) -> list[Forest]:
        """Each ends in a branch of padding if the layout needs that: a pipeline's rows are all equally long."""
        mesh, untrained = self._mesh, np.zeros(0, bool)
        branches = [[Branch(self._sequences[at], untrained) for at in row] for row in rows]
        forests, unit = list(map(Forest.of, branches)), mesh.tp.size * (2 * mesh.cp.size if mesh.cp.size > 1 else 1)
        least = max(map(len, forests)) if mesh.pp.size > 1 else 0
        for at, row in enumerate(branches):
            size = len(forests[at]) if row else 0
            if padding := -(-max(size, least, 1) // unit) * unit - size:
                forests[at] = Forest.of([*row, Branch(np.zeros(padding, np.int64), untrained)])
        return forests

    def _micro_batch(self, forest: Forest) -> MicroBatch:
        pairs = torch.from_numpy(self._pairs)[forest.input_ids].clamp(min=0)
        input_ids, targets = pairs >> 32, (pairs & 0xFFFFFFFF) + _IGNORED
        documents = ForestMask(replace(forest, input_ids=input_ids))
        position_ids = forest.position_ids.clamp(max=self._seq_len - 1)  # The padding may be longer.
        tensors = {"input_ids": input_ids, "targets": targets, "position_ids": position_ids}
        return {name: tensor[None] for name, tensor in tensors.items()} | {"documents": documents}


def _encode(question: Question, tokenizer: Tokenizer, start: list[int], seq_len: int) -> list[np.ndarray]:
    """For each choice, the tokens that the model reads, each joined with its target."""
    prompt, sequences = start + tokenizer.encode(question.prompt.rstrip()), []
    for choice in question.choices:
        # The choice's tokens are what the whole text has beyond the question's, because tokens can span the two.
        ending = (start + tokenizer.encode(f"{question.prompt} {choice}"))[len(prompt) :]
        if not (prompt and 0 < len(ending) <= seq_len):
            raise UserError(
                f"{question.where}: a choice has {len(ending):,} tokens, and must have between 1 and --seq_len "
                f"{seq_len:,}. Use a longer --seq_len, or a tokenizer with longer tokens."
            )
        ids, targets = np.array(prompt + ending), np.array([_IGNORED] * len(prompt) + ending)
        sequences.append((ids[:-1] << 32 | targets[1:] - _IGNORED)[-seq_len:])
    return sequences
