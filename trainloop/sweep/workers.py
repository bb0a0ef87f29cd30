"""Trains and scores segments of trials: in this process, side by side on its devices, or with Ray Tune."""

import json
import logging
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainloop.checkpoint.atomic import write_file
from trainloop.checkpoint.folder import FINISHED, OutputFolder
from trainloop.checkpoint.format import read_manifest
from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.errors import Diverged, TrainingError, UsageError
from trainloop.models.loading import keeping_models, start_keeping_models
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.events import Event, read_events
from trainloop.monitor.progress import collecting_warnings
from trainloop.monitor.report import describe_divergence
from trainloop.parallel.launcher import start_ray
from trainloop.processes import end_with_parent
from trainloop.sweep.scoring import Score, TestRows, evaluate_checkpoint, score_of
from trainloop.training.loop import Trainer
from trainloop.training.run import Run

logger = logging.getLogger(__name__)

FEWEST_STEPS_TO_DIVERGE = 4  # with fewer, one hard batch would decide


@dataclass
class Segment:
    """An ordinary run that resumes a trial, trains it up to a share of its length, and is then scored."""

    settings: dict[str, Any]
    share: float
    score_file: Path
    is_a_search: bool  # it is scored by its loss, and exports nothing
    sweep_started: float  # on the wall clock, which all nodes share; --max-time counts from there
    stop_file: Path
    scoring_settings: dict[str, Any]
    test_rows: TestRows | None = None  # None for all
    first_step: int = 0  # that of --start-from

    def score(self) -> Score | None:
        """None until it has been run."""
        return Score(**json.loads(self.score_file.read_bytes())) if self.score_file.exists() else None


RunSegments = Callable[[list[Segment]], bool]  # False if one was interrupted


@dataclass
class Outcome:
    score: Score | None  # None if a signal or a time limit has interrupted it. Run again, it goes on from there.
    warnings: list[str]


def run_segment(segment: Segment) -> Outcome:
    with collecting_warnings() as warnings:
        score = _train_and_score(segment)
    release_memory()  # a model is held by cycles, and Python's collector does not know how large it is
    if score:
        write_file(segment.score_file, json.dumps(asdict(score)))
    return Outcome(score, warnings)


def config_of(settings: dict[str, Any]) -> Config:
    """They hold all that a parent's config.yaml has given, so that file is not read again and need not exist."""
    others = {name: value for name, value in settings.items() if name != "start_from"}
    return config_from_dict(others, fallback={"start_from": settings.get("start_from")}, required=())


def _train_and_score(segment: Segment) -> Score | None:
    started = time.monotonic() - (time.time() - segment.sweep_started)
    run = Run(config_of(segment.settings), started, stop_file=segment.stop_file)
    try:
        summary = run.execute(train=partial(_train, segment))
    except Diverged:
        assert run.trainer is not None
        return Score(run.trainer.state.step, has_diverged=True)
    if summary["status"] == "interrupted" or (run.trainer and run.trainer.stopping.signal.received):
        return None
    checkpoint = run.folder.checkpoints[summary["exported_step"] or summary["steps"]]
    if not checkpoint.is_dir():
        raise UsageError(f"{checkpoint} is gone, so its trial cannot be scored. Begin anew with --overwrite.")
    folder, trained_on = run.folder, run.plan.data.train
    del run
    release_memory()

    scored = evaluate_checkpoint(checkpoint, config_of(segment.scoring_settings), trained_on, segment.test_rows)
    score = score_of(summary["steps"], *scored, prefers_loss=segment.is_a_search)
    score.is_finished = segment.is_a_search or summary["status"] in FINISHED
    score.has_diverged |= _divergence(folder, read_manifest(checkpoint)["settings"]["global_batch_size"]) is not None
    return score


def _divergence(folder: OutputFolder, rows_per_update: int) -> str | None:
    steps = [event for event in read_events(folder.metrics) if event["event"] == "step"]
    return describe_divergence(steps, rows_per_update)


def _train(segment: Segment, trainer: Trainer) -> str:
    def step_at(share: float) -> int:
        return segment.first_step + math.ceil(share * (trainer.batches.total_steps - segment.first_step))

    def stop_if_diverged(event: Event) -> None:
        """Halfway, since a spike at the end of the warm-up often passes."""
        is_due = event["event"] == "step" and event["step"] == max(step_at(0.5), FEWEST_STEPS_TO_DIVERGE)
        if is_due and (divergence := _divergence(trainer.checkpointer.folder, trainer.config.batch.global_batch_size)):
            raise Diverged(divergence)

    trainer.log.recorder.sinks.append(stop_if_diverged)
    status = trainer.train(pause_at=step_at(segment.share))
    return "paused" if segment.is_a_search and status != "interrupted" else status


