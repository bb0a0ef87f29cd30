"""Calls reward functions as TRL does, but once for each group, so that no layout of ranks can change what they see."""

import asyncio
import copy
import inspect
import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import Any

import regex

from trainloop.config.config import Config
from trainloop.config.groups import DataSettings
from trainloop.config.objects import find_function
from trainloop.config.setting import PATTERN, is_code
from trainloop.config.tasks.grpo import GrpoSettings, JudgeSettings, is_reward_model
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import arguments_for
from trainloop.data.text.conversation import Call, Message, make_turn
from trainloop.data.text.messages import read_turns
from trainloop.data.text.prompts import as_turns, make_conversation
from trainloop.data.text.tools import read_tools
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.grading.metrics import SCORES
from trainloop.grading.questions import after_reasoning, as_said, final_answer
from trainloop.grading.row_metrics import Case, Said
from trainloop.grading.tool_calls import CallTurn
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import Source
from trainloop.tasks.episodes import Episode
from trainloop.tasks.grpo.rows import call_turn_for, references_for
from trainloop.tasks.judge.judges import Judge, Judgement, open_judge
from trainloop.tasks.reward import RewardModel
from trainloop.tasks.snapshots import open_model
from trainloop.user_code import UserCall, results_of

logger = logging.getLogger(__name__)

Values = list[float | None]  # one for each answer; None where a reward does not apply
SECONDS_FOR_A_PATTERN = 2


@dataclass
class Group:
    """A prompt with its answers."""

    source: str
    row: dict[str, Any]  # an example's `extra`: its "prompt", other "columns", and any "reference" or "context"
    texts: list[str]
    ids: list[list[int]]
    episodes: Sequence[Episode] = ()  # if tools were run; `texts` are then the last answers
    calls: Sequence[tuple[Call, ...]] = ()  # of each answer, if the prompt shows tools that are not run
    call_turns: Sequence[CallTurn] = ()  # each answer's first turn, if the row says which calls it should make
    logged: dict[tuple[str, str], list[Any]] = field(default_factory=dict)  # by reward and column
    judgements: Sequence[Judgement] = ()  # for --reward judge

    def as_messages(self) -> list[tuple[list[Message], list[Message]]]:
        """Each answer's prompt, and all that followed it. They are copies."""
        if self.episodes:
            chats = [(each.prompt.turns, each.turns) for each in self.episodes if each.prompt]
            messages = [tuple([turn.as_message() for turn in turns] for turns in chat) for chat in chats]
        else:
            prompt = self.row["prompt"]
            if isinstance(prompt, str):
                prompt = [make_turn("user", prompt).as_message()]
            answers = zip(self.texts, self.calls or repeat(()), strict=False)
            messages = [(prompt, [make_turn("assistant", text, calls=calls).as_message()]) for text, calls in answers]
        return [(copy.deepcopy(prompt), copy.deepcopy(answers)) for prompt, answers in messages]

    def to_judge(self, settings: DataSettings) -> list[tuple[Case, Sequence[Said]]]:
        """Each whole prompt with its answers, which keep their calls and results, but not their reasoning."""
        references = [text for text in references_for("judge", self.row) if text]
        if self.episodes:  # an environment may pose each another problem
            return [
                (Case(episode.prompt, references), [tuple(turn.with_parts(turn.text) for turn in episode.turns)])
                for episode in self.episodes
                if episode.prompt
            ]
        prompt = self.row["prompt"]
        if "context" in self.row:
            turns = as_turns(prompt) if isinstance(prompt, str) else read_turns(prompt, "prompt")
            prompt = make_conversation(self.row["context"], turns, settings)
        return [(Case(prompt, references), list(map(after_reasoning, self.texts)))]

    def log_extra(self, reward: str, column: str, values: Iterable[Any]) -> None:
        """As in TRL, several calls add up to one column."""
        as_json = json.dumps(list(values), default=lambda value: getattr(value, "tolist", value.__str__)())
        self.logged.setdefault((reward, str(column)), []).extend(json.loads(as_json))

    def logged_columns(self) -> dict[tuple[str, str], list[Any]]:
        """If a column has not one value for each answer, nothing says whose each is. Then all answers get them all."""
        count = len(self.texts)
        return {key: values if len(values) == count else [values] * count for key, values in self.logged.items()}


