"""Decides which rows train, and which are held out."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from trainloop.config.config import Config
from trainloop.data.dataset import Data, Examples, Part, load_part, name_test_sets
from trainloop.data.encoding import Encode
from trainloop.data.seen import choose_test_rows, occurs_in, training_inputs
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)

Strata = Callable[[Part], np.ndarray | None]


def load_data(
    config: Config,
    encode: Encode,
    key: dict[str, Any],
    columns: Collection[str],
    split_seed: int,
    strata: Strata = lambda part: None,
) -> Data:
    settings = config.data
    train = [load_part(spec, "train", config, encode, key, columns) for spec in settings.train_path]
    tests = [load_part(spec, "test", config, encode, key, columns) for spec in settings.test_path or []]
    if settings.drop_duplicates:
        _drop_duplicates(train)
    if settings.test_size:
        tests = _hold_out(train, settings.test_size, settings.split_by, split_seed, strata)
    for part, ratio in zip(train, settings.train_ratios or [], strict=False):
        _keep_share(part, ratio, config.optim.seed)

    if tests:
        inputs = training_inputs(train)
        for part in tests:
            if warning := choose_test_rows(part, occurs_in(inputs, part), settings):
                logger.warning("%s", warning)
    else:
        logger.info("Nothing is evaluated: there is neither --test-path nor --test-size. All rows train.")
    return Data(Examples(train), name_test_sets(tests))


def _drop_duplicates(parts: list[Part]) -> None:
    """Those that train exactly as an earlier row does, in their own data set or in one before it."""
    earlier = np.empty(0, dtype=np.uint64)
    for part in parts:
        hashes, firsts = np.unique(part.column("hash"), return_index=True)
        kept = np.sort(firsts[~np.isin(hashes, earlier)])
        if not len(kept):
            raise UsageError(f"All rows of {part.name} repeat those of an earlier --train-path. Drop it.")
        logger.info("%s: --drop-duplicates removes %d rows.", part.name, len(part.positions) - len(kept))
        part.positions = part.positions[kept]
        earlier = np.concatenate([earlier, hashes])


def _hold_out(parts: list[Part], share: float, split_by: str, seed: int, strata: Strata) -> list[Part]:
    """Takes rows out of each part, and returns them. A group that an earlier part has stays on that part's side."""
    groups = _group(parts, split_by)
    is_decided = np.zeros(max(of_part.max() for of_part in groups) + 1, dtype=bool)
    is_held_out = is_decided.copy()
    tests = []
    for part, of_part in zip(parts, groups, strict=True):
        is_held_out[_draw(part, of_part, share, seed, strata(part), is_decided, is_held_out)] = True
        is_decided[of_part] = True
        is_test = is_held_out[of_part]
        if is_test.all():
            raise UsageError(
                f"An earlier --train-path holds out every input of {part.name}, so none of its rows could train. "
                "Put it first."
            )
        if is_test.any():
            tests.append(replace(part, positions=part.positions[is_test], is_held_out=True))
        logger.info("%s: --test-size holds out %d of %d rows.", part.name, is_test.sum(), len(is_test))
        part.positions = part.positions[~is_test]
    if not tests:
        raise UsageError(
            f"No row of {parts[0].files[0]} can be held out: each input is the only one of its class, or all rows "
            "are tied by the inputs that they share. Add rows, or give a --test-path."
        )
    return tests


def _group(parts: list[Part], split_by: str) -> list[np.ndarray]:
    """For each part, a number for each example, which is equal for those that belong on one side."""
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *(len(part.positions) for part in parts)])
    whole_inputs = np.concatenate([part.whole_inputs() for part in parts])
    ties, owners = [], []
    for part, start in zip(parts, starts, strict=False):
        for hashes, examples in _ties(part, split_by, whole_inputs, start):
            ties.append(hashes)
            owners.append(start + examples)
    # A graph of the examples and their ties, whose connected parts are the groups.
    tie_nodes = starts[-1] + np.unique(np.concatenate(ties), return_inverse=True)[1]
    graph = coo_array((np.ones(len(tie_nodes)), (np.concatenate(owners), tie_nodes)), shape=(tie_nodes.max() + 1,) * 2)
    _, groups = csgraph.connected_components(graph, directed=False)
    return np.split(groups[: starts[-1]], starts[1:-1])


