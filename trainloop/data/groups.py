"""Finds the rows that belong on one side of a split, and draws such groups in the classes' proportions."""

import numpy as np

from trainloop.config.migrations import EARLIER_SPLIT, was_a_common_opening
from trainloop.data.dataset import Part

Ties = tuple[np.ndarray, np.ndarray]  # hashes, each with the number of its example


def find_groups(parts: list[Part], split_by: str = "input", openings: np.ndarray | None = None) -> list[np.ndarray]:
    """For each part, a number for each example, which is equal for those that belong on one side."""
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *(len(part.positions) for part in parts)])
    if openings is None:
        openings = find_openings(parts, split_by)
    ties, owners = [], []
    for part, start in zip(parts, starts, strict=False):
        for hashes, examples in _ties(part, split_by, openings, start):
            ties.append(hashes)
            owners.append(start + examples)
    # A graph of the examples and their ties, whose connected parts are the groups.
    tie_nodes = starts[-1] + np.unique(np.concatenate(ties), return_inverse=True)[1]
    graph = coo_array((np.ones(len(tie_nodes)), (np.concatenate(owners), tie_nodes)), shape=(tie_nodes.max() + 1,) * 2)
    _, groups = csgraph.connected_components(graph, directed=False)
    return np.split(groups[: starts[-1]], starts[1:-1])


def _ties(part: Part, split_by: str, openings: np.ndarray, start: int) -> list[Ties]:
    examples = np.arange(len(part.positions))
    copies = (part.column("hash"), examples)  # also behind a prompt that all rows share
    if part.count_rows() == 1:  # one long text is split between its pieces
        return [copies] if split_by == "input" else [((start + examples).astype(np.uint64), examples)]
    pieces = ((start + np.unique(part.column("row"), return_inverse=True)[1]).astype(np.uint64), examples)
    if split_by == "row":
        return [pieces]
    inputs, owners = part.hashes("inputs")
    is_no_opening = ~np.isin(inputs, openings)  # so a chat is tied to each that it continues
    ties = [pieces, copies]
    for hashes, of_examples in [(inputs[is_no_opening], owners[is_no_opening]), part.hashes("subjects")]:
        is_own = ~np.isin(hashes, shared_by_all(part, hashes))
        ties.append((hashes[is_own], of_examples[is_own]))
    return ties if split_by == EARLIER_SPLIT else [*ties, part.hashes("aliases")]


def shared_by_all(part: Part, hashes: np.ndarray) -> np.ndarray:
    """Such as that of a fixed prompt. It tells none of the part's rows from another."""
    kinds, counts = np.unique(hashes, return_counts=True)
    return kinds[counts >= len(part.positions)]


def find_openings(parts: list[Part], split_by: str) -> np.ndarray:
    """The inputs from which chats go on in different ways, as they do from a greeting."""
    if split_by == EARLIER_SPLIT:
        return _earlier_openings(parts)
    inputs = np.concatenate([part.hashes("inputs")[0] for part in parts])
    endings = np.concatenate([part.whole_inputs()[part.hashes("inputs")[1]] for part in parts])
    is_continued = np.isin(endings, inputs[inputs != endings])
    ways = np.unique(np.stack([inputs, endings], axis=1)[~is_continued & (inputs != endings)], axis=0)
    kinds, counts = np.unique(ways[:, 0], return_counts=True)
    return kinds[counts > 1]


def _earlier_openings(parts: list[Part]) -> np.ndarray:
    """Those with which a stored run made its split."""
    common, others = [], []
    for part in parts:
        kinds, counts = np.unique(part.hashes("inputs")[0], return_counts=True)
        is_common = was_a_common_opening(counts, len(part.positions))
        common.append(kinds[is_common])
        others += [kinds[~is_common], part.whole_inputs()]
    return np.setdiff1d(np.concatenate(common), np.concatenate(others))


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