def group_of(row: Example, episodes: list[Episode], model: LanguageModel) -> Group:
    texts, calls = [], []
    for episode in episodes:
        last = episode.answers[-1]
        before, ids = episode.prompt_ids + episode.ids[: -len(last.ids)], last.ids_without_stop
        ends_in_a_call = episode.turns and episode.turns[-1].calls
        texts.append("" if ends_in_a_call else as_said(model, before, ids))
        if model.uses_tools and model.is_chat and not episode.turns:
            tools = read_tools(json_list(row.extra["columns"].get("tools") or [], "tools"), "tools", [])
            calls.append(model.replies.parse(before, ids, tools).calls)
    played = [episode for episode in episodes if episode.turns]
    call_turns = [_first_turn(row, episode, model) for episode in episodes if row.extra.get("wanted")]
    return Group(row.source, row.extra, texts, [episode.ids for episode in episodes], played, calls, call_turns)


def _first_turn(row: Example, episode: Episode, model: LanguageModel) -> CallTurn:
    if episode.turns:
        return call_turn_for(row.extra, episode.turns[0], episode.stopped)
    generated = model.replies.parse(episode.prompt_ids, episode.ids_without_stop, row.extra["wanted"]["tools"])
    return call_turn_for(row.extra, generated, episode.stopped)


@dataclass(frozen=True)
class Progress:
    """A reward function gets it as TRL's `trainer_state`."""

    global_step: int  # updates done
    max_steps: int


@dataclass
class Reward:
    name: str
    weight: float
    function: Callable[[Group, Progress], Any]

    def call_on(self, group: Group, progress: Progress) -> UserCall:
        advice = "Text prompts give text; if it expects messages, add --reward-format messages."
        return UserCall(
            f"The reward {self.name}",
            f"on the answers to {group.source}",
            partial(self.function, group, progress),
            advice=advice if isinstance(group.row["prompt"], str) else "",
        )


