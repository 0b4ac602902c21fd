"""Attention state by token tree: sequences share their common start, and it outlives them until room is needed."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Node:
    """One token after one particular history."""

    token: int
    slot: int
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    users: int = 0


class PrefixCache:
    """Holds the state of one weight version. A sequence keeps every node from the root to its tip from eviction."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node(-1, -1, None)
        self._size = 0
        # Longest unused first. Paths are released from the tip, so a node always comes before its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def room(self) -> int:
        """How many more nodes can be in use."""
        return self.capacity - self._size + len(self._idle)

    def enter(self, parent: Node, token: int) -> Node:
        """Takes the node for `token` into use. A new one has a slot, which the caller must fill."""
        if (node := parent.children.get(token)) is None:
            node = parent.children[token] = Node(token, self._free_slot(), parent)
        self._idle.pop(node, None)
        node.users += 1
        return node

    def release(self, node: Node) -> None:
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
            node = node.parent

    def _free_slot(self) -> int:
        if self._size < self.capacity:
            self._size += 1
            return self._size - 1
        evicted, _ = self._idle.popitem(last=False)
        assert evicted.parent and not evicted.children
        del evicted.parent.children[evicted.token]
        return evicted.slot

    def store(self, slots: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Writes one layer's new state, and returns that of all slots."""
        held = self._layers.get(layer, (keys[:0], values[:0]))
        if len(held[0]) < self._size:  # grows with use, so that a generous budget costs nothing
            more = min(2 * self._size, self.capacity) - len(held[0])
            grown = [torch.cat([old, old.new_empty(more, *old.shape[1:])]) for old in held]
            held = self._layers[layer] = grown[0], grown[1]
        return held[0].index_copy_(0, slots, keys), held[1].index_copy_(0, slots, values)
