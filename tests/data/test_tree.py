import numpy as np
import pytest

from burnish.data.tree import Tree, pack, tree_size


def ids(*values):
    return np.array(values, np.int32)


def random_sequences(seed):
    rng = np.random.default_rng(seed)
    return [(rng.integers(0, 3, rng.integers(1, 9)) * 255).astype(np.int32) for _ in range(rng.integers(1, 14))]


def test_unrelated_documents_are_packed_with_their_own_positions():
    tree = Tree.build([ids(1, 2, 3), ids(4, 5, 6, 7)])
    assert tree.positions.tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert tree.segments() == [(0, 3, 3), (3, 7, 7)]


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_prefix_is_one_token_that_sees_exactly_its_ancestors(seed):
    sequences = random_sequences(seed)
    tree = Tree.build(sequences)
    assert len(tree) == tree_size(sequences) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == sequence.tolist()
        for depth, token in enumerate(path):
            assert tree.positions[token] == depth
            assert [j for j in range(len(tree)) if j <= token < tree.ends[j]] == path[: depth + 1].tolist()
            seen = [
                j for start, stop, end in tree.segments() if token < end for j in range(start, min(stop, token + 1))
            ]
            assert seen == path[: depth + 1].tolist()


@pytest.mark.parametrize("seed", range(30))
def test_packing_uses_every_unit_once_and_keeps_the_budget(seed):
    sequences = random_sequences(seed)
    units = [sequences[start : start + 1 + seed % 2] for start in range(0, len(sequences), 1 + seed % 2)]
    parts = pack(units, 10)
    assert sorted(index for part in parts for index in part) == list(range(len(units)))
    for part in parts:
        assert tree_size([s for index in part for s in units[index]]) <= max(10, tree_size(units[part[0]]))
