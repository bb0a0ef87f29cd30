"""Calls reward functions as TRL does, but once for each group, so that no layout of ranks can change what they see."""

import asyncio
import copy
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trainloop.config.config import Config
from trainloop.config.setting import PATTERN, is_code
from trainloop.data.io.files import column_name
from trainloop.errors import TrainingError, UsageError, describe
from trainloop.tasks.answers.metrics import SCORES
from trainloop.tasks.grpo.settings import GrpoSettings, is_reward_model
from trainloop.tasks.reward.judge import Judge
from trainloop.tasks.user_code import find_by_path

Values = list[float | None]  # one for each answer; None where a reward does not apply


@dataclass
class Group:
    """A prompt with its answers."""

    source: str
    row: dict[str, Any]  # an example's `extra`: its "prompt", other "columns", and any "reference" or "context"
    texts: list[str]
    ids: list[list[int]]


@dataclass
class Reward:
    name: str
    weight: float
    call: Callable[[Group, int], Any]  # with the number of updates done


class Rewards:
    def __init__(self, config: Config) -> None:
        settings = config.own(GrpoSettings)
        if not settings.reward:
            raise UsageError("--task grpo needs a --reward, such as number or file.py:function. No export brings code.")
        self.columns: set[str] = set()  # of any row; a row that lacks one has None there
        self.total_steps = 0
        self.rewards: list[Reward] = []
        self.judges: list[Judge] = []
        times_named: Counter[str] = Counter()
        for spec, weight in zip(settings.reward, settings.reward_weights or [1.0] * len(settings.reward), strict=True):
            name, call = self._find(spec, config)
            times_named[name] += 1
            numbered = name if times_named[name] == 1 else f"{name}_{times_named[name]}"
            self.rewards.append(Reward(numbered, weight, call))
        # Functions that wait for a server often keep a client, which belongs to one event loop.
        self._loop: asyncio.AbstractEventLoop | None = None

    def __call__(self, groups: Sequence[Group], steps_done: int) -> list[dict[str, Values]]:
        """For each group, the values by the reward's name. Functions that are async wait side by side."""
        calls = [(group, reward) for group in groups for reward in self.rewards]
        results = []
        for group, reward in calls:
            try:
                results.append(reward.call(group, steps_done))
            except Exception as error:
                raise _failure(reward, group, error) from error
        if any(map(inspect.isawaitable, results)):
            self._loop = self._loop or asyncio.new_event_loop()
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread is running a loop already
                results = thread.submit(self._loop.run_until_complete, _awaited(calls, results)).result()

        checked = iter(
            [_checked(reward, group, result) for (group, reward), result in zip(calls, results, strict=True)]
        )
        return [{reward.name: next(checked) for reward in self.rewards} for _ in groups]

    def total(self, values: dict[str, Values]) -> Values:
        """The weighted sum of those that apply, or None if none does."""
        totals: Values = []
        for of_answer in zip(*(values[reward.name] for reward in self.rewards), strict=True):
            pairs = zip(self.rewards, of_answer, strict=True)
            weighted = [reward.weight * value for reward, value in pairs if value is not None]
            totals.append(math.fsum(weighted) if weighted else None)
        return totals

    def _find(self, spec: str, config: Config) -> tuple[str, Callable[[Group, int], Any]]:
        """With its name in the metrics."""
        if is_code(spec):
            return spec.rpartition(":")[2], self._users(spec)
        if not is_reward_model(spec):
            return "pattern" if spec.startswith(PATTERN) else spec, _built_in(spec)
        judge = Judge(spec, config.model.trust_remote_code, config.data.cache_dir)
        self.judges.append(judge)
        return "model", lambda group, _steps_done: judge(group.row["prompt"], group.row.get("context", {}), group.texts)

    def _users(self, path: str) -> Callable[[Group, int], Any]:
        function = find_by_path(path, "--reward", "reward")
        if not callable(function):
            location, _, name = path.rpartition(":")
            raise UsageError(f"{location} has no function called {name}. Check --reward.")
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def call(group: Group, steps_done: int) -> Any:
            arguments = self._arguments(group, steps_done)
            # Columns have lost their capitals by now.
            named = {name: arguments[column_name(name)] for name in parameters if column_name(name) in arguments}
            return function(**arguments | named if takes_any else named)

        return call

    def _arguments(self, group: Group, steps_done: int) -> dict[str, Any]:
        """Copies, which the function may change."""
        prompt, columns = group.row["prompt"], dict.fromkeys(self.columns) | group.row["columns"]
        arguments: dict[str, Any] = {
            name: [copy.deepcopy(value) for _ in group.texts] for name, value in (columns | {"prompts": prompt}).items()
        }
        as_messages = [[{"role": "assistant", "content": text}] for text in group.texts]
        return arguments | {
            "completions": list(group.texts) if isinstance(prompt, str) else as_messages,
            "completion_ids": copy.deepcopy(group.ids),
            "trainer_state": SimpleNamespace(global_step=steps_done, max_steps=self.total_steps),
            "log_metric": _ignore,
            "log_extra": _ignore,
        }


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _built_in(spec: str) -> Callable[[Group, int], Values]:
    def matches(group: Group, _steps_done: int) -> Values:
        return [float(re.search(spec.removeprefix(PATTERN), text, re.DOTALL) is not None) for text in group.texts]

    def scores(group: Group, _steps_done: int) -> Values:
        reference = "null" if spec == "json_valid" else group.row["reference"]
        return [SCORES[spec](text.rpartition("</think>")[2].strip(), reference) for text in group.texts]

    return matches if spec.startswith(PATTERN) else scores


async def _awaited(calls: list[tuple[Group, Reward]], results: list[Any]) -> list[Any]:
    async def finish(group: Group, reward: Reward, result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise _failure(reward, group, error) from error

    return await asyncio.gather(*(finish(*call, result) for call, result in zip(calls, results, strict=True)))


def _failure(reward: Reward, group: Group, error: Exception) -> TrainingError:
    return _fault(reward, group, f"fails with {describe(error)}")


def _fault(reward: Reward, group: Group, what: str) -> TrainingError:
    return TrainingError(
        f"The reward {reward.name}, on the answers to {group.source}, {what}. Correct it; --resume then goes on from "
        "the last checkpoint."
    )


def _checked(reward: Reward, group: Group, result: Any) -> Values:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _fault(reward, group, f"returns {str(result)[:80]!r} instead of a list")
    if len(values) != len(group.texts):
        raise _fault(reward, group, f"returns {len(values)} values for {len(group.texts)} answers")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise _fault(reward, group, f"returns {str(value)[:80]}, which is neither a finite number nor None")
    return [None if value is None else float(value) for value in values]
