"""Ray Train: a worker function for your own TorchTrainer, and `python -m trainloop.ray_train`, which builds one."""

import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainloop.config.files import with_absolute_paths
from trainloop.config.flags import config_from_dict
from trainloop.config.parser import settings_parser
from trainloop.errors import EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, exit_status, report
from trainloop.parallel.environment import processes_to_start
from trainloop.parallel.launcher import garbage_collection_paused, start_ray
from trainloop.processes import StopSignal, handling

_UNUSED_GPUS = (
    "the cluster has GPUs, but Ray has given this worker none. "
    "Pass scaling_config=trainloop.ray_train.scaling_config() to the trainer."
)


def train_loop_per_worker(config: Mapping[str, Any]) -> dict[str, Any]:
    """Train as one Ray Train worker. `config` is a plain dict of settings; returns the content of summary.json.

    Evaluations and checkpoints are reported to Ray. A worker that Ray restarts goes on from the last checkpoint.
    """
    with garbage_collection_paused():
        import ray.train

        from trainloop.checkpoint.folder import OutputFolder
        from trainloop.training.run import Run

    started, context = time.monotonic(), ray.train.get_context()
    run_config = config_from_dict(config)
    processes_to_start(run_config.hardware)  # --num-devices must agree with Ray
    folder = OutputFolder(run_config.run.output_dir)
    is_main = context.get_world_rank() == 0

    if is_main and ray.cluster_resources().get("GPU") and not ray.get_gpu_ids():
        print(f"trainloop: {_UNUSED_GPUS}", file=sys.stderr)

    runtime = ray.get_runtime_context()
    run_id = f"{runtime.get_session_name()}/{runtime.get_job_id()}/{context.get_experiment_name()}"
    checkpoint = ray.train.get_checkpoint()
    if checkpoint or folder.run_id() == run_id:  # Ray has restarted this worker
        run_config = run_config.replace(resume=True, overwrite=False)
    if checkpoint and is_main and not folder.checkpoints.steps():  # the folder was lost with its node
        with checkpoint.as_directory() as source:
            folder.checkpoints.adopt(Path(source))

    latest: dict[str, Any] = {}

    def report_to_ray(event: dict[str, Any]) -> None:
        latest.update({name: value for name, value in event.items() if isinstance(value, int | float)})
        # Every rank reports, and equally often: it is a barrier.
        if event["event"] == "eval":
            ray.train.report(dict(latest))
        elif event["event"] == "save":
            with folder.checkpoints.part_of(event["step"], context.get_world_rank()) as part:  # Ray joins the parts
                saved = ray.train.Checkpoint.from_directory(part) if any(part.iterdir()) else None
                ray.train.report(dict(latest), checkpoint=saved)

    return Run(run_config, started, [report_to_ray], run_id).execute()


def _worker(config: dict[str, Any]) -> None:
    """Ray restarts after any error. One that trainloop can explain would only come again, so it is passed on."""
    verdict = Path(config["verdict"])
    if verdict.exists():
        return
    try:
        train_loop_per_worker(config["settings"])
    except (UsageError, TrainingError) as error:
        with suppress(FileExistsError), verdict.open("x") as file:
            json.dump([exit_status(error), str(error)], file)
        raise


def scaling_config(num_workers: int | None = None) -> Any:
    """Ray's ScalingConfig for the cluster at hand: a worker on each GPU, or else one on the CPUs."""
    import ray.train

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
    workers = num_workers or gpus or 1
    if workers > (gpus or cpus):
        raise UsageError(
            f"--num-devices is {workers}, but the Ray cluster has {gpus or cpus} {'GPU' if gpus else 'CPU'}s."
        )
    # Ray gives a worker as many threads as it has CPUs. Beside a GPU, an offloaded optimiser needs them.
    if gpus:
        share = {"GPU": 1, "CPU": min(int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU"))}
    else:
        smallest_node = min(int(node["CPU"]) for node in nodes if node.get("CPU"))
        share = {"CPU": max(1, min(smallest_node, cpus // workers))}
    return ray.train.ScalingConfig(num_workers=workers, use_gpu=gpus > 0, resources_per_worker=share)


def _fit(settings: dict[str, Any], max_failures: int, storage: Path) -> None:
    import ray.train
    from ray.train.torch import TorchTrainer

    verdict = storage / "verdict.json"
    trainer = TorchTrainer(
        _worker,
        train_loop_config={"settings": settings, "verdict": str(verdict)},
        scaling_config=scaling_config(settings.get("num_devices")),
        run_config=ray.train.RunConfig(
            name=storage.name,
            storage_path=str(storage.parent),
            failure_config=ray.train.FailureConfig(max_failures=max_failures),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),  # retention is done in the output folder
        ),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        if not verdict.exists():
            raise TrainingError(f"Ray gave up after {max_failures} restarts. {error}") from None
    if verdict.exists():
        status, message = json.loads(verdict.read_text())
        error_class = UsageError if status == EXIT_USAGE else TrainingError
        raise error_class(message)


def main(argv: Sequence[str] | None = None) -> int:
    parser = settings_parser("python -m trainloop.ray_train", "Fine-tune on Ray Train, with --num-devices workers.")
    parser.add_argument("--ray-address", type=str, help="A cluster to join. Default: $RAY_ADDRESS, or a local one.")
    parser.add_argument("--max-failures", type=int, default=3, help="How often Ray restarts failed workers.")
    try:
        given = parser.parse(sys.argv[1:] if argv is None else argv)
        address, max_failures = given.pop("ray_address", None), given.pop("max_failures")
        config = config_from_dict(given)
        settings = with_absolute_paths(config.explicit_settings())
        start_ray(address, config.hardware.num_devices or 1)
        return _supervise(settings, max_failures)
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


def _supervise(settings: dict[str, Any], max_failures: int) -> int:
    """Signals do not reach Ray's workers, so a request to stop travels through the output folder."""
    import ray

    from trainloop.checkpoint.atomic import explaining_write_errors
    from trainloop.checkpoint.folder import RAY_STORAGE, OutputFolder

    folder, stop = OutputFolder(settings["output_dir"]), StopSignal()
    folder.refuse_links([RAY_STORAGE])
    storage = folder.path / RAY_STORAGE / uuid.uuid4().hex
    with explaining_write_errors(storage, then="run again"):
        storage.mkdir(parents=True)
    pool = ThreadPoolExecutor(1)
    try:
        with handling(stop):
            fitting = pool.submit(_fit, settings, max_failures, storage)
            while not wait([fitting], timeout=0.2).done:
                if stop.received:
                    folder.stop_file.touch()
        fitting.result()
    finally:
        ray.shutdown()
        shutil.rmtree(storage, ignore_errors=True)
        with suppress(OSError):
            storage.parent.rmdir()
        if stop.received:
            folder.stop_file.unlink(missing_ok=True)
    return EXIT_INTERRUPTED if folder.summary().get("status") == "interrupted" else 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # after a second Ctrl-C, the thread that waits for Ray is still there
