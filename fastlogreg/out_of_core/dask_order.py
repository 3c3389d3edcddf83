"""Whether Dask collections can be trusted to give their rows in the same order. Imports Dask."""

from itertools import pairwise
from typing import Any

# Rows leave a shuffle on disk, or between workers, in the order in which they arrived.
# Tasks with these names show that such a shuffle is still to be run.
SHUFFLE_INPUTS = ("shuffle-partition-", "shuffle-transfer-", "hash-join-transfer-")
# Tasks with these names are the same in every graph that shares the shuffle, as "shuffle-partition-" is not.
SHUFFLE_IDENTITIES = ("diskshuffle-", "shuffle-transfer-", "hash-join-transfer-")


def unordered_shuffles(blocks: list[Any]) -> set[str]:
    """Return the names of the shuffles behind these blocks whose row order can change from run to run."""
    graph = blocks[0].dask
    names = {str(key[0] if isinstance(key, tuple) else key) for key in graph}
    if not any(name.startswith(SHUFFLE_INPUTS) for name in names):  # a persisted result keeps only its name
        return set()
    return {name for name in names if name.startswith(SHUFFLE_IDENTITIES)}


def check_same_order(shuffles: dict[str, set[str]]) -> None:
    """Raise ValueError unless all the named arguments come out of the very same shuffles, if any."""
    for first, second in pairwise(shuffles):
        if shuffles[first] != shuffles[second]:
            shuffled, other = (first, second) if shuffles[first] else (second, first)
            raise ValueError(
                f"{shuffled} comes from a Dask shuffle, such as a merge or a sort, so the order of its rows "
                f"is not fixed, and they cannot be paired with a separate {other}. Pass columns of one Dask "
                "frame, as in `fit(rows[features], rows[label])`, and not their `values`, which each repeat "
                "the shuffle. Or call `persist()` on the frame before taking both from it."
            )
