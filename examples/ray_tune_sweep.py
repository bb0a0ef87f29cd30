"""A Ray Tune sweep over the learning rate. Run it from the repository's root: python examples/ray_tune_sweep.py"""

import sys
from pathlib import Path

import ray.train
import ray.tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from trainloop.ray_train import start_ray, train_loop_per_worker

OUT = Path("runs/sweep").absolute()
SETTINGS = {
    "model_name": sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M",
    "train_path": str(Path(__file__).with_name("orders_train.jsonl").absolute()),
    "test_path": str(Path(__file__).with_name("orders_test.jsonl").absolute()),
    "lora": True,
    "max_steps": 10,
    "warmup_steps": 2,
    "global_batch_size": 8,
    "overwrite": True,
}


def trial(point):
    name = ray.tune.get_context().get_trial_id()
    TorchTrainer(
        train_loop_per_worker,
        train_loop_config=SETTINGS | {"lr": point["lr"], "output_dir": str(OUT / f"lr-{point['lr']}")},
        scaling_config=ray.train.ScalingConfig(num_workers=1, use_gpu="GPU" in ray.cluster_resources()),
        run_config=ray.train.RunConfig(name=name, storage_path=str(OUT / "ray"), callbacks=[TuneReportCallback()]),
    ).fit()


start_ray(min_cpus=2)  # one for the trial's driver, one for its worker
results = ray.tune.Tuner(
    trial,
    param_space={"lr": ray.tune.grid_search([1e-4, 1e-3, 3e-3])},
    tune_config=ray.tune.TuneConfig(metric="perplexity", mode="min", max_concurrent_trials=1),
    run_config=ray.tune.RunConfig(storage_path=str(OUT / "tune"), verbose=0),
).fit()
for result in results:
    print(f"lr {result.config['lr']}: perplexity {result.metrics['perplexity']:.3f}")
print("Best rate:", results.get_best_result().config["lr"])
