"""Decides which rows train and which are held out. Rows that belong together stay on one side."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trainloop.config.config import Config
from trainloop.config.migrations import EARLIER_SPLIT, was_a_common_opening
from trainloop.data.dataset import Data, Encoder, Examples, Part, load_part, name_test_sets
from trainloop.data.images.in_chats import from_any_folder
from trainloop.data.inputs import NO_GROUP
from trainloop.data.rows import peek, spelling_of
from trainloop.data.seen import NO_HASHES, identities, leave_out_seen_rows, training_inputs
from trainloop.errors import BadRow, UsageError

logger = logging.getLogger(__name__)

Strata = Callable[[Part], np.ndarray | None]

HELD_OUT_FROM = "held_out_from"  # the column that names a row's set, if there are several


def load_data(
    config: Config,
    encoder: Encoder,
    split_seed: int,
    strata: Strata = lambda part: None,
    earlier_inputs: np.ndarray = NO_HASHES,
) -> Data:
    """`earlier_inputs` are those that the model has trained on so far, in this run or an earlier stage."""
    settings = config.data
    train = [load_part(spec, "train", config, encoder) for spec in settings.train_path]
    tests = [load_part(spec, "test", config, encoder) for spec in settings.test_path or []]
    if absent := set.intersection(*(set(part.statistics.not_filtered_by) for part in train)):
        raise UsageError(f"--where names the column {min(absent)!r}, which no training row has. Correct the name.")
    if settings.group_by and all(part.statistics.notes.get(NO_GROUP) == part.count_rows() for part in train):
        raise UsageError(f"--group-by names {settings.group_by!r}, which no training row has. Correct the name.")
    if settings.drop_duplicates:
        _drop_duplicates(train)

    held_out: list[Part] = []
    seen = NO_HASHES if settings.keep_seen_test_rows or settings.split_by != "input" else earlier_inputs
    if settings.test_size:
        split = _Split(train, settings.test_size, split_seed, settings.split_by, strata)
        tests = held_out = split.hold_out(seen, may_be_seen=False)
    if settings.validation_size:  # they give no verdict, so an earlier stage's rows will do if there are no others
        split = _Split(train, settings.validation_size, split_seed, settings.split_by, strata)
        tests = split.hold_out(seen, may_be_seen=True)
    for part, ratio in zip(train, settings.train_ratios or [], strict=False):
        _keep_share(part, ratio, config.optim.seed)

    if tests:
        leave_out_seen_rows(tests, training_inputs(train, earlier_inputs), settings)
    else:
        logger.info("Nothing is evaluated: there is neither --test-path nor --test-size. All rows train.")
    return Data(Examples(train), name_test_sets(tests), held_out=held_out)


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


class _Split:
    """A draw depends only on the rows that it takes. So it is the same again once training has seen all the others."""

    def __init__(self, parts: list[Part], share: float, seed: int, split_by: str, strata: Strata) -> None:
        if single := [part for part in parts if len(part.positions) < 2]:
            raise UsageError(
                f"{single[0].files[0]} has one row, which --test-size cannot split. Add rows or a --test-path."
            )
        self.parts, self.share, self.seed, self.split_by = parts, share, seed, split_by
        self.strata = [strata(part) for part in parts]
        self.openings = find_openings(parts, split_by)
        self.groups = find_groups(parts, split_by, self.openings)

    def hold_out(self, seen: np.ndarray, may_be_seen: bool) -> list[Part]:
        """Takes the test rows out of the parts. They are rows that are not `seen`, if any part has enough of those."""
        # What a first stage would hold out says how many are enough. Groups and classes may allow fewer than the share.
        usual = self._draw_from_all(NO_HASHES)
        new = self._draw_from_all(seen) if len(seen) else usual
        too_few = []
        for part, groups, is_usual, is_new in zip(self.parts, self.groups, usual, new, strict=True):
            largest_group = np.bincount(groups).max()  # by less than that, any two draws may differ
            if is_usual.sum() - is_new.sum() >= min(largest_group, max(is_usual.sum(), 1)):
                found, needed = (len(np.unique(part.column("row")[each])) for each in (is_new, is_usual))
                too_few.append(f"{part.name} has {found} of those, and {needed} are needed.")
        if len(too_few) < len(self.parts):
            return _take_out(self.parts, new, self.share)
        if may_be_seen:
            return _take_out(self.parts, usual, self.share)
        raise UsageError(
            "--test-size holds out only rows that no stage has trained on (with --group-by, only such groups). "
            f"{' '.join(too_few)} Give new rows as --test-path, lower --test-size, or add --keep-seen-test-rows."
        )

    def _draw_from_all(self, seen: np.ndarray) -> list[np.ndarray]:
        """For each part, which examples to hold out. A group that an earlier part has stays on that part's side."""
        is_decided, is_held_out, must_train = np.zeros((3, max(each.max() for each in self.groups) + 1), dtype=bool)
        if self.split_by == "input":
            must_train[self._groups_that_must_train(seen)] = True
        for index, groups in enumerate(self.groups):
            is_held_out[self._draw(index, is_decided, is_held_out, must_train)] = True
            is_decided[groups] = True
        return [is_held_out[groups] for groups in self.groups]

    def _draw(self, index: int, is_decided: np.ndarray, is_held_out: np.ndarray, must_train: np.ndarray) -> np.ndarray:
        """Further groups to hold out, with which that part gives up as nearly its share of rows as they allow."""
        distinct, group_of_example = np.unique(self.groups[index], return_inverse=True)
        starts_row = np.diff(self.parts[index].column("row"), prepend=-1) != 0
        sizes = np.maximum(np.bincount(group_of_example, starts_row), 1)
        strata = self.strata[index]
        group_strata = np.zeros(len(sizes)) if strata is None else rarest_in_groups(strata, group_of_example)

        shuffled = np.random.RandomState(self.seed).permutation(len(sizes))
        shuffled = shuffled[~is_decided[distinct[shuffled]]]
        queue = shuffled[in_proportion(group_strata[shuffled], sizes[shuffled], self.share)]
        # A class keeps its last group for training only if no other is certain to train.
        can_spare_all = np.isin(group_strata[shuffled], group_strata[must_train[distinct]])
        queue = np.concatenate([queue, shuffled[can_spare_all & ~np.isin(shuffled, queue)]])
        wanted = max(round(self.share * sizes.sum()), 1)
        rows, taken = sizes[is_held_out[distinct]].sum(), []
        for group in queue[~must_train[distinct[queue]]]:
            if rows == 0 or rows + sizes[group] / 2 < wanted:
                taken.append(group)
                rows += sizes[group]
            elif rows >= wanted or self.split_by == EARLIER_SPLIT:
                break
        return distinct[taken]

    def _groups_that_must_train(self, seen: np.ndarray) -> np.ndarray:
        """Those with a row that is seen, or that will be whichever others train: a greeting alone, for one."""
        fixed_prompts = [shared_by_all(part, part.whole_inputs()) for part in self.parts]
        seen = np.concatenate([seen, self.openings, *fixed_prompts])
        found = []
        for part, groups, own_prompt in zip(self.parts, self.groups, fixed_prompts, strict=True):
            hashes, owners = identities(part)
            found.append(groups[owners[np.isin(hashes, seen) & ~np.isin(hashes, own_prompt)]])
        return np.concatenate(found)


