"""The prefix cache: a radix tree of the sequences whose keys and values the KV cache holds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from burnish.data.groups import Ids
from burnish.data.tree import Indices, shared_length
from burnish.sampling.kv_cache import KVCache
from burnish.sampling.states import StateCache


@dataclass(eq=False)
class Node:
    """A run of tokens with no branch inside. A root has none."""

    ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    pages: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    users: int = 0  # running requests whose context goes through it
    computed: bool = True
    hidden: Tensor | None = None  # the last token's final hidden state, where a prompt has ended here

    def lineage(self) -> Iterator["Node"]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def table(self) -> Indices:
        return np.concatenate([node.pages for node in self.lineage()][::-1])


class PrefixCache:
    """What no running request uses stays until its pages are needed. The least recently used goes first."""

    def __init__(self, cache: KVCache, states: StateCache | None) -> None:
        self._cache, self._states = cache, states
        self._roots: dict[int, Node] = defaultdict(Node)
        self._idle: dict[Node, None] = {}  # the oldest first. A node comes before its parent, so the first is a leaf
        self._idle_pages = 0

    @property
    def room(self) -> int:
        """Pages that are free, or that eviction can free."""
        return self._cache.limit - self._cache.used + self._idle_pages

    def acquire(self, ids: Ids, tag: int) -> tuple[Node, int]:
        """The longest known prefix and its length, safe from eviction until `release`. Tags share nothing."""
        node, length = self._roots[tag], 0
        while length < len(ids) and (child := node.children.get(int(ids[length]))):
            common = shared_length(child.ids, ids[length:])
            node, length = child if common == len(child.ids) else self.split(child, common), length + common
            if not node.users:
                self._idle.pop(node, None)
                self._idle_pages -= len(node.ids)
            node.users += 1
        return node, length

    def extend(self, node: Node, ids: Ids, pages: Indices, *, computed: bool) -> Node:
        """Continues what `acquire` gave with tokens that the cache does not know. The result is acquired too."""
        if not len(ids):
            return node
        child = node.children[int(ids[0])] = Node(ids.copy(), pages, node, users=1, computed=computed)
        return child

    def release(self, last: Node) -> None:
        for node in last.lineage():
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self._idle_pages += len(node.ids)

    def split(self, node: Node, length: int) -> Node:
        """Returns a new node for the first tokens. The given one keeps its end, and all that belongs to its end."""
        assert node.parent
        upper = Node(node.ids[:length], node.pages[:length], node.parent, users=node.users, computed=node.computed)
        node.parent.children[int(upper.ids[0])] = upper
        node.ids, node.pages, node.parent = node.ids[length:], node.pages[length:], upper
        upper.children[int(node.ids[0])] = node
        return upper

    def allocate(self, count: int) -> Indices:
        while self._idle and (excess := self._cache.used + count - self._cache.limit) > 0:
            self._evict(next(iter(self._idle)), excess)
        return self._cache.allocate(count)

    def _evict(self, leaf: Node, most: int) -> None:
        assert leaf.parent
        kept = max(0, len(leaf.ids) - most)
        if not kept:
            del leaf.parent.children[int(leaf.ids[0])], self._idle[leaf]
        self._cache.free(leaf.pages[kept:])
        self._idle_pages -= len(leaf.ids) - kept
        leaf.ids, leaf.pages, leaf.hidden = leaf.ids[:kept], leaf.pages[:kept], None
        if self._states:
            self._states.drop(leaf)
