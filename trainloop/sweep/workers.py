"""Runs the legs of one round: in this process, side by side on its devices, or with Ray Tune."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainloop.errors import TrainingError, UsageError
from trainloop.models.loading import keeping_models, start_keeping_models
from trainloop.monitor.progress import collecting_warnings
from trainloop.parallel.launcher import start_ray
from trainloop.processes import end_with_parent
from trainloop.sweep.trial import Leg, Outcome, run_leg

logger = logging.getLogger(__name__)

RunLegs = Callable[[list[Leg]], bool]  # False if one was interrupted


class SweepLog:
    """What a sweep shows of its trials: a line for each, and each warning once."""

    def __init__(self) -> None:
        self.shown: set[str] = set()

    @contextmanager
    def only_warnings(self) -> Iterator[None]:
        with collecting_warnings() as warnings:
            yield
        self._warn(warnings)

    def show(self, leg: Leg, outcome: Outcome) -> None:
        name, score = leg.settings["run_name"], outcome.score
        if score and score.has_diverged:  # its warnings say the same, with advice for a single run
            logger.info("%s: diverged after %d updates.", name, score.steps)
            return
        if score:
            logger.info("%s: %s %.4g after %d updates.", name, score.metric, score.value, score.steps)
        self._warn(outcome.warnings, prefix=f"{name}: ")

    def _warn(self, warnings: Iterable[str], prefix: str = "") -> None:
        for warning in warnings:
            if warning not in self.shown:
                self.shown.add(warning)
                logger.warning("%s%s", prefix, warning)


@contextmanager
def workers(devices: int | None, ray_address: str | None = None, log: SweepLog | None = None) -> Iterator[RunLegs]:
    """Each trial has one device. By default all GPUs are used."""
    count = devices or torch.cuda.device_count() or 1
    if 0 < torch.cuda.device_count() < count and not ray_address:
        raise UsageError(f"--num-devices is {count}, and there are {torch.cuda.device_count()} GPUs. Lower it.")
    log = log or SweepLog()
    if ray_address:
        with _on_ray(ray_address, log) as run_legs:
            yield run_legs
    elif count > 1:
        with _on_devices(count, log) as run_legs:
            yield run_legs
    else:
        with keeping_models():
            yield lambda legs: all(_is_done(leg, run_leg(leg), log) for leg in legs)


def _is_done(leg: Leg, outcome: Outcome, log: SweepLog) -> bool:
    log.show(leg, outcome)
    return outcome.score is not None


@contextmanager
def _on_devices(count: int, log: SweepLog) -> Iterator[RunLegs]:
    context = multiprocessing.get_context("spawn")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    devices: Any = context.SimpleQueue()
    for index in range(count):
        devices.put(visible[index % len(visible)])
    threads = max(1, torch.get_num_threads() // count)
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, _start_worker, (devices, threads))

    def run_legs(legs: list[Leg]) -> bool:
        waiting, running = list(legs), dict[Future[Outcome], Leg]()
        try:
            while waiting or running:
                while waiting and len(running) < count:  # the pool would start any further ones even after a stop
                    leg = waiting.pop(0)
                    running[pool.submit(run_leg, leg)] = leg
                done, _ = wait(running, return_when=FIRST_COMPLETED)
                if not all(_is_done(running.pop(future), future.result(), log) for future in done):
                    return False
        except BrokenProcessPool:
            raise TrainingError("A trial was killed, perhaps for lack of memory. Run again with --resume.") from None
        return True

    try:
        yield run_legs
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()  # one that is training saves first
        raise
    finally:
        pool.shutdown()


def _start_worker(devices: Any, threads: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"] = devices.get(), str(threads)
    torch.set_num_threads(threads)
    start_keeping_models()
    end_with_parent(signal.SIGKILL)  # an orphan would keep its trial's lock


@contextmanager
def _on_ray(address: str, log: SweepLog) -> Iterator[RunLegs]:
    start_ray(None if address == "local" else address)
    import ray
    from ray import tune

    def run_legs(legs: list[Leg]) -> bool:
        def trial(config: dict[str, int]) -> dict[str, Any]:
            start_keeping_models()
            return {"outcome": run_leg(legs[config["leg"]])}

        class Show(tune.Callback):
            def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
                if _is_done(legs[trial.config["leg"]], result["outcome"], log):
                    done.append(trial)

        done: list[Any] = []
        resources = {"gpu": 1} if ray.cluster_resources().get("GPU") else {"cpu": 1}
        with TemporaryDirectory(dir=legs[0].score_file.parent) as storage:  # all nodes share that folder
            results = tune.Tuner(
                tune.with_resources(trial, resources),
                param_space={"leg": tune.grid_search(list(range(len(legs))))},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=tune.RunConfig(storage_path=storage, verbose=0, callbacks=[Show()]),
            ).fit()
            if results.errors:
                raise TrainingError(f"A trial has failed: {results.errors[0]}")
            return len(done) == len(legs)

    try:
        yield run_legs
    finally:
        ray.shutdown()