def _ties(part: Part, split_by: str, whole_inputs: np.ndarray, start: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Hashes, each with its example. One that all rows share, such as a fixed prompt, is left out."""
    rows, examples = part.column("row"), np.arange(len(part.positions))
    if len(rows) < 2:
        raise UsageError(f"{part.files[0]} has one row, which --test-size cannot split. Add rows or a --test-path.")
    if rows[0] == rows[-1]:  # one long text is split between its pieces
        return [((start + examples).astype(np.uint64), examples)]
    ties = [((start + rows.searchsorted(rows)).astype(np.uint64), examples)]  # the pieces of a row
    if split_by == "row":
        return ties
    inputs, owners = part.hashes("inputs")
    is_whole = np.isin(inputs, whole_inputs)  # so a chat is tied to each row that it continues
    for hashes, of_examples in [(inputs[is_whole], owners[is_whole]), part.hashes("subjects")]:
        kinds, counts = np.unique(hashes, return_counts=True)
        is_telling = ~np.isin(hashes, kinds[counts >= len(rows)])
        ties.append((hashes[is_telling], of_examples[is_telling]))
    return ties


def _draw(
    part: Part,
    groups: np.ndarray,
    share: float,
    seed: int,
    strata: np.ndarray | None,
    is_decided: np.ndarray,
    is_held_out: np.ndarray,
) -> np.ndarray:
    """Further groups to hold out, with which the part gives up as nearly `share` of its rows as they allow."""
    distinct, group_of_example = np.unique(groups, return_inverse=True)
    starts_row = np.diff(part.column("row"), prepend=-1) != 0
    sizes = np.maximum(np.bincount(group_of_example, starts_row), 1)
    group_strata = np.zeros(len(sizes)) if strata is None else _rarest_in_groups(strata, group_of_example)
    already = sizes[is_held_out[distinct]].sum()
    wanted = max(round(share * sizes.sum()), 1) - already

    shuffled = np.random.RandomState(seed).permutation(len(sizes))
    shuffled = shuffled[~is_decided[distinct[shuffled]]]
    queue = shuffled[_in_proportion(group_strata[shuffled], sizes[shuffled], share)]
    gets_closer = np.cumsum(sizes[queue]) - sizes[queue] / 2 < wanted
    gets_closer[:1] |= already == 0
    return distinct[queue[gets_closer]]


def _rarest_in_groups(strata: np.ndarray, group_of_example: np.ndarray) -> np.ndarray:
    _, kinds, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rarity = counts.argsort(kind="stable").argsort()[kinds]
    rarest = np.full(group_of_example.max() + 1, len(counts))
    np.minimum.at(rarest, group_of_example, rarity)
    return rarest


def _in_proportion(strata: np.ndarray, sizes: np.ndarray, share: float) -> np.ndarray:
    """An order of the groups, any start of which keeps the strata's shares. No stratum gives up its last group."""
    _, kinds = np.unique(strata, return_inverse=True)
    totals = np.bincount(kinds, sizes)
    excess = np.where(sizes > np.maximum(share * totals[kinds], 1), sizes, 0)  # such a group is the last resort
    by_stratum = np.lexsort((excess, kinds))
    through = np.empty(len(sizes))  # its stratum's rows, up to and with this group
    through[by_stratum] = np.cumsum(sizes[by_stratum]) - (np.cumsum(totals) - totals)[kinds[by_stratum]]
    spare = np.flatnonzero(through < totals[kinds])
    share_used = (through[spare] - sizes[spare] / 2) / totals[kinds[spare]]
    return spare[np.argsort(share_used, kind="stable")]


def _keep_share(part: Part, ratio: float, seed: int) -> None:
    rows = len(part.positions)
    count = math.floor(round(ratio * rows, 6))  # 0.29 * 100 is just below 29
    if count == 0:
        raise UsageError(f"--train-ratios {ratio} keeps none of the {rows} training rows of {part.name}. Raise it.")
    part.positions = np.sort(np.random.RandomState(seed).permutation(part.positions)[:count])
    logger.info("%s: --train-ratios keeps %d of %d training rows.", part.name, count, rows)
