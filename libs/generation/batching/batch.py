"""The sequences that are being generated together. Finished ones leave, and waiting ones take their place.

A sequence enters with a prefill of those tokens that the tree lacks, except its last. Decode steps do the rest. The
host plans each *round* anew: one step on a CPU, and several on a GPU, which runs them without waiting for the host.
If the cache fills up, the newest sequence goes back to the queue, and continues later from what is still cached.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.generation.batching.cache import Cache, Pass
from libs.generation.batching.drafts import Drafter
from libs.generation.batching.tree import Node, Tree
from libs.generation.runner import Runner, computing
from libs.generation.sampling import Request, Sampler, Token, choose, scored, tokens_of
from libs.kernels.attention.visibility import send
from libs.kernels.decode_attention.layout import Layout
from libs.kernels.matmul import fastest_matmuls
from libs.models.paths.mixers import States


@dataclass(frozen=True)
class _Limits:
    rows: int
    prefill_tokens: int
    """About the most in one pass, which bounds the memory of its activations."""
    steps: int
    """The steps in a round."""
    rows_with_drafts: int
    least_match: int
    """A draft ends a GPU's round after one step, so it must be likely to be right."""


_CPU, _GPU = _Limits(64, 1024, 1, 8, 1), _Limits(512, 8192, 8, 32, 3)
# A prompt that is scored needs the logits of all its tokens.
_SCORED_TOKENS = 512
# A sequence takes slots this many at a time, so that its keys lie together.
_SLOTS_AHEAD = 16
# With fewer sequences, attention's matmuls are too small to be worth a call to oneDNN.
_ROWS_FOR_ONEDNN = 24


@dataclass(eq=False)
class _Sequence:
    request: Request
    ids: list[int]
    node: Node
    """Where the tokens that it entered with end in the tree."""
    slots: np.ndarray
    """Of those tokens, then of the later ones, and then a few more."""
    state_row: int
    drafter: Drafter
    shift: int = 0
    """What its images add to the positions after them, under multi-axis RoPE."""


