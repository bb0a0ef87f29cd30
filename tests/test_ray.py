"""Ray Train, on real local clusters."""

import json
import signal
from pathlib import Path

import pytest

from tests.parallel.test_launch import finish, start, wait_for_updates
from tests.runs import LORA, PYTHON, ROOT, assert_same_run, command
from trainloop import ray_train

OWN_TRAINER = """
import json, os, shutil, sys, time
from pathlib import Path
from trainloop.ray_train import start_ray, train_loop_per_worker
start_ray(min_cpus=2)
import ray.train
from ray.train.torch import TorchTrainer

settings, storage = json.loads(sys.argv[1]), Path(sys.argv[2])

def dies_once(config):
    from trainloop.training.loop import Trainer
    train_step = Trainer.train_step
    def dying(self, step):
        with (storage / f"updates-{self.engine.world.rank}").open("a") as log:
            print(step, file=log)
        if step == 3 and self.engine.world.rank == 1 and not (storage / "died").exists():
            (storage / "died").touch()
            time.sleep(5)  # Ray collects reported checkpoints every few seconds
            shutil.rmtree(config["output_dir"] + "/checkpoints")  # as if lost with the node
            os._exit(1)
        return train_step(self, step)
    Trainer.train_step = dying
    train_loop_per_worker(config)

result = TorchTrainer(
    dies_once,
    train_loop_config=settings,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=str(storage), failure_config=ray.train.FailureConfig(max_failures=1)),
).fit()
(storage / "result").write_text(json.dumps([result.metrics, result.checkpoint.path]))
"""


@pytest.mark.slow
def test_a_failed_worker_in_a_users_trainer_restarts_from_rays_checkpoint(runs, tmp_path):
    settings = {"max_steps": 5, "save_steps": 2, "lora_config": LORA}
    command(PYTHON, "-c", OWN_TRAINER, json.dumps(runs.settings(**settings)), tmp_path)
    assert (tmp_path / "updates-1").read_text().split() == ["1", "2", "3", "3", "4", "5"]
    assert_same_run(runs["run"], runs.baseline(**settings))
    metrics, checkpoint = json.loads((tmp_path / "result").read_text())
    assert metrics["perplexity"] == runs["run"].summary["perplexity"]
    assert json.loads(Path(checkpoint, "manifest.json").read_text())["state"]["step"] == 5


@pytest.mark.slow
def test_the_ray_script_with_zero3_stops_early_and_keeps_the_best(runs):
    settings = {"max_steps": 30, "eval_steps": 1, "save_steps": 1, "num_checkpoints_to_keep": 2, "stop_perplexity": 330}
    command(ROOT / "launch" / "ray.sh", *runs.flags(ds_config="zero3", **settings))
    run, alone = runs["run"], runs.baseline(**settings)
    assert_same_run(run, alone)
    assert [run.summary[name] for name in ("status", "backend", "world_size")] == [
        "early_stopped",
        "deepspeed-zero3",
        2,
    ]
    assert run.checkpoints == alone.checkpoints and run.checkpoints[0] > 1


@pytest.mark.slow
def test_the_ray_launcher_follows_the_exit_status_contract(runs):
    launcher = [PYTHON, "-m", "trainloop.ray_train", "-nd", 2]
    assert "bad.jsonl:1" in command(*launcher, *runs.flags("bad", train_path=runs.file("bad.jsonl", [{}])), status=2)
    command(*launcher, *runs.flags("smoke", as_test=True))
    assert_same_run(runs["smoke"], runs.baseline(as_test=True))
    process = start(*launcher, *runs.flags(max_steps=5000))
    wait_for_updates(runs["run"], process)
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 75 and runs["run"].summary["steps"] == runs["run"].checkpoints[-1]


@pytest.mark.slow
def test_the_tune_example_runs(model_folder, tmp_path):
    output = command(PYTHON, ROOT / "examples" / "ray_tune_sweep.py", model_folder(), cwd=tmp_path)
    assert "Best rate: 0.003" in output


def test_a_missing_ray_gets_the_install_line(runs, monkeypatch, capsys):
    monkeypatch.setattr("trainloop.parallel.launcher.find_spec", lambda name: None)
    assert ray_train.main(runs.flags()) == 2
    assert "pip install 'ray[train,tune]'" in capsys.readouterr().err
