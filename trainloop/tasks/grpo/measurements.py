"""What a step's event and an evaluation say about the answers that were sampled for them."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from trainloop.data.example import Example
from trainloop.grading.questions import applies, final_answer
from trainloop.grading.row_metrics import Answer, Counts, RowMetric
from trainloop.grading.tool_calls import TOOL_CALL_METRICS
from trainloop.monitor.rollouts import FIELDS, Rollout
from trainloop.parallel.world import World
from trainloop.tasks.episodes import Episode
from trainloop.tasks.grpo.rewards import Group, Values
from trainloop.tasks.grpo.rows import references_for

logger = logging.getLogger(__name__)

_IN_EVERY_EVENT = ["event", "step", "epoch", "loss", "train_loss_batch", "aux_loss", "kl", "grad_norm", "tokens"]
_IN_EVERY_EVENT += ["learning_rate", "skipped", "rows", "model_flops", "mfu", "sampler_mismatch"]
_PER_EPISODE = ("turns", "tool_calls", "tool_errors")
NEARLY_ALL, OVER_UPDATES = 0.9, 5


@dataclass
class ScoredGroup:
    episodes: list[Episode]
    group: Group
    values: dict[str, Values]  # by reward; "" is their weighted sum
    advantages: list[float]


def measure(groups: list[ScoredGroup], names: list[str], world: World) -> dict[str, float]:
    """Over all ranks' groups. `names` are the keys of their values."""
    keys = ["groups", "flat", "answers", "tokens", "cut_off", "entropy", *_PER_EPISODE]
    sums: Any = Counter(dict.fromkeys([*keys, *(f"{part} {name}" for name in names for part in ("sum", "count"))], 0))
    for scored in groups:
        sums.update(groups=1, flat=not any(scored.advantages), answers=len(scored.episodes))
        for episode in scored.episodes:
            sums.update(tokens=len(episode.logprobs), cut_off=not episode.stopped, entropy=episode.entropy)
            turns = [turn for turn in episode.turns if turn.role == "assistant"]
            sums.update(turns=len(turns), tool_calls=sum(len(turn.calls) for turn in turns))
            sums.update(tool_errors=episode.tool_errors)
        for name, values in scored.values.items():
            sums[f"sum {name}"] += sum(value for value in values if value is not None)
            sums[f"count {name}"] += sum(value is not None for value in values)
    sums = world.sum(sums)

    rewards = {event_name(name): _mean(sums[f"sum {name}"], sums[f"count {name}"]) for name in names}
    of_tools = {name: sums[name] / sums["answers"] for name in _PER_EPISODE if sums["turns"]}
    return (
        rewards
        | of_tools
        | {
            "flat_groups": sums["flat"] / sums["groups"],
            "answer_length": sums["tokens"] / sums["answers"],
            "cut_off": sums["cut_off"] / sums["answers"],
            "entropy": sums["entropy"] / sums["tokens"],
        }
    )


def logged_means(logged: dict[str, list[float]], others: Collection[str], world: World) -> dict[str, float]:
    """Of what reward functions have logged on all ranks. A name that the event has already gets `logged_` before it."""
    values: dict[str, list[float]] = defaultdict(list)
    for name, of_one_rank in world.gather_lists(list(logged.items())):
        is_taken = name in others or name in _IN_EVERY_EVENT or name.endswith("_time")
        values[f"logged_{name}" if is_taken else name] += of_one_rank
    return {name: math.fsum(each) / len(each) for name, each in sorted(values.items())}


def event_name(reward: str) -> str:
    return f"reward_{reward}" if reward else "reward"


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


def rollouts_of(groups: list[ScoredGroup], step: int, tokenizer: Any, world: World) -> list[Rollout]:
    """Those of all ranks, in an order that does not depend on which rank played them."""
    local = [(scored.episodes[0].key, _rollouts_in(scored, tokenizer)) for scored in groups]
    in_order = sorted(world.gather_lists(local), key=lambda each: (each[0], each[1][0]["row"]))
    return [{"step": step, "group": group} | each for group, (_, of_group) in enumerate(in_order) for each in of_group]


def _rollouts_in(scored: ScoredGroup, tokenizer: Any) -> list[Rollout]:
    group, rollouts = scored.group, []
    chats, logged = group.as_messages(), group.logged_columns()
    for index, (episode, (prompt, answers)) in enumerate(zip(scored.episodes, chats, strict=True)):
        rollout = {
            "row": group.source,
            "reward": scored.values[""][index],
            "rewards": {name: values[index] for name, values in scored.values.items() if name},
            "advantage": scored.advantages[index],
            "ended": episode.ending,
            "tokens": len(episode.logprobs),
            "messages": prompt + answers,
            "first_answer": len(prompt),
            "rendered_prompt": tokenizer.decode(episode.prompt_ids),
        }
        if episode.reset_with is not None:
            rollout["reset"] = episode.reset_with
        for (reward, column), values in logged.items():
            is_taken = column in FIELDS or column in rollout
            rollout[f"{reward}_{column}" if is_taken else column] = values[index]
        rollouts.append(rollout)
    return rollouts


def transcripts(group: Group) -> list[tuple[str, str]]:
    """Each answer's prompt, and all that followed it."""
    if not group.episodes:
        return [(as_text(group.row["prompt"]), text) for text in group.texts]
    return [
        (as_text(episode.prompt.messages()), "\n".join(turn.describe() for turn in episode.turns))
        for episode in group.episodes
        if episode.prompt
    ]


def as_text(prompt: str | list[dict[str, Any]]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def fitted_metric(metric: RowMetric, rows: list[Example]) -> RowMetric | None:
    """For --metrics, on the greedy answers that the rewards get. None if no row has a reference for it."""
    if metric in TOOL_CALL_METRICS:
        return metric if any(row.extra.get("wanted") for row in rows) else None

    def count(answer: Answer) -> Counts | None:
        """`answer.generated` is a whole episode, for people to read."""
        references = references_for(metric.name, answer.details["extra"])
        if not references:
            return None
        generated = final_answer(answer.details["last_answer"])
        return metric.count(
            replace(answer, generated=generated, reference=references[0], other_references=references[1:])
        )

    unanswered = []
    for row in rows:
        if references := references_for(metric.name, row.extra):
            unanswered.append(Answer(row.row, row.source, "", references[0], "", other_references=references[1:]))
    return replace(metric, count=count) if applies(metric, unanswered) else None


class FlatGroupWatch:
    """Warns once for each stretch of updates that teach next to nothing."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=OVER_UPDATES)
        self.has_warned = False

    def __call__(self, share: float, is_last_update: bool) -> None:
        self.recent.append(share)
        mean = sum(self.recent) / len(self.recent)
        if mean < NEARLY_ALL:
            self.has_warned = False
        elif not self.has_warned and (len(self.recent) == OVER_UPDATES or is_last_update):
            self.has_warned = True
            logger.warning(
                "In %.0f%% of recent groups all answers have the same reward, and such groups teach nothing. The "
                "prompts are too hard or too easy, or the reward misses the answers. Look at the report's samples.",
                100 * mean,
            )
