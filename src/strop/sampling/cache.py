"""Attention state by token tree: sequences share their common start, and it outlives them until room is needed."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from strop.episodes.routes import Choices
from strop.models.attention.layout import States

SPARE_STATES = 16
"""Recurrent states that no request is at, such as those after prompts and where they part."""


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

    def __init__(self, capacity: int, spare_states: int | None = None) -> None:
        self.capacity, self._spare_states = capacity, spare_states
        self.states: States | None = None if spare_states is None else {}
        """If the model is recurrent, a sequence can go on only from a slot that has one."""
        self.experts: dict[int, Choices] = {}
        """By slot."""
        self.root = Node(-1, -1, None)
        self._size = 0
        self._free: list[int] = []
        # Longest unused first. Paths are released from the tip, so a node always comes before its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def room(self) -> int:
        """How many more nodes can be in use."""
        return self.capacity - self._size + len(self._free) + len(self._idle)

    def enter(self, parent: Node, token: int, filled: int | None = None) -> Node:
        """Takes the node for `token` into use. A new one gets the `filled` slot, or else one that must be filled."""
        if (node := parent.children.get(token)) is None:
            node = parent.children[token] = Node(token, self.take(1)[0] if filled is None else filled, parent)
        elif filled is not None:
            self.give_back(filled)
        self._idle.pop(node, None)
        node.users += 1
        return node

    def release(self, node: Node) -> None:
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
            node = node.parent

    def take(self, count: int) -> list[int]:
        """Slots that belong to no node: free ones, then new ones, and last those of evicted nodes."""
        slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
        new = min(count - len(slots), self.capacity - self._size)
        slots += range(self._size, self._size + new)
        self._size += new
        while len(slots) < count:
            evicted, _ = self._idle.popitem(last=False)
            assert evicted.parent and not evicted.children
            del evicted.parent.children[evicted.token]
            slots.append(evicted.slot)
            (self.states or {}).pop(evicted.slot, None)
        return slots

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def thin_states(self, passed: Collection[int], in_use: Collection[int]) -> None:
        """A state takes as much memory as thousands of tokens, so few are kept."""
        if self.states is not None:
            idle = [slot for slot in self.states if slot not in in_use]
            for slot in {*idle} - {*[slot for slot in reversed(idle) if slot not in passed][: self._spare_states]}:
                del self.states[slot]

    def store(self, slots: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Writes one layer's new state, and returns that of all slots."""
        self._layers.setdefault(layer, (keys[:0], values[:0]))
        all_keys, all_values = self._grown(layer)
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)

    def tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values."""
        return [self._grown(layer) for layer in sorted(self._layers)]

    def _grown(self, layer: int) -> tuple[Tensor, Tensor]:
        """The tensors grow with use, so that a generous budget costs nothing."""
        if len((held := self._layers[layer])[0]) < self._size:
            keys, values = (old.new_empty(min(2 * self._size, self.capacity), *old.shape[1:]) for old in held)
            keys[: len(held[0])], values[: len(held[1])] = held
            self._layers[layer] = keys, values
        return self._layers[layer]
