"""GRPO (Shao et al., 2024): sample several answers to a prompt, and make those above their mean reward likelier."""

import hashlib
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainloop.config.config import Config
from trainloop.config.setting import is_code
from trainloop.config.tasks.grpo import WITH_A_REFERENCE, GrpoSettings, JudgeSettings, ToolSettings, is_reward_model
from trainloop.config.tasks.shared import AnswerSettings, LossSettings, ReferenceSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens
from trainloop.data.inputs import joined, turns_given
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation, make_turn
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.data.text.tools import check_answers
from trainloop.errors import BadRow, CodeFailed, DropRow, UsageError
from trainloop.grading.metrics import SHARE_STOPPED, find_metrics
from trainloop.grading.row_metrics import Answer, Counts, RowMetric, ratio
from trainloop.grading.tool_calls import wrong_calls
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.sampling.choice import Chooser
from trainloop.tasks.base import Grader, Inference, Sums, Update
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.episodes import Episode
from trainloop.tasks.grpo.measurements import (
    FlatGroupWatch,
    ScoredGroup,
    event_name,
    fitted_metric,
    logged_means,
    measure,
    rollouts_of,
    transcripts,
)
from trainloop.tasks.grpo.rewards import Progress, Rewards, built_in_score, group_of
from trainloop.tasks.grpo.rows import (
    REFERENCE_COLUMNS,
    call_turn_for,
    check_reference,
    ends_in_a_call,
    read_row,
    wanted_turn,
    with_reply,
    with_tools,
)
from trainloop.tasks.grpo.trial import trial_episode, trial_rewards
from trainloop.tasks.preference.answers import SPLIT_SEED, has_chats
from trainloop.tasks.preference.grouped import advantages, kl_estimate
from trainloop.tasks.reference import ReferenceModel
from trainloop.tasks.sampler import PlannedSampling, Sampler

LARGEST_IMPORTANCE_WEIGHT = 3.0
UNREAD_UPDATES_TO_STOP = 3


def _from_anywhere(reward: str) -> str:
    folder = Path(reward).expanduser() if is_reward_model(reward) else None
    return str(folder.absolute()) if folder and folder.is_dir() else reward


