"""Finds the rows that belong on one side of a split, and draws such groups in the classes' proportions."""

import numpy as np

from trainloop.data.dataset import Part
from trainloop.data.seen import telling_inputs
from trainloop.errors import UsageError


def find_groups(parts: list[Part], split_by: str) -> list[np.ndarray]:
    """For each part, a number for each example, which is equal for those that belong on one side."""
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *(len(part.positions) for part in parts)])
    telling = np.concatenate([telling_inputs(part)[0] for part in parts])
    ties, owners = [], []
    for part, start in zip(parts, starts, strict=False):
        for hashes, examples in _ties(part, split_by, telling, start):
            ties.append(hashes)
            owners.append(start + examples)
    # A graph of the examples and their ties, whose connected parts are the groups.
    tie_nodes = starts[-1] + np.unique(np.concatenate(ties), return_inverse=True)[1]
    graph = coo_array((np.ones(len(tie_nodes)), (np.concatenate(owners), tie_nodes)), shape=(tie_nodes.max() + 1,) * 2)
    _, groups = csgraph.connected_components(graph, directed=False)
    return np.split(groups[: starts[-1]], starts[1:-1])


def _ties(part: Part, split_by: str, telling: np.ndarray, start: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Hashes, each with its example. One that all rows share, such as a fixed prompt, is left out."""
    rows, examples = part.column("row"), np.arange(len(part.positions))
    if len(rows) < 2:
        raise UsageError(f"{part.files[0]} has one row, which --test-size cannot split. Add rows or a --test-path.")
    if rows[0] == rows[-1]:  # one long text is split between its pieces
        return [((start + examples).astype(np.uint64), examples)]
    ties = [((start + rows.searchsorted(rows)).astype(np.uint64), examples)]  # the pieces of a row
    if split_by == "row":
        return ties
    ties.append((part.column("hash"), examples))  # copies, also behind a prompt that all rows share
    inputs, owners = part.hashes("inputs")
    ties_rows = np.isin(inputs, telling)  # so a chat is tied to each that it continues, or branches off from
    for hashes, of_examples in [(inputs[ties_rows], owners[ties_rows]), part.hashes("subjects")]:
        kinds, counts = np.unique(hashes, return_counts=True)
        is_telling = ~np.isin(hashes, kinds[counts >= len(rows)])
        ties.append((hashes[is_telling], of_examples[is_telling]))
    return ties


def rarest_in_groups(strata: np.ndarray, group_of_example: np.ndarray) -> np.ndarray:
    """A group counts as one of the rarest stratum that it has a row of."""
    _, kinds, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rarity = counts.argsort(kind="stable").argsort()[kinds]
    rarest = np.full(group_of_example.max() + 1, len(counts))
    np.minimum.at(rarest, group_of_example, rarity)
    return rarest


def in_proportion(strata: np.ndarray, sizes: np.ndarray, share: float) -> np.ndarray:
    """An order of the groups, any start of which keeps the strata's shares. No stratum gives up its last group."""
    share_used = np.full(len(sizes), np.inf)  # of its stratum's rows, once half of the group has been taken
    by_stratum = np.argsort(strata, kind="stable")
    for members in np.split(by_stratum, np.flatnonzero(np.diff(strata[by_stratum])) + 1):
        rows = sizes[members].sum()
        excess = np.where(sizes[members] > max(share * rows, 1), sizes[members], 0)
        spare = members[np.argsort(excess, kind="stable")][:-1]  # a group above the whole share is the last resort
        share_used[spare] = (np.cumsum(sizes[spare]) - sizes[spare] / 2) / rows
    return np.argsort(share_used, kind="stable")[: np.isfinite(share_used).sum()]
