"""A kill at each file-system call of start, save and export in turn.

A kill leaves the folder as it is at that moment, so a copy taken just before each call stands for it.
`python -m benchmarks.crash` kills real processes.
"""

import shutil
import sys
from contextlib import contextmanager

import pytest

from tests.runs import LORA, assert_same_run, mostly_slow
from trainloop.checkpoint.folder import OutputFolder
from trainloop.config.flags import config_from_dict
from trainloop.models.integrity import read_record, verify_export

CALLS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod"}
USERS_FILES = ["notes.txt", "model/notes.txt", "model/converted/model.gguf"]
_listeners = []
sys.addaudithook(lambda event, _: event in CALLS and _listeners and _listeners[0]())  # a hook cannot be removed


@contextmanager
def copies_before_each_call(folder):
    copies, states = [], set()

    def copy():
        _listeners.clear()  # or it would hear itself
        state = frozenset((path, path.lstat().st_size, path.lstat().st_ino) for path in folder.rglob("*"))
        if state not in states:
            states.add(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}"), symlinks=True))
        _listeners.append(copy)

    _listeners.append(copy)
    try:
        yield copies
    finally:
        _listeners.clear()


@pytest.mark.parametrize("resumed_share", mostly_slow([16, 1], 16), ids=["some resumed", "all resumed"])
@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_no_kill_costs_the_last_export_the_last_checkpoint_or_a_users_file(runs, how, resumed_share):
    # With a constant rate, making the run longer gives the longer run.
    runs.common |= {"lora_config": LORA, "lr_scheduler": "constant", "global_batch_size": 11, "max_steps": 2}
    runs.common |= {"num_checkpoints_to_keep": 1, "test_path": None}
    folder = shutil.copytree(runs.baseline(max_steps=1).path, runs["run"].path)
    (folder / "model" / "converted").mkdir()
    for name in USERS_FILES:
        (folder / name).write_text(name)
    with copies_before_each_call(folder) as copies:
        runs.train(**{how: True})
    assert len(copies) > 40

    progress = []
    for number, copy in enumerate(copies):
        killed = OutputFolder(copy)
        killed.check_usable(config_from_dict(runs.settings(copy.name, resume=True)))
        assert [(copy / name).read_text() for name in USERS_FILES] == USERS_FILES
        verify_export(killed.model)
        assert [killed.checkpoints.fault_in(step) for step in killed.checkpoints.steps()] in ([], [None], [None] * 2)
        progress.append((max(killed.checkpoints.steps(), default=0), read_record(killed.model).get("step", 0)))
        if number % resumed_share == 0:
            assert_same_run(runs.train(copy.name, resume=True), runs.baseline(), tolerance=0)
            assert [(copy / name).read_text() for name in USERS_FILES] == USERS_FILES

    # The steps of the newest checkpoint and of the export. Only --overwrite may take either away, and only at first.
    expected = [(1, 1), (2, 1), (2, 2)] if how == "resume" else [(1, 1), (1, 0), (0, 0), (1, 0), (2, 0), (2, 2)]
    assert [state for index, state in enumerate(progress) if progress[index - 1 : index] != [state]] == expected