class Rewards:
    def __init__(self, config: Config, of_environments: Sequence[str] = ()) -> None:
        """`of_environments` names the classes that have a get_reward."""
        settings = config.own(GrpoSettings)
        if not (settings.reward or of_environments):
            raise UsageError("--task grpo needs a --reward, such as number or file.py:function. No export brings code.")
        self.columns: set[str] = set()  # of any row; a row that lacks one has None there
        self.as_messages = settings.reward_format == "messages"
        self.logged: dict[str, list[float]] = defaultdict(list)  # what functions have given to `log_metric`
        self.rewards: list[Reward] = []
        self.reward_models: list[RewardModel] = []
        self.judge: Judge | None = None
        self._data_settings = config.data
        self._has_warned_of_the_judge = False
        times_named = Counter(["time"])  # an event has a reward_time already
        found = [self._find(spec, config) for spec in settings.reward or []]
        found += [(name, partial(_of_environment, name)) for name in of_environments]
        for (name, call), weight in zip(found, chain(settings.reward_weights or [], repeat(1.0)), strict=False):
            times_named[name] += 1
            numbered = name if times_named[name] == 1 else f"{name}_{times_named[name]}"
            self.rewards.append(Reward(numbered, weight, call))

    def find_columns(self, data: Data) -> None:
        self.columns = {name for part in data.parts for row in part.extras() for name in row["columns"]}

    def load(self, setup: DeviceSetup, data: Data) -> None:
        self.find_columns(data)
        for model in self.reward_models:
            model.load(setup.device, setup.precision)
        if self.judge:
            self.judge.load(DeviceSetup(setup.device, setup.precision))

    def sources(self) -> list[Source]:
        """Of the models that it loads."""
        sources = [model.classifier.source for model in self.reward_models]
        return [*sources, self.judge.source] if self.judge and self.judge.source else sources

    def __call__(self, groups: Sequence[Group], progress: Progress, is_test: bool = False) -> list[dict[str, Values]]:
        """For each group, the values by the reward's name. Functions that are async wait side by side."""
        if self.judge and self.judge.is_loaded and groups:
            where = f"on the answers to {abridge((group.source for group in groups), 3)}"
            rate = partial(self._rate, self.judge, groups, is_test)
            results_of([UserCall("The judge", where, rate, has_own_limit=True)])
        pairs = [(group, reward) for group in groups for reward in self.rewards]
        calls = [reward.call_on(group, progress) for group, reward in pairs]
        results_of(calls)
        checked = iter([_checked(call, len(group.texts)) for call, (group, _) in zip(calls, pairs, strict=True)])
        return [{reward.name: next(checked) for reward in self.rewards} for _ in groups]

    def _rate(self, judge: Judge, groups: Sequence[Group], is_test: bool) -> None:
        """All groups at once. Training samples anew each time, so the cache would only grow by its replies."""
        cases = [case for group in groups for case in group.to_judge(self._data_settings)]
        in_order = iter(judge.rate(cases, keeps_replies=is_test))
        for group in groups:
            judgements = [next(in_order) for _ in group.texts]
            for judgement in judgements:
                if judgement.is_outage:
                    raise TrainingError(f"{judgement.failure}. Check its server")
                if judgement.score is None and not self._has_warned_of_the_judge:
                    self._has_warned_of_the_judge = True
                    ending = "".join(judgement.reasons)[-200:]
                    logger.error(
                        "The judge gives no score to an answer to %s. Its reply ends: %r", group.source, ending
                    )
                self.logged["judge_unread"].append(judgement.score is None)
            group.judgements = judgements
            group.log_extra("judge", "judge_reason", ["".join(each.reasons) for each in judgements])

    def total(self, values: dict[str, Values]) -> Values:
        """The weighted sum of those that apply, or None if none does."""
        totals: Values = []
        for of_answer in zip(*(values[reward.name] for reward in self.rewards), strict=True):
            pairs = zip(self.rewards, of_answer, strict=True)
            weighted = [reward.weight * value for reward, value in pairs if value is not None]
            totals.append(math.fsum(weighted) if weighted else None)
        return totals

    def _find(self, spec: str, config: Config) -> tuple[str, Callable[[Group, Progress], Any]]:
        """With its name in the metrics."""
        if is_code(spec):
            name = spec.rpartition(":")[2]
            return name, self._users(name, find_function(spec, "--reward", "reward", config.objects))
        if spec == "judge":
            if not config.own(JudgeSettings).judge:
                raise UsageError(
                    "--reward judge needs a model, and no export brings one. Name it with --judge, and any "
                    "--judge-url and --judge-prompt. For a reward model in a folder of that name, write ./judge."
                )
            self.judge = open_judge(config.own(JudgeSettings), config)
            return spec, partial(_of_judge, self.judge)
        if not is_reward_model(spec):
            return "pattern" if spec.startswith(PATTERN) else spec, _built_in(spec)
        model = RewardModel(open_model(spec, None, config.model.trust_remote_code), config.data.cache_dir)
        self.reward_models.append(model)
        return "model", lambda group, _progress: model(group.row["prompt"], group.row.get("context", {}), group.texts)

    def _users(self, name: str, function: Callable[..., Any]) -> Callable[[Group, Progress], Any]:
        if "solution_str" in inspect.signature(function).parameters:
            return lambda group, _progress: _call_as_verl_does(function, group)
        return lambda group, progress: function(**arguments_for(function, self._arguments(name, group, progress)))

    def _arguments(self, reward: str, group: Group, progress: Progress) -> dict[str, Any]:
        """Copies, which the function may change."""
        prompt, columns = group.row["prompt"], dict.fromkeys(self.columns) | group.row["columns"]
        arguments: dict[str, Any] = {name: [copy.deepcopy(cell) for _ in group.texts] for name, cell in columns.items()}
        if isinstance(prompt, str) and not (self.as_messages or group.episodes):
            arguments |= {"prompts": [prompt] * len(group.texts), "completions": list(group.texts)}
        else:
            prompts, completions = zip(*group.as_messages(), strict=True)
            arguments |= {"prompts": list(prompts), "completions": list(completions)}
        if group.episodes and group.row["environment"]:
            arguments["environments"] = [episode.environment for episode in group.episodes]
        return arguments | {
            "completion_ids": copy.deepcopy(group.ids),
            "trainer_state": progress,
            "log_metric": lambda name, value: self.logged[name].append(float(value)),
            "log_extra": partial(group.log_extra, reward),
        }


