"""Users' code cannot end or hang a run unnoticed."""

import asyncio
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import wraps
from pathlib import Path

import psutil
import pytest
from PIL import Image

import trainloop
from tests import tool_chats
from tests.runs import BACKENDS, MAIN_BACKENDS, PYTHON, assert_same_run, environment, first_are_quick
from tests.runs import command as in_a_process
from tests.tasks.test_tools import run_calls, toolbox_of
from trainloop import TrainingError, UsageError, user_code
from trainloop.parallel.world import wait_until

# Each kind of code does what the file `fault` says, to the second row, once `marker` exists.
CODE = '''
import asyncio, os, signal, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).parent

def misbehave(place, is_due=True):
    where, what = (HERE / "fault").read_text().split()
    if where != place or not is_due or '"step": 1' not in (HERE / "run/metrics.jsonl").read_text():
        return
    if what == "exit":
        sys.exit()
    if what == "chdir":
        os.chdir("/")
    if what == "spawn":
        subprocess.run(f"sleep 300 & echo $! > {HERE}/pid", shell=True)
    if what == "signal":
        os.kill(os.getpid(), signal.SIGTERM)
    if what in ("hang", "signal", "spawn"):
        try:
            time.sleep(300 if place in ("reward", "metric") or what == "spawn" else 20)
        except BaseException:
            pass
    return [{"type": "image", "image": "cat.png"}] if what == "image" else None

class Farm:
    def reset(self, n, **row):
        self.n = n
        misbehave("reset", n == 2)

    def look(self, at: str) -> str:
        """Looks.

        Args:
            at: What.
        """
        return misbehave("tool", self.n == 2) or "red"

    def get_reward(self):
        misbehave("get_reward", self.n == 2)
        return 0.0

def reward(completions, n, **_):
    misbehave("reward", n[0] == 2)
    return [float(index) for index, _ in enumerate(completions)]

async def later(completions, n, **_):
    async def inner():
        misbehave("later", n[0] == 2)

    await asyncio.create_task(inner())
    return [0.0] * len(n)

def metric(answer, reference):
    misbehave("metric", reference == "two")
    return 1.0
'''
NAMES = {
    "reward": "The reward reward",
    "later": "The reward later",
    "reset": "The environment's reset",
    "get_reward": "The environment's get_reward",
    "tool": "The tool look",
    "metric": "The metric metric",
}


@pytest.fixture
def farm(runs, baselines, tmp_path):
    """farm("reset hang") gives runs in which that happens just after the first update."""
    (tmp_path / "code.py").write_text(CODE)
    rows = [{"prompt": "the cat", "n": 1, "answer": "one"}, {"prompt": "the cat", "n": 2, "answer": "two"}]
    path, code = runs.file("rows.jsonl", rows * 3), f"{tmp_path}/code.py"
    runs.common |= {"task": "grpo", "model_name": str(tool_chats.taught(baselines).model), "train_path": path}
    runs.common |= {"environment": [f"{code}:Farm"], "reward": [f"{code}:reward", f"{code}:later"], "test_path": None}
    runs.common |= {"num_generations": 2, "max_completion_length": 90, "max_steps": 2, "temperature": 0.1}
    runs.common |= {"lr": 1e-5, "measure_forgetting": False}

    def with_fault(fault):
        (tmp_path / "fault").write_text(fault)
        if fault.startswith("metric"):
            runs.common |= {"test_path": path, "metrics": [f"{code}:metric"], "eval_steps": 1}
        return runs

    return with_fault


def names(place, text):
    return any(NAMES[place] in line and any(f"rows.jsonl:{n}" in line for n in "246") for line in text.splitlines())


@pytest.mark.parametrize("place", first_are_quick(3, ["reward", "later", "reset", "get_reward", "metric"]))
def test_an_exit_is_an_error_and_what_is_done_is_saved(farm, command, place):
    runs = farm(f"{place} exit")
    error = command("finetune", *runs.flags(), status=2 if place == "metric" else 1)
    assert names(place, error) and "calls sys.exit" in error
    assert runs["run"].checkpoints == [1] and runs["run"].summary["status"] == "failed"


