"""Whether Dask collections can be trusted to give their rows in the same order. Imports Dask."""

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


def check_same_order(x_shuffles: set[str], shuffles: set[str], name: str) -> None:
    """Raise ValueError unless X and the argument `name` come out of the very same shuffles, if any."""
    if shuffles != x_shuffles:
        shuffled, other = ("X", name) if x_shuffles else (name, "X")
        raise ValueError(
            f"{shuffled} comes from a Dask shuffle, such as a merge or a sort, so the order of its rows is "
            f"not fixed, and they cannot be paired with a separate {other}. Pass columns of one Dask frame, "
            "as in `fit(rows[features], rows[label])`, or call `persist()` on the frame before taking both "
            "from it."
        )