def _of_judge(judge: Judge, group: Group, _progress: Progress) -> Values:
    rewards = [judge.reward_if_unread if each.score is None else each.score for each in group.judgements]
    return rewards or [None] * len(group.texts)  # `trainloop check` loads no weights


def _of_environment(name: str, group: Group, _progress: Progress) -> Values:
    rewards = [
        episode.environment_reward if type(episode.environment).__name__ == name else None for episode in group.episodes
    ]
    return rewards or [None] * len(group.texts)


def _call_as_verl_does(function: Callable[..., Any], group: Group) -> Any:
    """Once for each answer. It returns a number, or a dict with one as "score"."""
    row = group.row
    arguments = {name: row["columns"].get(name) for name in ("data_source", "extra_info")}
    arguments["ground_truth"] = row.get("structured_reference", row.get("reference"))
    arguments = arguments_for(function, arguments)
    results = [function(solution_str=text, **copy.deepcopy(arguments)) for text in group.texts]

    def scores(results: Sequence[Any]) -> list[Any]:
        return [result["score"] if isinstance(result, dict) else result for result in results]

    async def awaited_scores() -> list[Any]:
        return scores(await asyncio.gather(*results))

    return awaited_scores() if inspect.iscoroutinefunction(function) else scores(results)


def _built_in(spec: str) -> Callable[[Group, Progress], Values]:
    def values(group: Group, _progress: Progress) -> Values:
        if spec.startswith(PATTERN):
            return [_matches(spec.removeprefix(PATTERN), text) for text in group.texts]
        if spec == "tool_call":
            return [float(turn.is_right) for turn in group.call_turns] or [None] * len(group.texts)
        return [built_in_score(spec, text, group.row) for text in group.texts]

    return values


def built_in_score(reward: str, text: str, row: dict[str, Any]) -> float | None:
    """None if it can read none of the row's references."""
    references = ["null"] if reward == "json_valid" else references_for(reward, row)
    scores = [SCORES[reward](final_answer(text), reference) for reference in references]
    return max((score for score in scores if score is not None), default=None)


def _matches(pattern: str, text: str) -> float:
    try:
        return float(regex.search(pattern, text, regex.DOTALL, timeout=SECONDS_FOR_A_PATTERN) is not None)
    except TimeoutError:
        raise UsageError(
            f"{PATTERN}{pattern} takes over {SECONDS_FOR_A_PATTERN} seconds on {text[:80]!r}. Write it without a "
            "repeat inside a repeat"
        ) from None


def _checked(call: UserCall, count: int) -> Values:
    values = call.value.tolist() if hasattr(call.value, "tolist") else call.value
    if not isinstance(values, list | tuple):
        raise call.fault(f"returns {str(call.value)[:80]!r}. Return a list.")
    if len(values) != count:
        raise call.fault(f"returns {len(values)} values for {count} answers. Return one for each.")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise call.fault(f"returns {repr(value)[:80]}. Return finite numbers, or None.")
    return [None if value is None else float(value) for value in values]