@pytest.mark.parametrize("place", first_are_quick(2, ["reward", "reset", "get_reward", "metric"]))
def test_a_hang_is_named_and_then_ends_the_run_which_resumes_exactly(farm, place, monkeypatch, capsys):
    monkeypatch.setattr(user_code, "SECONDS_TO_NOTICE", 0.1)
    runs = farm(f"{place} hang")
    runs.common["temperature"] = 2.0  # so that the answers differ, and there is a gradient
    with pytest.raises((TrainingError, UsageError), match="has not returned within --code-timeout") as raised:
        runs.train(code_timeout=1.2)
    assert names(place, str(raised.value)) and runs["run"].checkpoints == [1]
    assert names(place, "\n".join(line for line in capsys.readouterr().err.splitlines() if "has been running" in line))
    farm("nowhere nothing")
    assert_same_run(runs.train(resume=True), runs.train("unbroken"), tolerance=0)


@pytest.mark.parametrize("place", first_are_quick(2, ["reset", "reward", "tool", "get_reward", "metric"]))
def test_sigterm_is_heard_during_a_hang(farm, place, monkeypatch, capsys):
    monkeypatch.setattr(user_code, "SECONDS_OF_GRACE", 0.1)
    run = farm(f"{place} signal").train()
    assert (run.summary["status"], run.checkpoints) == ("interrupted", [1]) and names(place, capsys.readouterr().err)


@pytest.mark.parametrize("place", first_are_quick(1, ["tool", "reward", "reset", "metric"]))
def test_a_change_of_directory_is_named_and_undone(farm, place, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    run = farm(f"{place} chdir").train(output_dir="run")
    assert Path.cwd() == tmp_path and run.summary["status"] == "completed" and run.weights
    assert names(place, "\n".join(line for line in capsys.readouterr().err.splitlines() if "directory" in line))


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
@pytest.mark.parametrize("fault", ["tool image", "reset exit", "reward hang", "get_reward signal"])
def test_a_fault_on_one_rank_is_saved_by_all(farm, two_ranks, fault, backend):
    runs = farm(fault)
    rows = [{"prompt": "the cat", "n": n} for n in (1, 2, 3, 4)]
    settings = {"train_path": runs.file("rows.jsonl", rows), "max_steps": 3, "code_timeout": 8}
    runs.common |= settings | {"lr_scheduler": "constant"}
    first, second = two_ranks.run(runs.settings(**BACKENDS[backend]))
    if "signal" in fault:
        assert first["status"] == second["status"] == "interrupted"
    else:
        assert names(fault.split()[0], first) and names(fault.split()[0], second)
    assert runs["run"].checkpoints == [1]


def test_a_file_that_exits_as_it_is_imported_is_refused(runs, tmp_path, command):
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    error = command("finetune", *runs.flags(metrics=[f"{tmp_path}/script.py:score"]), status=2)
    assert "script.py, as it is imported, calls sys.exit" in error


def test_rewards_run_in_the_main_thread_where_they_may_set_alarms(farm):
    def with_alarm(completions):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as math-verify does
        return [float(threading.current_thread() is threading.main_thread())] * len(completions)

    assert trainloop.train(**farm("nowhere nothing").settings(reward=[with_alarm], max_steps=1))["steps"] == 1


PICTURE = Image.new("RGB", (1, 1))


@pytest.mark.parametrize(
    "value",
    [
        [{"type": "text", "text": "Here:"}, {"type": "image", "image": PICTURE}],
        [{"type": "image_url", "image_url": {"url": "data:,"}}],
        {"type": "image", "source": {"type": "base64", "data": "AA=="}},
        {"content": [{"type": "image", "data": "AA==", "mimeType": "image/png"}]},
        {"screenshot": PICTURE},
        PICTURE,
    ],
)
def test_a_tools_image_is_refused(value):
    def show():
        """Shows."""
        return value

    with pytest.raises(TrainingError, match=r"The tool show, .* returns an image"):
        run_calls(toolbox_of(show), ["show"])


def test_data_about_images_is_text_and_any_exception_is_the_tools_own():
    listing = [{"type": "image", "name": "cat.png"}, {"image": "nginx"}]

    def files():
        """Lists."""
        return listing

    def interrupt():
        """Raises."""
        raise KeyboardInterrupt

    @wraps(interrupt)
    async def cancel():
        raise asyncio.CancelledError

    cancel.__name__ = "cancel"
    found = run_calls(toolbox_of(files, interrupt, cancel), ["files", "interrupt", "cancel"])
    assert found == [[str(listing), "{'error': 'KeyboardInterrupt'}", "{'error': 'CancelledError'}"]]


def test_an_async_tool_that_blocks_is_named_and_later_ones_get_a_new_loop():
    over = threading.Event()

    async def fine():
        """Waits."""
        await asyncio.sleep(0.05)

    async def blocks():
        """Blocks."""
        over.wait(30)

    async def slow():
        """Takes too long, but lets others run."""
        await asyncio.sleep(30)

    toolbox = toolbox_of(fine, blocks, slow, tool_timeout=0.5)
    with pytest.raises(TrainingError, match=r"The tool blocks, .* is async, but blocks"):
        run_calls(toolbox, ["fine"], ["blocks"])
    (first,), (second,) = run_calls(toolbox, ["fine"], ["slow"])
    over.set()
    assert first == "None" and "no result within" in second


def test_a_loop_that_swallows_every_exception_is_ended(monkeypatch):
    def stubborn():
        while True:
            try:  # noqa: SIM105
                time.sleep(30)
            except:  # noqa: E722
                pass

    monkeypatch.setattr(user_code, "POLL_SECONDS", 0.02)
    with user_code.supervised(timeout=0.01), pytest.raises(TrainingError, match="has not returned"):
        user_code.results_of([user_code.UserCall("It", "here", stubborn)])
    assert sys.gettrace() is None


@pytest.mark.slow
def test_the_process_ends_although_a_pools_thread_hangs(farm, tmp_path):
    (tmp_path / "pool.py").write_text(
        "import asyncio, time\nasync def reward(completions):\n    await asyncio.to_thread(time.sleep, 300)\n"
    )
    flags = farm("nowhere nothing").flags(reward=[f"{tmp_path}/pool.py:reward"], code_timeout=1)
    assert "has not returned" in in_a_process(PYTHON, "-m", "trainloop.finetune", *flags, status=1, timeout=120)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.filterwarnings("ignore:subprocess", "ignore:This process")
def test_processes_of_tools_end_with_the_run_and_no_others(farm):
    pids = []

    def look(at: str) -> str:
        """Looks.

        Args:
            at: What.
        """
        stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(300)"
        pids.append(subprocess.Popen([sys.executable, "-c", stubborn], env={}, start_new_session=True).pid)
        pids.append(int(subprocess.check_output("sleep 300 > /dev/null & echo $!", shell=True)))  # an orphan
        (fork := multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))).start()
        pids.append(fork.pid)
        return "red"

    def start_another(event):
        others.append(subprocess.Popen(["sleep", "300"]))
        assert all(map(is_alive, pids))

    others = [subprocess.Popen(["sleep", "300"])]
    settings = {"environment": None, "tools": [look], "reward": ["pattern:red"], "parallel_tools": False}
    try:
        trainloop.train(**farm("nowhere nothing").settings(**settings, max_steps=1), callbacks=[start_another])
        assert pids and not any(map(is_alive, pids)) and all(other.poll() is None for other in others)
    finally:
        for other in others:
            other.kill()
            other.wait()


