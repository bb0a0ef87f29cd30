"""A rank that dies, freezes or hangs ends the run, and is named."""

import json

import pytest

import trainloop
from tests.parallel.test_launch import finish, start
from tests.ranks import positions
from tests.runs import PYTHON
from trainloop.parallel.heartbeat import Beat, lagging_ranks

CASES = {
    "frozen writer": ("SIGSTOP", 0, "saving", "no sign of life"),
    "hanging writer": ("hang", 0, "saving", "has made no progress"),
    "killed writer": ("SIGKILL", 0, "saving", "no sign of life"),
    "frozen in a save": ("SIGSTOP", 1, "saving", "no sign of life"),
    "hanging in a save": ("hang", 1, "saving", "has made no progress"),
    "frozen in an update": ("SIGSTOP", 1, "training", "no sign of life"),
    "hanging in an update": ("hang", 1, "training", "has made no progress"),
    "spinning in a save": ("spin", 1, "saving", "has made no progress"),
    "spinning in an update": ("spin", 0, "training", "has made no progress"),
    "hanging under DeepSpeed": ("hang", 1, "training", "has made no progress"),
    "killed in an update": ("SIGKILL", 1, "training", "lack of memory"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_other_rank_gives_up_and_names_it(runs, case):
    kind, rank, during, message = CASES[case]
    fault = {"kind": kind, "rank": rank, "during": during, "steps": [2]}
    flags = runs.flags(save_steps=1, collective_timeout=6, ds_config="zero2" if "DeepSpeed" in case else None)
    words = [PYTHON, "-m", "tests.ranks", json.dumps(fault), *flags]
    processes = [start(*words, **variables) for variables in positions()]
    try:
        status, output = finish(processes[1 - rank], timeout=150)
    finally:
        processes[rank].kill()
        processes[rank].communicate()
    assert status == 1 and f"in vain for rank {rank}, " in output and message in output, output
    assert "Traceback" not in output and runs["run"].checkpoints[0] == 1
    if rank == 1:
        assert "in vain for rank 1" in runs["run"].summary["error"]


@pytest.mark.slow
def test_no_rank_is_blamed_if_all_wait_for_their_devices(runs):
    fault = {"kind": "spin", "rank": "all", "steps": [2]}
    words = [PYTHON, "-m", "tests.ranks", json.dumps(fault), *runs.flags(collective_timeout=6)]
    for status, output in map(finish, [start(*words, **variables) for variables in positions()]):
        assert status == 1 and "No rank has made progress" in output and "in vain" not in output, output


BUSY_BEYOND_THE_TIMEOUT = """
import time
from trainloop.config.groups import HardwareSettings
from trainloop.parallel.failures import failing_together
from trainloop.parallel.world import join_world
world = join_world(HardwareSettings(collective_timeout=4), needs_group=False)
with failing_together(world, print):
    world.any(True)
    time.sleep(12)
    world.any(True)
"""


@pytest.mark.slow
def test_work_that_all_ranks_do_at_once_may_outlast_the_timeout():
    """As generating the answers of an evaluation may."""
    processes = [start(PYTHON, "-c", BUSY_BEYOND_THE_TIMEOUT, **variables) for variables in positions()]
    for status, output in map(finish, processes):
        assert status == 0, output


def test_only_the_rank_that_waits_for_nobody_is_blamed():
    """Ranks 0 and 1 share rows. 0 waits for 1 in their group, and 2 and 3 wait for both."""
    counts = [{"all": 5, "a": 9}, {"all": 5, "a": 8}, {"all": 6, "b": 3}, {"all": 6, "b": 3}]
    assert lagging_ranks([Beat(collectives=each) for each in counts]) == [1]
    assert lagging_ranks([Beat(collectives={"all": 5})] * 2) == []


@pytest.mark.slow
def test_train_on_its_own_ranks_raises_this_runs_error(runs):
    runs.train(as_test=True)
    (runs["run"].path / "summary.json").write_text('{"status": "failed", "error": "an earlier error"}')
    with pytest.raises(trainloop.UsageError, match="no data file at nowhere"):
        trainloop.train(**runs.settings(num_devices=2, overwrite=True, train_path="nowhere.jsonl"))
