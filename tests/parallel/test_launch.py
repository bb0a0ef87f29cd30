"""The commands that users type, with real processes and real signals."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.ranks import positions
from tests.runs import LORA, PYTHON, ROOT, assert_same_run, command, environment
from tests.tasks.rows import translations
from trainloop.parallel.environment import Position, find_position, first_host
from trainloop.processes import free_port

FINETUNE = [PYTHON, "-m", "trainloop.finetune"]
slow = pytest.mark.slow


def start(*words, cwd=None, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
    return subprocess.Popen(list(map(str, words)), env=environment(**variables), start_new_session=True, **pipes)


def finish(process, timeout=200):
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, output


def wait_for_updates(run, process):
    while not ((run.path / "metrics.jsonl").exists() and '"step": 2' in (run.path / "metrics.jsonl").read_text()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def faulty_ranks(runs, fault, **settings):
    words = [PYTHON, "-m", "tests.ranks", json.dumps(fault), *runs.flags(**settings)]
    return [finish(process) for process in [start(*words, **variables) for variables in positions()]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "backend"),
    [
        ("torchrun", "ddp"),
        ("single_device.sh", "single"),
        ("multi_gpu.sh", "ddp"),
        ("deepspeed.sh", "deepspeed-zero3"),
        ("fsdp.sh", "fsdp"),
        ("deepspeed file", "deepspeed-zero1"),
        ("one deepspeed rank", "deepspeed-zero3"),
        ("one fsdp rank", "fsdp"),
    ],
)
def test_launchers_give_the_one_process_run(runs, launcher, backend):
    port, module = free_port(), ["-m", "trainloop.finetune"]
    words = {
        "torchrun": ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, *module],
        "deepspeed file": [
            *("accelerate", "launch", "--use_deepspeed", "--num_processes", 2, "--main_process_port", port),
            *("--deepspeed_config_file", ROOT / "ds_configs" / "zero1.json", *module),
        ],
        "one deepspeed rank": [*FINETUNE, "--ds-config", "zero3"],
        "one fsdp rank": [*FINETUNE, "--fsdp"],
    }.get(launcher, [ROOT / "launch" / launcher])
    command(*words, *runs.flags(), PORT=port)
    alone = backend == "single" or launcher.startswith("one")
    assert (runs["run"].summary["backend"], runs["run"].summary["world_size"]) == (backend, 1 if alone else 2)
    assert_same_run(runs["run"], runs.baseline())


@pytest.mark.slow
def test_a_launcher_that_starts_too_few_processes_is_caught(runs):
    output = command(
        "accelerate", "launch", "--cpu", "--num_processes", 2, "-m", "trainloop.finetune", *runs.flags(), status=1
    )
    assert "asks for 2 processes, but the launcher started 1" in output and "--nproc-per-node 2" in output
    output = command(*FINETUNE, *runs.flags(num_devices=3), status=2, **positions()[0])
    assert "--num-devices asks for 3" in output


@slow
def test_the_one_thread_that_accelerate_sets_unasked_does_not_idle_the_other_cores(runs):
    command(
        "env", "-u", "OMP_NUM_THREADS", "accelerate", "launch", "-m", "trainloop.finetune", *runs.flags(as_test=True)
    )
    assert runs["run"].summary["threads"] == min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))


@pytest.mark.slow
def test_own_launcher_saves_on_ctrl_c_exits_75_and_resumes(runs):
    settings = {"max_steps": 40, "lora_config": LORA, "resume": True}
    process = start(*FINETUNE, *runs.flags(num_devices=2, **settings))
    wait_for_updates(runs["run"], process)
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
    status, output = finish(process)
    assert status == 75 and "--resume" in output and "Traceback" not in output
    summary = runs["run"].summary
    assert (summary["status"], summary["world_size"], summary["steps"]) == (
        "interrupted",
        2,
        runs["run"].checkpoints[-1],
    )
    assert_same_run(runs.train(**settings), runs.baseline(**settings))


@slow
@pytest.mark.parametrize(("launcher", "documented_status"), [("own", 75), ("torchrun", 1), ("accelerate", 143)])
def test_sigterm_to_a_launcher_saves(runs, launcher, documented_status):
    words = {
        "own": [*FINETUNE, "-nd", 2],
        "torchrun": ["torchrun", "--nproc-per-node", 2, "--master-port", free_port(), "-m", "trainloop.finetune"],
        "accelerate": ["accelerate", "launch", "-m", "trainloop.finetune"],
    }[launcher]
    process = start(*words, *runs.flags(max_steps=5000))
    wait_for_updates(runs["run"], process)
    process.terminate()
    status, output = finish(process)
    assert status == documented_status and "--resume" in output
    assert (runs["run"].summary["status"], runs["run"].summary["steps"]) == ("interrupted", runs["run"].checkpoints[-1])


@slow
def test_ranks_do_not_outlive_a_killed_launcher(runs):
    process = start(*FINETUNE, "-nd", 2, *runs.flags(max_steps=5000))
    wait_for_updates(runs["run"], process)
    ranks = psutil.Process(process.pid).children()
    process.kill()
    assert "is gone" in finish(process, timeout=20)[1] and len(ranks) == 2


@slow
def test_a_second_ctrl_c_quits_without_saving(runs):
    command(PYTHON, "-m", "tests.ranks", json.dumps({"kind": "SIGINT+SIGINT", "steps": [2]}), *runs.flags(), status=75)
    assert runs["run"].column("step") == [1] and not runs["run"].checkpoints


@pytest.mark.slow
def test_own_launcher_passes_on_exit_2(runs):
    path = runs.file("bad.jsonl", [{"text": 1}])
    output = command(*FINETUNE, *runs.flags(num_devices=2, train_path=path), status=2)
    assert f"{path}:1" in output and "Traceback" not in output


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_its_message(runs):
    for status, output in faulty_ranks(runs, {"kind": "error", "steps": [2], "rank": 1}):
        assert status == 1 and "a fault on purpose" in output.splitlines()[-1]
    assert runs["run"].summary["status"] == "failed" and "on rank 1" in runs["run"].summary["error"]


@slow
def test_a_sharded_backend_that_runs_out_of_memory_says_what_to_change(runs):
    for status, output in faulty_ranks(runs, {"kind": "oom", "steps": [1], "rows": 1}, fsdp=True, global_batch_size=8):
        assert status == 1 and "--token-budget" in output.splitlines()[-1]


@slow
def test_a_kill_during_a_save_leaves_no_lock_and_resumes_from_the_save_before(runs, capsys):
    fault = {"kind": "kill", "steps": [2], "during": "saving"}
    command(PYTHON, "-m", "tests.ranks", json.dumps(fault), *runs.flags(save_steps=1), status=-signal.SIGKILL)
    assert runs["run"].checkpoints == [1]
    resumed = runs.train(resume=True)
    assert "Resuming after step 1" in capsys.readouterr().err
    assert_same_run(resumed, runs.baseline(), tolerance=0)
    assert not list(resumed.path.rglob(".unfinished*"))


@slow
def test_random_kills_end_in_the_unbroken_run(tmp_path):
    output = command(PYTHON, "-m", "benchmarks.crash", "--kills", 4, "--folder", tmp_path, cwd=ROOT)
    assert "4 kills" in output and "bit-identical" in output


SRUN = """#!/usr/bin/env bash
# Stands in for srun: two tasks on two "nodes", with the variables that SLURM sets.
shift 2
export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE='1(x2)' SLURM_LOCALID=0 SLURM_STEP_NODELIST='127.0.0.[1-2]'
SLURM_PROCID=1 SLURM_NODEID=1 "$@" &
SLURM_PROCID=0 SLURM_NODEID=0 "$@"
status=$?
wait
exit $status
"""


@slow
def test_the_slurm_script_runs_two_nodes_and_requeues_itself(runs, tmp_path):
    for name, script in {"srun": SRUN, "scontrol": '#!/usr/bin/env bash\necho "scontrol $*"\n'}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{environment()['PATH']}", "SLURM_JOB_ID": 77, "MASTER_PORT": free_port()}
    words = [shutil.which("bash"), ROOT / "launch" / "slurm.sh", *runs.flags(max_steps=100)]
    process = start(*words, **variables)
    wait_for_updates(runs["run"], process)
    max(psutil.Process(process.pid).children(recursive=True), key=lambda rank: rank.pid).send_signal(signal.SIGUSR1)
    status, output = finish(process)
    assert status == 75 and "scontrol requeue 77" in output

    process = start(*words, **variables)
    while (runs["run"].path / "summary.json").exists():  # until it has taken the folder over
        time.sleep(0.05)
    time.sleep(0.05)
    (runs["run"].path / "STOP").touch()
    status, output = finish(process)
    assert status == 75 and "requeue" not in output
    assert "requeue" not in command(*words, **variables)
    assert runs["run"].summary["world_size"] == 2
    assert_same_run(runs["run"], runs.baseline(max_steps=100), tolerance=1e-3)


@slow
def test_the_translation_script_submits_a_run(runs, tmp_path):
    for name, script in {"srun": SRUN, "sbatch": '#!/usr/bin/env bash\nshift 2\nexec bash "$@"\n'}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{environment()['PATH']}", "SLURM_JOB_ID": 77, "MASTER_PORT": free_port()}
    files = [runs.file(f"{count}.json", translations(count, count)) for count in (9, 3)]
    words = [runs.common["model_name"], *files, runs["run"].path, "--max-new-tokens", 4]
    command(ROOT / "launch" / "slurm_translation.sh", *words, **variables)
    summary = runs["run"].summary
    assert (summary["backend"], summary["steps"]) == ("fsdp", 15) and "chrf" in summary  # three epochs of a tiny set


def test_the_position_comes_from_sruns_environment(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert find_position() is None  # a batch script's own process
    slurm = {"STEP_NUM_TASKS": 11, "STEP_TASKS_PER_NODE": "4(x2),3", "PROCID": 9, "LOCALID": 1, "NODEID": 2}
    for name, value in (slurm | {"JOB_ID": 10, "STEP_NODELIST": "gpu[07-08,12]"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_position() == Position(9, 11, 1, 3, "gpu07", 20070)
    assert [first_host(hosts) for hosts in ("a,b", "r[1-2]n[03,05],x")] == ["a", "r1n03"]


@pytest.mark.parametrize(
    ("loads", "variables", "spins"),
    [
        ([5, 10], {}, "None"),
        ([100, 100], {}, "1000"),
        ([100, 0], {}, "1000"),
        ([100, 0], Position(0, 2, 0, 2, "127.0.0.1", 1).variables(), "None"),  # that is the other rank
        ([100, 100], {"OMP_WAIT_POLICY": "active"}, "None"),
    ],
)
def test_threads_spin_briefly_only_on_a_busy_machine(loads, variables, spins):
    program = f"""
import os, psutil
from trainloop.parallel.environment import spin_briefly_if_busy
psutil.cpu_percent, psutil.cpu_count, os.sched_getaffinity = lambda *_, **__: {loads}, lambda **_: 2, lambda _: {{0, 1}}
spin_briefly_if_busy()
print(os.environ.get("GOMP_SPINCOUNT"))
"""
    assert command(PYTHON, "-c", program, **variables).strip() == spins