def test_in_a_comparison_they_last_until_all_models_are_scored(farm, command, tmp_path):
    (tmp_path / "kept.py").write_text(
        "import subprocess\n"
        "servers = []\n"
        "class Kept:\n"
        "    def reset(self, **row):\n"
        "        servers[:] = servers or [subprocess.Popen(['sleep', '300'])]\n"
        "    def get_reward(self):\n"
        "        return float(servers[0].poll() is None)\n"
    )
    code = ["--environment", f"{tmp_path}/kept.py:Kept"]
    run = farm("nowhere nothing").train(environment=code[1:], reward=None, max_steps=1, parallel_tools=False)
    flags = ["--test-path", tmp_path / "rows.jsonl", "--json", "--output", tmp_path / "page.html"]
    assert [each["reward"] for each in json.loads(command("compare", run.path, *code, *flags)).values()] == [1, 1]


@pytest.mark.slow
def test_they_end_even_if_the_run_is_killed(farm, tmp_path):
    runs = farm("tool spawn")
    runs.common |= {"train_path": runs.file("one.jsonl", [{"prompt": "the cat", "n": 2}]), "parallel_tools": False}
    with subprocess.Popen([PYTHON, "-m", "trainloop.finetune", *runs.flags()], env=environment()) as run:
        assert wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), 120)
        pid = int((tmp_path / "pid").read_text())
        assert is_alive(pid)
        os.kill(run.pid, signal.SIGKILL)
    assert wait_until(lambda: not is_alive(pid), 20)
