"""Carries a plan out: loads the weights, hands them to an engine, and puts the parts of the loop together."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import TrainState
from trainloop.errors import UsageError
from trainloop.models.fast.compiling import restoring_the_compiler
from trainloop.models.flops import peak_flops
from trainloop.models.given import usable_afterwards
from trainloop.monitor.events import Recorder, RedactingRecorder
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.engines.choice import choose_engine
from trainloop.parallel.world import World
from trainloop.tasks.find import sources_of
from trainloop.tasks.snapshots import describe_origin
from trainloop.training.batches import BatchSource, TableSource
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.evaluation import Evaluator
from trainloop.training.forgetting import Forgetting
from trainloop.training.inference import EngineInference
from trainloop.training.loop import Trainer
from trainloop.training.measured_budget import can_measure, measure_budget
from trainloop.training.micro_batches import MicroBatcher
from trainloop.training.outputs import EventLog
from trainloop.training.plan import Plan
from trainloop.training.replay import ReplayRows
from trainloop.training.restore import check_best_metric, keep_scores_comparable, restore
from trainloop.training.stopping import Stopping, Votes
from trainloop.training.stream_source import StreamSource
from trainloop.user_code import supervised


@contextmanager
def build(
    plan: Plan, state: TrainState, world: World, folder: OutputFolder, folder_is_shared: bool, stopping: Stopping
) -> Iterator[Trainer]:
    """A trainer that stands at `state`. Afterwards the libraries and a user's model object are as they were."""
    config, task, data = plan.config, plan.task, plan.data
    engine_class = choose_engine(config.hardware, world.size)
    engine = engine_class(config, world, plan.schedule.total_steps, task.trained_model().hidden_size, plan.compiles)
    with world.main_first():
        for source in sources_of(task):
            source.download()

    compiler = restoring_the_compiler() if plan.compiles else nullcontext()
    users_code = supervised(config.run.code_timeout, stopping.wants_to_leave)
    with compiler, users_code, usable_afterwards(config.objects.model), engine.session():
        torch.manual_seed(config.optim.seed)
        budget = task.load(engine.setup, data)
        manifest = plan.checkpoint.manifest if plan.checkpoint else None
        steps_left = max(0, plan.schedule.total_steps - state.step)
        task.restore_state(manifest.get("task", {}) if manifest else None, steps_left)
        identity = _checked_identity(plan, engine)

        engine.prepare(task)
        world.limit_collectives()  # the engine may have made groups of its own
        engine.check_prepared(task)
        engine.tune_process(budget.is_tight)

        timer = PhaseTimer(world.device)
        batcher = MicroBatcher(task, engine, budget, data.train.shortest(), int(data.train.tokens.max()))
        inference = EngineInference(task, engine, batcher, timer, stopping)
        batches: BatchSource = TableSource(data.train, plan.schedule, inference)
        if plan.streams:
            batches = StreamSource(plan.streams, plan.schedule.total_steps, inference, state.position)
        if config.settings()["replay"] and steps_left:
            batches.replay = ReplayRows.write(replace(inference, stopping=None), data.train)
        description = plan.to_json() | {"identity": identity, "origin": describe_origin(task, data)}
        checkpointer = Checkpointer(folder, task, plan.ranking, engine, batcher, description, folder_is_shared)
        recorder_class = Recorder if task.records_measurements() else RedactingRecorder
        recorder = recorder_class(state.totals, peak_flops(world.device) * world.size)
        trainer = Trainer(
            config=config,
            task=task,
            batches=batches,
            batcher=batcher,
            engine=engine,
            inference=inference,
            evaluator=Evaluator(task, data.tests, plan.grader),
            forgetting=Forgetting(inference),
            checkpointer=checkpointer,
            state=state,
            stopping=stopping,
            votes=Votes(world, stopping, checkpointer, batcher),
            timer=timer,
            log=EventLog(recorder, task, batches, timer),
        )

        needs_budget = not checkpointer.has_budget_in(manifest)
        can_measure_here = world.device.type == "cuda" and can_measure(trainer)
        if world.any(needs_budget) and not world.any(not can_measure_here):  # devices may differ in memory
            measure_budget(trainer, data.train, plan.schedule)
        keep_scores_comparable(trainer, manifest)
        if plan.checkpoint:
            restore(trainer, plan.checkpoint)
        check_best_metric(trainer)
        yield trainer


def _checked_identity(plan: Plan, engine: Engine) -> dict[str, Any]:
    """What tells this run from another besides its plan, such as the fingerprint of the loaded weights."""
    identity = plan.task.identity() | engine.identity() | plan.data.identity()
    if plan.checkpoint:
        plan.checkpoint.check_identity(plan.config, identity)
    if plan.config.objects.given():
        _check_ranks_agree(engine.world, plan.data.fingerprints() | plan.task.identity())
    return identity


def _check_ranks_agree(world: World, fingerprints: dict[str, Any]) -> None:
    """Each rank has built its own objects, perhaps from an unseeded shuffle or initialisation."""
    by_rank = world.gather_lists([fingerprints])
    for rank, theirs in enumerate(by_rank):
        for name, fingerprint in by_rank[0].items():
            if theirs[name] != fingerprint:
                raise UsageError(
                    f"Ranks 0 and {rank} differ in the {name.replace('_', ' ')}. Give every rank the same model, "
                    "and all of the rows in the same order; trainloop divides them itself."
                )