class SweepLog:
    """What a sweep shows of its trials: a line for each, and each warning once."""

    def __init__(self) -> None:
        self.shown: set[str] = set()

    @contextmanager
    def only_warnings(self) -> Iterator[None]:
        with collecting_warnings() as warnings:
            yield
        self._warn(warnings)

    def record(self, segment: Segment, outcome: Outcome) -> bool:
        """Returns whether the segment has reached its end."""
        name, score = segment.settings["run_name"], outcome.score
        if score and score.has_diverged:  # its warnings say the same, with advice for a single run
            logger.info("%s: diverged after %d updates.", name, score.steps)
            return True
        if score:
            logger.info("%s: %s %.4g after %d updates.", name, score.metric, score.value, score.steps)
        self._warn(outcome.warnings, prefix=f"{name}: ")
        return score is not None

    def _warn(self, warnings: Iterable[str], prefix: str = "") -> None:
        for warning in warnings:
            if warning not in self.shown:
                self.shown.add(warning)
                logger.warning("%s%s", prefix, warning)


@contextmanager
def workers(devices: int | None, ray_address: str | None = None, log: SweepLog | None = None) -> Iterator[RunSegments]:
    """Each trial has one device. By default all GPUs are used."""
    count = devices or torch.cuda.device_count() or 1
    if 0 < torch.cuda.device_count() < count and not ray_address:
        raise UsageError(f"--num-devices is {count}, and there are {torch.cuda.device_count()} GPUs. Lower it.")
    log = log or SweepLog()
    if ray_address:
        with _on_ray(ray_address, log) as run_segments:
            yield run_segments
    elif count > 1:
        with _on_devices(count, log) as run_segments:
            yield run_segments
    else:
        with keeping_models():
            yield lambda segments: all(log.record(segment, run_segment(segment)) for segment in segments)


@contextmanager
def _on_devices(count: int, log: SweepLog) -> Iterator[RunSegments]:
    context = multiprocessing.get_context("spawn")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    devices: Any = context.SimpleQueue()
    for index in range(count):
        devices.put(visible[index % len(visible)])
    threads = max(1, torch.get_num_threads() // count)
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, context, _start_worker, (devices, threads))

    def run_segments(segments: list[Segment]) -> bool:
        waiting, running = list(segments), dict[Future[Outcome], Segment]()
        try:
            while waiting or running:
                while waiting and len(running) < count:  # the pool would start any further ones even after a stop
                    segment = waiting.pop(0)
                    running[pool.submit(run_segment, segment)] = segment
                done, _ = wait(running, return_when=FIRST_COMPLETED)
                if not all(log.record(running.pop(future), future.result()) for future in done):
                    return False
        except BrokenProcessPool:
            raise TrainingError("A trial was killed, perhaps for lack of memory. Run again with --resume.") from None
        return True

    try:
        yield run_segments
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
def _on_ray(address: str, log: SweepLog) -> Iterator[RunSegments]:
    start_ray(None if address == "local" else address)
    import ray
    from ray import tune

    def run_segments(segments: list[Segment]) -> bool:
        def trial(config: dict[str, int]) -> dict[str, Any]:
            start_keeping_models()
            return {"outcome": run_segment(segments[config["segment"]])}

        class Show(tune.Callback):
            def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
                if log.record(segments[trial.config["segment"]], result["outcome"]):
                    done.append(trial)

        done: list[Any] = []
        resources = {"gpu": 1} if ray.cluster_resources().get("GPU") else {"cpu": 1}
        with TemporaryDirectory(dir=segments[0].score_file.parent) as storage:  # all nodes share that folder
            results = tune.Tuner(
                tune.with_resources(trial, resources),
                param_space={"segment": tune.grid_search(list(range(len(segments))))},
                tune_config=tune.TuneConfig(reuse_actors=True),
                run_config=tune.RunConfig(storage_path=storage, verbose=0, callbacks=[Show()]),
            ).fit()
            if results.errors:
                raise TrainingError(f"A trial has failed: {results.errors[0]}")
            return len(done) == len(segments)

    try:
        yield run_segments
    finally:
        ray.shutdown()