class Grpo(CausalTask):
    headline = "reward"
    higher_is_better = True
    sums_in_evaluation = False
    split_seed = SPLIT_SEED

    def __init__(self, config: Config) -> None:
        if rewards := config.own(GrpoSettings).reward:  # so that config.yaml works from any directory
            config = config.replace(reward=list(map(_from_anywhere, rewards)))
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *REFERENCE_COLUMNS, *named_columns(config.data))
        self.grpo = config.own(GrpoSettings)
        self.beta = config.own(ReferenceSettings).kl_beta
        self.reference = ReferenceModel(self.language_model) if self.beta else None
        self.watch_flat_groups = FlatGroupWatch()
        self._unread_in_a_row = 0
        self.tools = config.own(ToolSettings)
        self.rewards_calls = "tool_call" in (self.grpo.reward or [])
        if self.rewards_calls:
            self.language_model.replies.require_calls("--reward tool_call")
        if self.tools.has_tools:
            self.language_model.replies.require_calls("--tools" if self.tools.tools else "--environment")
        self.sampler = Sampler(self.language_model, tools=self.tools)
        self.toolbox = self.sampler.toolbox

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.config, self.toolbox.reward_names)

    @property
    def _reward_names(self) -> list[str]:
        return ["", *(reward.name for reward in self.rewards.rewards)]

    # Rows

    def encoding_key(self) -> dict[str, Any]:
        tools = self.toolbox.schemas or None
        own = {"with_a_reference": self._with_a_reference, "rewards_calls": self.rewards_calls, "tools": tools}
        return super().encoding_key() | self._needs | own

    @property
    def _with_a_reference(self) -> list[str]:
        return [reward for reward in self.grpo.reward or [] if reward in WITH_A_REFERENCE]

    @cached_property
    def _needs(self) -> dict[str, bool]:
        """Only the user's functions get the other columns. Without one, those are reported as unused."""
        rewards = self.grpo.reward or []
        return {
            "needs_reference": bool(self._with_a_reference) or self.rewards_calls,
            "needs_columns": any(map(is_code, rewards)) or bool(self.tools.environment),
            "needs_context": any(map(is_reward_model, rewards)) or bool(self.config.own(JudgeSettings).judge),
            "may_be_empty": bool(self.tools.environment),
        }

    def _read(self, row: Row) -> tuple[str | Conversation, dict[str, Any], Conversation]:
        """The prompt, what the rewards get, and the chat with its reference."""
        needs_chat = self.tools.has_tools or self.rewards_calls
        settings = replace(self.config.data, chat=True) if needs_chat else self.config.data
        prompt, extra, reply = read_row(row, settings, **self._needs)
        if self.tools.has_tools and isinstance(prompt, Conversation):
            prompt = with_tools(prompt, extra, row, self.toolbox)
        return prompt, extra, with_reply(prompt, reply)

    def encode(self, row: Row) -> Example:
        prompt, extra, answered = self._read(row)
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        if isinstance(prompt, str):
            ids = self.text.encode_prompt(prompt)
            tokens = Tokens(ids, [False] * len(ids))
        else:
            tokens = self.chat.encode_prompt(prompt)
        notes = []
        if self.rewards_calls:
            extra |= self._calls_to_grade(answered)
            if extra["wanted"]:
                check_answers(replace(answered, scored=answered.scored[:1]))
            else:
                notes.append("do not say whether to call a tool, so --reward tool_call does not score them")
        elif self._with_a_reference and ends_in_a_call(answered):  # silence would match its empty text
            raise BadRow("the right answer is a tool call, and has no text to match. Grade it with --reward tool_call.")
        for reward in self._with_a_reference:
            check_reference(reward, extra)
            if built_in_score(reward, "", extra) is None:
                notes.append(f"have a reference that --reward {reward} cannot read whole, so it does not score them")
        if len(tokens) >= self.ctx_len:
            raise DropRow(f"its prompt fills --ctx-len {self.ctx_len}; raise it to keep such rows")
        if len(tokens) + self.sampler.max_length > self.ctx_len:
            notes.append(f"leave less than --max-completion-length for an answer within --ctx-len {self.ctx_len}")
        row_format = "text" if isinstance(prompt, str) else "chat"
        given = turns_given(prompt, self.config.data.system_prompt)
        if self.tools.environment:  # any column may set the problem
            given = [joined(*given, json.dumps(extra["columns"], sort_keys=True))]
        return Example([tokens], 1, extra, row_format, notes, given=given)

    def _calls_to_grade(self, answered: Conversation) -> dict[str, Any]:
        wanted = wanted_turn(answered, runs_tools=self.tools.has_tools)
        return {"wanted": wanted, "ends_in_a_call": ends_in_a_call(answered)}

    def arrange_data(self, data: Data) -> Data:
        extras = (extra for part in data.train.parts for extra in part.extras())
        if self.rewards_calls and not any(extra.get("wanted", {}).get("calls") for extra in extras):
            raise UsageError(
                "No training row has a call as its answer, so --reward tool_call would pay for never making one. "
                "Write the calls as tool_calls, in Hermes' tags or as bare JSON."
            )
        return data

    def uses_chat(self, data: Data) -> bool:
        return has_chats(data)

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.rewards.load(placement, data)
        return super().load(placement, data)

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        """Those of the reward models and the judge, which are no submodules, so that no engine shards them."""
        sources = self.rewards.sources() if self.grpo.reward else []
        skeletons = [source.skeleton().to(setup.compute_dtype) for source in sources]
        return [parameter for skeleton in skeletons for parameter in skeleton.requires_grad_(False).parameters()]

    def plan_sampling(self, examples: list[Example]) -> PlannedSampling:
        count = self.grpo.num_generations
        answers = [
            Example([answer], answer.labels, {"advantage": 1.0, "logprobs": [0.0] * answer.labels})
            for answer in self.sampler.longest_answers(examples, count)
        ]
        return PlannedSampling(self.sampler, examples, count, answers)

    def make_examples(self, update: Update, inference: Inference) -> Update:
        world = inference.world
        episodes = self.sampler(update.local_examples, self.grpo.num_generations, update.step, inference)
        sampled = time.perf_counter()
        self.rewards.logged.clear()
        with world.sharing_failures():
            groups = self._scored(update.local_examples, episodes, Progress(update.step - 1, inference.total_steps))
        for model in self.rewards.reward_models:
            if world.any(model.has_warned):  # only the first rank's log is shown
                model.warn_of_long_prompts()
        seconds = self.sampler.timings | {"reward_time": time.perf_counter() - sampled}

        examples, num_targets, num_tokens = [], 0, 0
        for scored in groups:
            for episode, advantage in zip(scored.episodes, scored.advantages, strict=True):
                is_masked = self.grpo.mask_truncated_completions and not episode.stopped
                num_tokens += len(episode.prompt_ids) + len(episode.ids)
                num_targets += self._share_of_the_divisor(episode, is_masked)
                if not is_masked and (advantage or self.beta):  # the others count in the mean, but have no gradient
                    extra = {"advantage": advantage, "logprobs": episode.logprobs}
                    examples.append(Example([episode.tokens], len(episode.logprobs), extra))

        totals = world.sum({"targets": num_targets, "tokens": num_tokens})
        measurements = measure(groups, self._reward_names, world)
        logged = logged_means(self.rewards.logged, measurements | seconds, world)
        self._raise_if_the_judge_is_unread(logged.get("judge_unread", 0), update.step)
        self.watch_flat_groups(measurements["flat_groups"], update.step == inference.total_steps)
        return replace(
            update,
            local_examples=examples,
            global_num_targets=int(totals["targets"]),
            global_num_tokens=int(totals["tokens"]),
            measurements=measurements | seconds | logged,
            rollouts=rollouts_of(groups, update.step, self.tokenizer, world),
        )

    def _raise_if_the_judge_is_unread(self, share: float, step: int) -> None:
        """A single later update may only have rows that are too long for it."""
        self._unread_in_a_row = self._unread_in_a_row + 1 if share > 0.5 else 0
        if self._unread_in_a_row >= min(step, UNREAD_UPDATES_TO_STOP):
            raise CodeFailed(
                "Most of the judge's replies are missing or have no clear score, so it teaches next to nothing. The "
                "log has the first. Check its server, use a stronger --judge, or raise max_tokens in --judge-options."
            )

    def _share_of_the_divisor(self, episode: Episode, is_masked: bool) -> int:
        if self.config.own(LossSettings).loss_type == "dr_grpo":
            return self.sampler.max_length
        return 0 if is_masked else len(episode.logprobs)

    def _scored(
        self, rows: list[Example], episodes: list[list[Episode]], progress: Progress, is_test: bool = False
    ) -> list[ScoredGroup]:
        groups = [group_of(row, of_row, self.language_model) for row, of_row in zip(rows, episodes, strict=True)]
        rewarded, scored = self.rewards(groups, progress, is_test), []
        for of_row, group, values in zip(episodes, groups, rewarded, strict=True):
            totals = self.rewards.total(values)
            of_answers = advantages(totals, statistics.stdev if self.grpo.scale_rewards else None)
            scored.append(ScoredGroup(of_row, group, {"": totals} | values, of_answers))
        self.toolbox.release()
        return scored

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return super().split(examples, budget, max_rows * self.grpo.num_generations)  # -bs counts prompts

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        if "advantage" not in examples[0].extra:  # a dummy, which has no answer
            examples = [Example([Tokens([0, 0], [False, True])], 1, {"advantage": 0.0, "logprobs": [0.0]})]
        of_answers = torch.tensor([example.extra["advantage"] for example in examples])
        sampled = torch.tensor([logprob for example in examples for logprob in example.extra["logprobs"]])
        return {"tokens": self.collate_tokens(examples), "advantages": of_answers, "sampler_logprobs": sampled}

    def forward(self, batch: dict[str, Any]) -> Sums:
        reference = self.reference.logprobs(batch["tokens"]) if self.reference else None
        scores = self.score(batch["tokens"])
        # The answers come from these very weights, so each ratio is 1. Its gradient is that of the log-probability.
        ratios = (scores.logprobs - scores.logprobs.detach()).exp()
        sums = {"scored_tokens": ratios.new_full((), len(ratios))}
        if self.config.hardware.mx != "no":  # in 16 bits, sampler and trainer round differently
            gaps = scores.logprobs.detach() - batch["sampler_logprobs"]
            ratios = ratios * gaps.exp().clamp(max=LARGEST_IMPORTANCE_WEIGHT)
            sums["sampler_mismatch"] = gaps.abs().sum()
        sums["loss"] = -(batch["advantages"][scores.owners] * ratios).sum()
        if reference is not None:
            sums["kl"] = kl_estimate(scores.logprobs, reference).sum()
            sums["loss"] = sums["loss"] + self.beta * sums["kl"]
        return sums

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        tokens = max(sums.pop("scored_tokens"), 1)
        per_token = {name: sums[name] / tokens for name in ("kl", "sampler_mismatch") if name in sums}
        return super().update_metrics(sums, units) | per_token

    def identity(self) -> dict[str, Any]:
        """A function may be corrected or moved, but not swapped for one of another name. A model may only move."""
        fingerprints = (model.classifier.fingerprint for model in self.rewards.reward_models)
        names = []
        for reward in self.grpo.reward or []:
            if is_reward_model(reward):
                names.append(f"model {next(fingerprints)[:16]}")
            else:
                names.append(reward.rpartition(":")[2] if is_code(reward) else reward)
        tools = [path.rpartition(":")[2] for path in [*(self.tools.tools or []), *(self.tools.environment or [])]]
        identity = super().identity() | {"list_of_rewards": names, "list_of_tools": tools}
        if self.rewards.judge:
            of_judge = json.dumps(self.rewards.judge.identity(), sort_keys=True)
            identity["judge_or_its_instructions"] = hashlib.sha256(of_judge.encode()).hexdigest()
        return identity

    def facts(self) -> dict[str, Any]:
        has_criteria = "judge" in (self.grpo.reward or []) and self.config.own(JudgeSettings).judge_prompt
        return super().facts() | ({"has_judge_prompt": True} if has_criteria else {})

    # Evaluation: the rewards and the --metrics of the greedy answers

    def grader(self, tests: dict[str, Examples]) -> Grader:
        rows = {name: self._test_rows(examples) for name, examples in tests.items()}
        metrics = [RowMetric(event_name(name), partial(self._count, name)) for name in self._reward_names]
        for metric in find_metrics(self.config.own(AnswerSettings).metrics or [], self.config.objects):
            if metric.name in map(event_name, self._reward_names):
                raise UsageError(f"--metrics {metric.name} has the name of a reward's result. Rename the function.")
            if fitted := fitted_metric(metric, [row for of_set in rows.values() for row in of_set]):
                metrics.append(fitted)
        if self.rewards.judge:
            metrics.append(RowMetric("judge_unread", lambda answer: (answer.details["unread"], 1), ratio, False))
        metrics.append(SHARE_STOPPED)
        return Grader(metrics, lambda name, inference: self._answer(rows[name], inference), wrong_calls)

    def _test_rows(self, examples: Examples) -> list[Example]:
        """What only --metrics needs is read here, so that the flag changes nothing about the encoded rows."""
        rows = examples.fetch(range(self.config.rows_to_evaluate(len(examples))))
        if not (names := self.config.own(AnswerSettings).metrics):
            return rows
        by_number = {row.row: row for row in rows}
        for number, _, row in examples.parts[0].read_again(len(rows)):
            prompt, _, answered = self._read(row)
            extra = by_number[number].extra
            extra["ends_in_a_call"] = ends_in_a_call(answered)
            if "tool_call" in names and isinstance(prompt, Conversation) and self.language_model.replies.form:
                extra |= self._calls_to_grade(answered)
        return rows

    def _answer(self, rows: list[Example], inference: Inference) -> list[Answer]:
        progress, world = Progress(inference.total_steps, inference.total_steps), inference.world
        rows_per_round, answers = self.config.batch.eval_batch_size_per_device * world.size, []
        for start in range(0, len(rows), rows_per_round):  # each episode of a round holds an environment
            local_rows = rows[start : start + rows_per_round][world.rank :: world.size]
            episodes = self.sampler(local_rows, 1, 0, inference, Chooser())
            with world.sharing_failures():
                groups = self._scored(local_rows, episodes, progress, is_test=True)
            for row, scored in zip(local_rows, groups, strict=True):
                ((prompt, generated),) = transcripts(scored.group)
                texts, stopped = (prompt, row.extra.get("reference", ""), generated), scored.episodes[0].stopped
                details = {
                    "values": scored.values,
                    "extra": row.extra,
                    "last_answer": scored.group.texts[0],
                    "unread": any(each.score is None for each in scored.group.judgements),
                    "call_turns": scored.group.call_turns,
                }
                answer = Answer(row.row, row.source, *texts, stopped, details=details)
                if self.config.own(JudgeSettings).judge:
                    ((answer.case, (answer.said,)),) = scored.group.to_judge(self.config.data)
                answers.append(answer)
        return sorted(world.gather_lists(answers), key=attrgetter("row"))

    def _count(self, name: str, answer: Answer) -> Counts | None:
        (value,) = answer.details["values"][name]
        return None if value is None else (value, 1)

    def sample(self, example: Example) -> dict[str, str] | None:
        prompt, model = example.sequences[0].ids, self.language_model
        ((ids, _),) = model.answer_ids([prompt], self.sampler.max_length)
        answer, reference = model.describe_answer(prompt, ids), example.extra.get("reference", "")
        if example.extra.get("wanted"):
            reference = call_turn_for(example.extra, make_turn("assistant"), stopped=True).wanted.describe()
        return {"prompt": self.tokenizer.decode(prompt), "generated": answer, "reference": reference}

    def try_rows(self, data: Data, total_steps: int) -> dict[str, str]:
        self.rewards.find_columns(data)
        if self.tools.has_tools:
            title = "A trial episode, with the scored tokens between [[ and ]]"
            return {title: trial_episode(self.sampler, self.rewards, data, total_steps)}
        return {"Rewards for trial answers": trial_rewards(self.rewards, self.tokenizer, data, total_steps)}
