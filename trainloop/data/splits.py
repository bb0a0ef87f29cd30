"""Decides which rows train and which are held out, and writes those as JSON Lines that any command can read."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trainloop.config.config import Config
from trainloop.config.migrations import EARLIER_SPLIT
from trainloop.data.dataset import Data, Encoder, Examples, Part, load_part, name_test_sets
from trainloop.data.groups import find_groups, find_openings, in_proportion, rarest_in_groups, shared_by_all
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
