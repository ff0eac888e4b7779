"""Which tokens a prefill computes, and how they are laid out in one row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.data.tree import Indices, Tree
from burnish.model.recurrent.mixer import Mixing
from burnish.sampling.kv_cache import Rows
from burnish.sampling.prefix_cache import Node, PrefixCache
from burnish.sampling.states import StateCache


@dataclass(frozen=True)
class Prefill:
    rows: Rows
    tree: Tree  # of the new tokens alone: a forest, whose roots may continue what the KV cache holds
    read: Indices  # the rows whose final hidden states are wanted
    mixing: Mixing | None = None


def missing(leaves: Sequence[Node], prefixes: PrefixCache, states: StateCache | None) -> dict[Node, int]:
    """The nodes to compute before a token can follow each leaf, with the index of the first leaf that needs each."""
    for leaf in leaves:
        if leaf.computed and leaf.hidden is None and len(leaf.ids) > 1:
            prefixes.split(leaf, len(leaf.ids) - 1)  # it ends inside a known sequence, and its last token will do
    needed: dict[Node, int] = {}
    for index, leaf in enumerate(leaves):
        for node in leaf.lineage():
            known = node.computed and (node is not leaf or node.hidden is not None)
            if node in needed or (known and (not states or node in states.kept)):
                break
            needed[node] = index
    return needed


def lay_out(
    nodes: dict[Node, int], leaves: Sequence[Node], tags: Sequence[int], states: StateCache | None
) -> tuple[Prefill, list[Node]]:
    """Depth first. Also returns the leaves that `Prefill.read` stands for. Each leaf has a rotary tag."""
    roots, order = [node for node in nodes if node.parent not in nodes], list[Node]()
    stack = roots[::-1]
    while stack:
        order.append(stack.pop())
        stack += [child for child in order[-1].children.values() if child in nodes]
    sizes, tables = [len(node.ids) for node in order], [node.table() for node in order]
    stops = dict(zip(order, np.cumsum(sizes).tolist(), strict=True))
    ends = dict(stops)
    for node in reversed(order):
        if node.parent and node.parent in ends:
            ends[node.parent] = max(ends[node.parent], ends[node])

    ids, owners = np.concatenate([node.ids for node in order]).astype(np.int64), np.arange(len(order)).repeat(sizes)
    spans = [np.arange(len(table) - size, len(table)) for table, size in zip(tables, sizes, strict=True)]
    rows = Rows(ids + np.array([tags[nodes[node]] for node in order])[owners], np.concatenate(spans), tables, owners)
    tree = Tree(ids, rows.positions, np.array([ends[node] for node in order])[owners], [])
    ending, mixing = dict.fromkeys(leaf for leaf in leaves if leaf in nodes), None
    if states:
        starts = [states.use(root.parent) if root.parent in states.kept else None for root in roots]
        # A later request is likeliest to leave the known text where others have.
        kept = [node for node in order if node in ending or len(node.children) > 1]
        needed = {*leaves, *kept}
        for node in kept:
            states.keep(node, states.allocate(needed))
        states.grow()
        mixing = states.pool.prefill(tree, starts, {stops[node] - 1: states.kept[node] for node in kept})
    return Prefill(rows, tree, np.array([stops[leaf] - 1 for leaf in ending]), mixing), list(ending)