class Batch:
    def __init__(self, runner: Runner, waiting: deque[Request], cache_bytes: int) -> None:
        self.runner, self._waiting, self._device = runner, waiting, runner.device
        self._limits = _GPU if runner.static else _CPU
        self.running: list[_Sequence] = []
        self.prefilled = 0
        self.cache = Cache(runner.model)
        self._vocabulary = self._idle_pass().shape[1]  # The buffers now show what a token and a state need.
        self._rows, self._most_states = self._limits.rows, 0
        if state_bytes := self.cache.state_bytes:  # States get half of the budget, and the running ones half of that.
            cache_bytes //= 2
            self._rows = max(1, min(self._rows, cache_bytes // state_bytes // 2))
            self._most_states = max(0, cache_bytes // state_bytes - self._rows - 1)
        self.capacity = max(0, cache_bytes // max(self.cache.token_bytes, 256) - 1)  # The tree itself takes memory too.
        self.clear()

    def clear(self) -> None:
        """Empty the cache. Running sequences go back to the queue."""
        self._waiting.extendleft(each.request for each in reversed(self.running))
        self.running, self._tree = [], Tree(self.capacity, self._most_states)
        self._ended: deque[tuple[Node, str]] = deque(maxlen=self._rows)

    def step(self) -> list[Request]:
        """A prefill or a round of decode steps. Returns the requests that got tokens."""
        self._tree.capacity = self.capacity
        with computing(self.runner.model):
            self._retire()
            if entering := self._admit():
                with fastest_matmuls(self._device):
                    self._prefill(entering)
                return []
            with fastest_matmuls(self._device) if len(self.running) >= _ROWS_FOR_ONEDNN else nullcontext():
                advanced = self._decode() if self.running else []
            self._retire()
        return advanced

    def finish(self) -> None:
        """Keep serving this rank's experts until the other ranks have finished too."""
        while self.runner.anyone_works(False):
            self._idle_pass(announced=True)

    def _idle_pass(self, announced: bool = False) -> Tensor:
        """One token of padding."""
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        layout = Layout(zero, zero, zero, zero + 1, zero[None], zero.expand(4, 1).contiguous())
        with computing(self.runner.model):
            return self.runner.logits(Pass(self.runner.model, self.cache, zero, layout, zero), announced)

    def _admit(self) -> dict[_Sequence, int]:
        """Start the waiting requests that fit. Returns their sequences, and how many of their tokens the tree had."""
        entering, tokens, tree = dict[_Sequence, int](), self._limits.prefill_tokens, self._tree
        # A prefill reads all the weights, as a decode step does. So wait until it can start several sequences.
        if self._rows - len(self.running) < min(len(self._waiting), self._rows // 8):
            return entering
        taken = {each.state_row for each in self.running}
        state_rows = (row for row in count(1) if row not in taken)
        while self._waiting and len(self.running) < self._rows and tokens > 0:
            if (request := self._waiting[0]).done:
                self._waiting.popleft()
                continue
            ids = np.append(request.prompt, np.array(request.ids, np.int64))
            found = tree.hold(ids[:-1])
            new = ids[found.stop : -1]
            if len(new) + _SLOTS_AHEAD * len(self.running) >= tree.room:
                tree.release(found)
                break
            node, all_ids = tree.extend(found, new, tree.take(len(new))), ids.tolist()
            slots = np.concatenate([each.slots for each in (tree.root, *node.path())])
            self.running.append(_Sequence(request, all_ids, node, slots, next(state_rows), Drafter(all_ids)))
            self._waiting.popleft()
            entering[self.running[-1]], tokens = found.stop, tokens - len(new)
        return entering

    def _prefill(self, entering: dict[_Sequence, int]) -> None:
        """Compute each node that is needed, once, as one forest."""
        self._make_buffers_fit()
        order, spans = _in_tree_order(list(entering))
        saved, needed = self._tree.states, set[Node]()
        scoring = [each for each in order if each.request.echo and not each.request.tokens]
        for sequence in entering:
            start, path, request = entering[sequence], sequence.node.path(), sequence.request
            if self.cache.states:  # A recurrence can continue only where its state was kept.
                start = max((node.stop for node in path if node in saved or node in needed), default=0)
            start *= sequence not in scoring
            computed = 1 + sum(len(node.ids) for node in path if node.start >= start and node not in needed)
            needed.update(node for node in path if node.start >= start)
            self.prefilled += computed
            if not request.tokens:
                request.cached_tokens, request.prompt_tokens = len(sequence.ids) - computed, []
        nodes, states = [node for node in spans if node in needed], dict[Any, States]()

        def state_after(node: Any) -> dict[Any, Tensor]:
            return states[node].held if node in states else saved.get(node, {})

        for node in nodes:
            states[node] = States.after(state_after(node.parent))
        if nodes:
            self._compute(nodes, _shared(spans), spans, states, scoring)
        for sequence in entering:
            sequence.shift = int(self._shifts(sequence.node)[-1])
        for sequence in entering if self.cache.states else ():
            held = state_after(sequence.node)
            for key, buffer in self.cache.states.items():
                buffer[sequence.state_row].copy_(held[key][0]) if held else buffer[sequence.state_row].zero_()
        for node in reversed(nodes) if self.cache.states else ():
            self._tree.keep_state(node, states[node].held)

    def _compute(
        self,
        nodes: list[Node],
        shared: np.ndarray,
        spans: dict[Node, list[int]],
        states: dict[Node, States],
        scoring: list[_Sequence],
    ) -> None:
        """Run the tokens of `nodes`, parents first, in passes of about equal size."""
        slots, positions, first, _ = _shared({node: spans[node] for node in nodes})
        all_ids, model = np.concatenate([node.ids for node in nodes]), self.runner.model
        encoded = model.vision.encode(all_ids, model.tower) if all_ids.min() < 0 else {}
        shifted = positions + np.concatenate([self._shifts(node)[node.start : -1] for node in nodes])
        table = np.stack([all_ids, shifted, positions, slots, first, 0 * first])
        stops, keys = np.cumsum([len(node.ids) for node in nodes]).tolist(), send(shared, self._device)
        passes = max(1, round(stops[-1] / (_SCORED_TOKENS if scoring else self._limits.prefill_tokens)))
        cuts = np.cumsum([0, *map(len, np.array_split(all_ids, passes))])
        for _, own in model.vision.images.spans(all_ids) if encoded else ():  # An image stays in one pass.
            cuts[(own[0] < cuts) & (cuts <= own[-1])] = own[-1] + 1

        def keys_of(start: int, at: int) -> np.ndarray:
            below = (shared[2] <= first[start + at]) & (first[start + at] < shared[3])
            return shared[0, below & (shared[1] <= positions[start + at])]

        for start, stop in pairwise(np.unique(cuts).tolist()):
            ids, position_ids, *columns = (send(row[start:stop], self._device) for row in table)
            images = None
            if all_ids[start:stop].min() < 0:
                images = model.vision.place(*table[:2, start:stop], encoded, partial(keys_of, start))
            layout = Layout(*columns, ids.new_zeros(len(ids), 0), keys, static=False)  # type: ignore[arg-type, call-arg, misc]
            runs = [
                (slice(max(end - len(node.ids) - start, 0), end - start), states[node])
                for node, end in zip(nodes, stops, strict=True)
                if start < end < stop + len(node.ids)
            ]
            targets = None if scoring else ids.new_zeros(1)
            logits = self.runner.logits(Pass(model, self.cache, ids, layout, runs, targets, position_ids, images))
            for each in scoring:
                rows = np.flatnonzero(np.isin(slots[start:stop], each.slots))
                following = [each.ids[position + 1] for position in positions[start + rows]]
                each.request.prompt_tokens += scored(logits[send(rows, self._device)], following, each.request.top)

    def _shifts(self, node: Node) -> np.ndarray:
        """[node.stop + 1] What images add to the position of each token up to the node's end, and of the next."""
        if (vision := getattr(self.runner.model, "vision", None)) is None or not vision.shifted:
            return np.zeros(node.stop + 1, np.int64)
        return vision.shifts(np.concatenate([*(each.ids for each in node.path()), [0]]))

    def _decode(self) -> list[Request]:
        drafts = self._drafts()
        steps = 1 if drafts or self.cache.states else self._limits.steps  # A state must stop at its turn's end.
        steps = min(steps, max(each.request.left for each in self.running))
        steps = min(steps, *(self._room_after(each) for each in self.running))
        for sequence in list(self.running):
            self._reserve(sequence, len(sequence.ids) - 1 + steps + len(drafts.get(sequence, ())))
        self._make_buffers_fit()

        order, spans = _in_tree_order(self.running)
        rows = [(n, each, j) for n, each in enumerate(order) for j in range(1 + len(drafts.get(each, ())))]
        # A CPU's matmul multiplies every row by every shared token, so a token must be seen by enough rows.
        least = 2 if self.runner.static else 1 if len(order) == 1 else max(2, len(order) / 3)
        spans = {node: span for node, span in spans.items() if span[1] - span[0] >= least}
        depths = [max((node.stop for node in each.node.path() if node in spans), default=0) for each in order]
        if least == 1:
            later = order[0].slots[depths[0] : len(order[0].ids) + len(rows) - 1]
            spans[Node(None, depths[0], later, later)], depths = [0, 1], [depths[0] + len(later)]

        # One graph serves all sizes up to a power of two for the rows, and of four for the tokens.
        size, width = len(rows), max(len(each.ids) + j + steps - 1 - depths[n] for n, each, j in rows)
        shared = _shared(spans)
        if self.runner.static:
            size, width = 1 << (size - 1).bit_length(), _rounded_up(width)
            shared = np.pad(shared, ((0, 0), (0, _rounded_up(shared.shape[1]) - shared.shape[1])))
        own, ids = np.zeros((size, width), np.int64), np.zeros(size, np.int64)
        # For each step: a Layout's first four fields, the states' rows, and RoPE's positions.
        table = np.zeros((steps, 6, size), np.int64)
        table[:, 2], table[:, 3] = -1, 1
        for row, (n, each, j) in enumerate(rows):
            position, ids[row] = len(each.ids) - 1 + j, drafts[each][j - 1] if j else each.ids[-1]
            mine = each.slots[depths[n] : position + steps]
            own[row, : len(mine)], table[:, 1, row] = mine, each.slots[position : position + steps]
            table[:, (0, 2, 3), row] = position, n, position + 1 - depths[n]
            table[:, 4:, row] = each.state_row, position + each.shift
        table[:, (0, 3, 5), : len(rows)] += np.arange(steps)[:, None, None]

        draws = [(each.request, len(each.request.tokens) + j) for _, each, j in rows]
        sampler = Sampler(draws + draws[:1] * (size - len(rows)), self._vocabulary, self._device)
        tokens, tables, *lists = (send(array, self._device) for array in (ids, table, own, shared))
        results = []
        for each_table, noise in zip(tables, sampler.noise(steps), strict=True):
            results.append(self.runner.graphs.run(self._step, tokens, each_table, *lists, noise, *sampler.settings))
            tokens = results[-1][0]
        chosen, row = tokens_of(results), 0
        for sequence in order:
            draft = drafts.get(sequence, [])
            _accept(sequence, chosen[0][row : row + len(draft) + 1] if draft else [step[row] for step in chosen], draft)
            row += 1 + len(draft)
        return [each.request for each in order]

    def _step(self, ids: Tensor, table: Tensor, own: Tensor, shared: Tensor, *sampling: Any) -> tuple[Tensor, ...]:
        positions, slots, sequences, lengths, state_rows, position_ids = table.unbind()
        layout, model = Layout(positions, slots, sequences, lengths, own, shared, self.runner.static), self.runner.model
        row = Pass(model, self.cache, ids, layout, state_rows, position_ids=position_ids)
        return choose(model.kernels, self.runner.logits(row), *sampling)

    def _drafts(self) -> dict[_Sequence, list[int]]:
        most = self._limits.rows_with_drafts // len(self.running) - 1
        if most < 1 or self.cache.states or not self.runner.is_dense:  # A state cannot be taken back.
            return {}
        drafts, texts = {}, [*self._ended, *((each.node, each.drafter.text) for each in self.running)]
        for each in self.running:
            group = (text for node, text in texts if node is each.node and text is not each.drafter.text)
            drafts[each] = each.drafter.propose(group, min(most, each.request.left - 1), self._limits.least_match)
        return {each: draft for each, draft in drafts.items() if draft}

    def _room_after(self, sequence: _Sequence) -> int:
        """The steps before its positions or the cache would run out. Within a round, it runs on past its end."""
        return min(self.runner.positions or self.capacity, self.capacity) + 1 - len(sequence.ids)

    def _reserve(self, sequence: _Sequence, tokens: int) -> None:
        missing = tokens - len(sequence.slots)
        while missing > self._tree.room and sequence in self.running:
            self._waiting.appendleft(self.running[-1].request)
            self._leave(self.running[-1])
        if missing > 0 and sequence in self.running:
            ahead = min(_SLOTS_AHEAD, sequence.request.left) * (self._tree.room > _SLOTS_AHEAD * len(self.running))
            sequence.slots = np.append(sequence.slots, self._tree.take(max(missing, ahead)))

    def _make_buffers_fit(self) -> None:
        """The buffers double when they must, up to the budget. So a small job takes little memory."""
        cache, slots = self.cache, min(max(1 << self._tree.size.bit_length(), 4096), self.capacity + 1)
        rows = min(1 << (len(self.running) - 1).bit_length(), self._rows) + 1 if cache.states else 1
        if self._tree.size > cache.slots or rows > cache.rows:
            self.runner.graphs.clear()
            cache.resize(max(slots, cache.slots), max(rows, cache.rows))

    def _retire(self) -> None:
        for sequence in [each for each in self.running if each.request.done]:
            self._ended.append((sequence.node, sequence.drafter.text))
            self._leave(sequence)

    def _leave(self, sequence: _Sequence) -> None:
        """Put what it has computed into the tree, where the conversation's next turn will find it."""
        tree, ids, slots = self._tree, np.array(sequence.ids[:-1], np.int64), sequence.slots
        found = tree.hold(ids)
        tree.give(np.append(slots[sequence.node.stop : found.stop], slots[len(ids) :]))
        node = tree.extend(found, ids[found.stop :], slots[found.stop : len(ids)])
        if self.cache.states and len(ids):
            tree.keep_state(node, {key: x[sequence.state_row, None].clone() for key, x in self.cache.states.items()})
        tree.release(sequence.node)
        tree.release(node)
        self.running.remove(sequence)


def _accept(sequence: _Sequence, tokens: list[Token], draft: list[int]) -> None:
    """Add tokens until the sequence ends, or until one shows that the draft was wrong."""
    before = len(sequence.ids)
    for index, token in enumerate(tokens):
        sequence.ids.append(token.id)
        sequence.request.add(token)
        if sequence.request.done or (index < len(draft) and token.id != draft[index]):
            break
    sequence.drafter.add(sequence.ids[before:], len(draft))


def _in_tree_order(sequences: Sequence[_Sequence]) -> tuple[list[_Sequence], dict[Node, list[int]]]:
    """`sequences` depth first. And their nodes, parents first, each with the range of the sequences that hold it."""
    paths = {each: each.node.path() for each in sequences}
    order, spans = sorted(sequences, key=lambda each: [node.ids[0] for node in paths[each]]), dict[Node, list[int]]()
    for number, sequence in enumerate(order):
        for node in paths[sequence]:
            spans.setdefault(node, [number, 0])[1] = number + 1
    return order, spans


def _shared(spans: dict[Node, list[int]]) -> np.ndarray:
    """[4, tokens] These nodes as a `Layout` lists its shared tokens."""
    parts = [np.zeros((4, 0), np.int64)]
    for node, span in spans.items():
        parts.append(np.stack(np.broadcast_arrays(node.slots, np.arange(node.start, node.stop), *span)))
    return np.concatenate(parts, 1)


def _rounded_up(tokens: int) -> int:
    return max(256, 4 ** -(-(tokens - 1).bit_length() // 2))
