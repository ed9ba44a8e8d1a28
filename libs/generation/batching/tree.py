"""Which tokens are in the cache: a prefix tree, which outlives the sequences that filled it.

Each token has a *slot* in the cache's buffers. A node is a run of tokens without a fork. A running sequence *holds* the
nodes of its prompt. When slots run out, the nodes that were held least recently are dropped, leaves first.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from libs.data.forest import common_prefix


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    start: int
    """The position of its first token."""
    ids: np.ndarray
    slots: np.ndarray
    holders: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    def path(self) -> list["Node"]:
        """The nodes from below the root down to this one."""
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[-2::-1] if self.parent else []


class Tree:
    """Has up to `capacity` tokens, and up to `most_states` recurrent states."""

    def __init__(self, capacity: int, most_states: int) -> None:
        self.capacity, self._most_states = capacity, most_states
        self.root = Node(None, 0, np.zeros(0, np.int64), np.zeros(0, np.int64))
        self.size = 1
        """One past the highest slot that was ever given out. Slot 0 is for padding."""
        self.held = 0
        """The slots that cannot be taken."""
        self.states: OrderedDict[Node, Any] = OrderedDict()
        """A hybrid model's recurrent state after a node's last token."""
        self._children: dict[tuple[Node | None, int], Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()  # A node comes before its parent.
        self._free: list[int] = []

    @property
    def room(self) -> int:
        return self.capacity - self.held

    def hold(self, ids: np.ndarray) -> Node:
        """The node at which the longest cached prefix of `ids` ends. It stays until `release`."""
        node = self.root
        while node.stop < len(ids) and (child := self._children.get((node, ids[node.stop]))):
            count = common_prefix(child.ids, ids[node.stop :])
            node = child if count == len(child.ids) else self._split(child, count)
            if not node.holders:
                self._idle.pop(node, None)
                self.held += count
            node.holders += 1
        return node

    def extend(self, node: Node, ids: np.ndarray, slots: np.ndarray) -> Node:
        """Move a hold from `node` to a new child with these tokens, if there are any. `slots` came from `take`."""
        return self._add(Node(node, node.stop, ids.copy(), slots.copy(), 1)) if len(ids) else node

    def release(self, leaf: Node) -> None:
        for node in reversed(leaf.path()):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
                self.held -= len(node.ids)
            if node in self.states:
                self.states.move_to_end(node)

    def take(self, count: int) -> np.ndarray:
        """Slots for `count` tokens, which must not be more than `room`."""
        self.held += count
        while len(self._free) + self.capacity + 1 - self.size < count:
            node = self._idle.popitem(last=False)[0]
            del self._children[node.parent, node.ids[0]]
            self.states.pop(node, None)
            self._free += node.slots[::-1].tolist()
        reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
        start, self.size = self.size, self.size + count - len(reused)
        return np.append(np.array(reused, np.int64), np.arange(start, self.size))

    def give(self, slots: np.ndarray) -> None:
        self.held -= len(slots)
        self._free += slots[::-1].tolist()  # They will be taken in order, and a CPU reads neighbours faster.

    def keep_state(self, node: Node, state: Any) -> None:
        self.states[node] = state
        self.states.move_to_end(node)
        if len(self.states) > self._most_states:
            self.states.popitem(last=False)

    def _split(self, node: Node, count: int) -> Node:
        """A new parent for `node`, which takes its first `count` tokens."""
        upper = self._add(Node(node.parent, node.start, node.ids[:count], node.slots[:count], node.holders))
        node.parent, node.start, node.ids, node.slots = upper, upper.stop, node.ids[count:], node.slots[count:]
        self._add(node)
        return upper

    def _add(self, node: Node) -> Node:
        self._children[node.parent, node.ids[0]] = node
        return node
