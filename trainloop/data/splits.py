"""Decides which rows train, and which are held out."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from trainloop.config.config import Config
from trainloop.config.groups import DataSettings
from trainloop.config.migrations import EARLIER_SPLIT
from trainloop.data.dataset import Data, Encoder, Examples, Part, load_part, name_test_sets
from trainloop.data.groups import find_groups, find_openings, in_proportion, rarest_in_groups, shared_by_all
from trainloop.data.inputs import NO_GROUP
from trainloop.data.seen import NO_HASHES, identities, leave_out_seen_rows, training_inputs
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)

Strata = Callable[[Part], np.ndarray | None]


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
    split, held_out = _Split(settings, split_seed, strata), []
    if settings.test_size:
        tests = held_out = split.hold_out_test_rows(train, settings.test_size, earlier_inputs)
    if settings.validation_size:
        tests = split.hold_out_validation_rows(train, settings.validation_size, earlier_inputs)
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


@dataclass
class _Split:
    """A draw depends only on the rows that it takes. So it is the same again once training has seen all the others."""

    settings: DataSettings
    seed: int
    strata: Strata

    def hold_out_test_rows(self, parts: list[Part], share: float, seen: np.ndarray) -> list[Part]:
        is_test, too_few = self._choose(parts, share, seen)
        if len(too_few) == len(parts):
            rule = "rows that no stage has trained on"
            if self.settings.group_by:
                rule += f", nor on others with their {self.settings.group_by} (--group-by)"
            raise UsageError(
                f"--test-size holds out only {rule}. {' '.join(too_few)} Give new rows as "
                "--test-path, lower --test-size, or add --keep-seen-test-rows."
            )
        return _take_out(parts, is_test, share)

    def hold_out_validation_rows(self, parts: list[Part], share: float, seen: np.ndarray) -> list[Part]:
        """They give no verdict, so an earlier stage's will do if there are no others."""
        is_test, too_few = self._choose(parts, share, seen)
        if len(too_few) == len(parts):
            is_test, _ = self._choose(parts, share, NO_HASHES)
        return _take_out(parts, is_test, share)

    def _choose(self, parts: list[Part], share: float, seen: np.ndarray) -> tuple[list[np.ndarray], list[str]]:
        """For each part, which examples to hold out. With a sentence for each that has too few new ones."""
        if single := [part for part in parts if len(part.positions) < 2]:
            raise UsageError(
                f"{single[0].files[0]} has one row, which --test-size cannot split. Add rows or a --test-path."
            )
        groups = find_groups(parts, self.settings.split_by)
        is_test = self._draw_from_all(parts, groups, share, NO_HASHES)
        if self.settings.keep_seen_test_rows or not len(seen):
            return is_test, []
        is_new_test, too_few = self._draw_from_all(parts, groups, share, seen), []
        for part, of_part, usual, new in zip(parts, groups, is_test, is_new_test, strict=True):
            largest_group = np.bincount(of_part).max()  # by less than that, any two draws may differ
            if usual.sum() - new.sum() >= min(largest_group, max(usual.sum(), 1)):
                found, needed = (len(np.unique(part.column("row")[each])) for each in (new, usual))
                too_few.append(f"{part.name} has {found} of those, and {needed} are needed.")
        return is_new_test, too_few

    def _draw_from_all(
        self, parts: list[Part], groups: list[np.ndarray], share: float, seen: np.ndarray
    ) -> list[np.ndarray]:
        """A group that an earlier part has stays on that part's side."""
        is_decided, is_held_out, is_seen = np.zeros((3, max(of_part.max() for of_part in groups) + 1), dtype=bool)
        if self.settings.split_by == "input":
            is_seen[_groups_that_must_train(parts, groups, seen)] = True
        for part, of_part in zip(parts, groups, strict=True):
            is_held_out[self._draw(part, of_part, share, is_decided, is_held_out, is_seen)] = True
            is_decided[of_part] = True
        return [is_held_out[of_part] for of_part in groups]

    def _draw(
        self,
        part: Part,
        groups: np.ndarray,
        share: float,
        is_decided: np.ndarray,
        is_held_out: np.ndarray,
        is_seen: np.ndarray,
    ) -> np.ndarray:
        """Further groups to hold out, with which the part gives up as nearly `share` of its rows as they allow."""
        distinct, group_of_example = np.unique(groups, return_inverse=True)
        starts_row = np.diff(part.column("row"), prepend=-1) != 0
        sizes = np.maximum(np.bincount(group_of_example, starts_row), 1)
        strata = self.strata(part)
        group_strata = np.zeros(len(sizes)) if strata is None else rarest_in_groups(strata, group_of_example)

        shuffled = np.random.RandomState(self.seed).permutation(len(sizes))
        shuffled = shuffled[~is_decided[distinct[shuffled]]]
        queue = shuffled[in_proportion(group_strata[shuffled], sizes[shuffled], share)]
        # A class keeps its last group for training only if no other is certain to train.
        can_spare_all = np.isin(group_strata[shuffled], group_strata[is_seen[distinct]])
        queue = np.concatenate([queue, shuffled[can_spare_all & ~np.isin(shuffled, queue)]])
        rows, wanted, taken = sizes[is_held_out[distinct]].sum(), max(round(share * sizes.sum()), 1), []
        for group in queue[~is_seen[distinct[queue]]]:
            if rows == 0 or rows + sizes[group] / 2 < wanted:
                taken.append(group)
                rows += sizes[group]
            elif rows >= wanted or self.settings.split_by == EARLIER_SPLIT:
                break
        return distinct[taken]


def _groups_that_must_train(parts: list[Part], groups: list[np.ndarray], seen: np.ndarray) -> np.ndarray:
    """Those with a row that is seen, or that will be whichever others train: a greeting alone, for one."""
    fixed_prompts = [shared_by_all(part, part.whole_inputs()) for part in parts]
    seen = np.concatenate([seen, find_openings(parts), *fixed_prompts])
    found = []
    for part, of_part, own_prompt in zip(parts, groups, fixed_prompts, strict=True):
        hashes, owners = identities(part)
        found.append(of_part[owners[np.isin(hashes, seen) & ~np.isin(hashes, own_prompt)]])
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
        _announce_split(part.name, int(is_test.sum()), len(is_test), share)
        part.positions = part.positions[~is_test]
    if not tests:
        raise UsageError(
            f"No row of {parts[0].files[0]} can be held out: each input is the only one of its class, or all rows "
            "are tied by the inputs or the --group-by that they share. Add rows, or give a --test-path."
        )
    return tests


def _announce_split(name: str, held_out: int, rows: int, share: float) -> None:
    wanted = max(round(share * rows), 1)
    if wanted / 2 <= held_out <= 2 * wanted:
        logger.info("%s: --test-size holds out %d of %d rows.", name, held_out, rows)
        return
    logger.warning(
        "%s: --test-size holds out %d of %d rows instead of %d, because rows with one input stay together, each "
        "class keeps one for training, and none is held out that a stage has trained on. Give a --test-path, or "
        "add rows with other inputs.",
        *(name, held_out, rows, wanted),
    )


def _keep_share(part: Part, ratio: float, seed: int) -> None:
    rows = len(part.positions)
    count = math.floor(round(ratio * rows, 6))  # 0.29 * 100 is just below 29
    if count == 0:
        raise UsageError(f"--train-ratios {ratio} keeps none of the {rows} training rows of {part.name}. Raise it.")
    part.positions = np.sort(np.random.RandomState(seed).permutation(part.positions)[:count])
    logger.info("%s: --train-ratios keeps %d of %d training rows.", part.name, count, rows)