def _take_out(parts: list[Part], is_test_by_part: list[np.ndarray], share: float) -> list[Part]:
    tests = []
    for part, is_test in zip(parts, is_test_by_part, strict=True):
        if is_test.all():
            raise UsageError(
                f"An earlier --train-path holds out every input of {part.name}, so none of its rows could train. "
                "Put it first."
            )
        if is_test.any():
            tests.append(replace(part, positions=part.positions[is_test], is_held_out=True))
        found, wanted = is_test.sum(), max(round(share * len(is_test)), 1)
        logger.info("%s: --test-size holds out %d of %d rows.", part.name, found, len(is_test))
        if not wanted / 2 <= found <= 2 * wanted:
            cause = "tied rows stay together, each class keeps one for training, and seen rows are not held out"
            logger.warning(
                "%s: %d rows are held out instead of %d, as %s. Give a --test-path.", part.name, found, wanted, cause
            )
        part.positions = part.positions[~is_test]
    if not tests:
        raise UsageError(
            f"No row of {parts[0].files[0]} can be held out: each input is the only one of its class, or all rows "
            "are tied by the inputs or the --group-by that they share. Add rows, or give a --test-path."
        )
    return tests


def _keep_share(part: Part, ratio: float, seed: int) -> None:
    rows = len(part.positions)
    count = math.floor(round(ratio * rows, 6))  # 0.29 * 100 is just below 29
    if count == 0:
        raise UsageError(f"--train-ratios {ratio} keeps none of the {rows} training rows of {part.name}. Raise it.")
    part.positions = np.sort(np.random.RandomState(seed).permutation(part.positions)[:count])
    logger.info("%s: --train-ratios keeps %d of %d training rows.", part.name, count, rows)


# held_out.jsonl


def holds_out_whole_rows(data: Data) -> bool:
    """Of a data set that is one long text, pieces are held out instead."""
    return all(len(part.table) > 1 and part.table[0]["row"] != part.table[-1]["row"] for part in data.train.parts)


def held_out_lines(data: Data) -> Iterator[str]:
    for part in data.held_out:
        for _, _, row in part.read_again():
            readable = {name: value for name, value in dict.items(row) if not isinstance(value, BadRow)}
            cells = dict.fromkeys(row.empty_columns) | from_any_folder(row, readable)
            if len(data.held_out) > 1:
                cells[HELD_OUT_FROM] = part.name
            line = json.dumps({spelling_of(name): cells[name] for name in cells}, ensure_ascii=False, default=str)
            yield line + "\n"


def as_held_out(part: Part) -> list[Part]:
    """The rows of such a file, in the sets that their run scored apart."""
    set_of_row = {number: str(peek(row, HELD_OUT_FROM) or part.name) for number, _, row in part.read_again()}
    names = np.array([set_of_row[number] for number in part.column("row")])
    if len(sets := dict.fromkeys(set_of_row.values())) == 1:
        return [part]
    return [replace(part, name=name, positions=part.positions[names == name], is_held_out=True) for name in sets]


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
