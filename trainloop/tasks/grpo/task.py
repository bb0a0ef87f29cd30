"""GRPO (Shao et al., 2024): sample several answers to a prompt, and make those above their mean reward likelier."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.setting import is_code
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens
from trainloop.data.inputs import turns_given
from trainloop.data.io.files import Row
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.errors import DropRow
from trainloop.grading.metrics import SHARE_STOPPED
from trainloop.grading.row_metrics import Answer, Counts, RowMetric
from trainloop.grading.texts import as_said
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.sampling.sampler import Sample
from trainloop.tasks.base import Grader, Inference, Sums, Update
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.grpo.measurements import (
    FlatGroupWatch,
    ScoredGroup,
    as_text,
    best_and_worst,
    event_name,
    logged_means,
    measure,
)
from trainloop.tasks.grpo.rewards import Group, Progress, Rewards, built_in_score
from trainloop.tasks.grpo.rows import REFERENCE_COLUMNS, read_row
from trainloop.tasks.grpo.settings import WITH_A_REFERENCE, GrpoSettings, is_reward_model
from trainloop.tasks.policy_terms import advantages, kl_estimate
from trainloop.tasks.preference.answers import has_chats
from trainloop.tasks.preference.pairs import SPLIT_SEED
from trainloop.tasks.reference import ReferenceModel
from trainloop.tasks.sampler import Sampler
from trainloop.tasks.shared_settings import ReferenceSettings

ROWS_TRIED = 3  # by `trainloop check`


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
        self.sampler = Sampler(self.language_model)
        self.watch_flat_groups = FlatGroupWatch()

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.config)

    @property
    def _reward_names(self) -> list[str]:
        return ["", *(reward.name for reward in self.rewards.rewards)]

    # Rows

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | self._needs | {"with_a_reference": self._with_a_reference}

    @property
    def _with_a_reference(self) -> list[str]:
        return [reward for reward in self.grpo.reward or [] if reward in WITH_A_REFERENCE]

    @cached_property
    def _needs(self) -> dict[str, bool]:
        """Only the user's functions get the other columns. Without one, those are reported as unused."""
        rewards = self.grpo.reward or []
        return {
            "needs_reference": bool(self._with_a_reference),
            "needs_columns": any(map(is_code, rewards)),
            "needs_context": any(map(is_reward_model, rewards)),
        }

    def encode(self, row: Row) -> Example:
        prompt, extra = read_row(row, self.config.data, **self._needs)
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        if isinstance(prompt, str):
            ids, notes = self.text.encode_prompt(prompt), []
        else:
            tokens = self.chat.encode_prompt(prompt)
            ids, notes = tokens.ids, [*prompt.notes, *tokens.notes]
        for reward in self._with_a_reference:
            if built_in_score(reward, "", extra) is None:
                notes.append(f"have a reference that --reward {reward} cannot read whole, so it does not score them")
        if len(ids) >= self.ctx_len:
            raise DropRow(f"its prompt fills --ctx-len {self.ctx_len}; raise it to keep such rows")
        if len(ids) + self.language_model.sampled_tokens > self.ctx_len:
            notes.append(f"leave less than --max-completion-length for an answer within --ctx-len {self.ctx_len}")
        row_format = "text" if isinstance(prompt, str) else "chat"
        given = turns_given(prompt, self.config.data.system_prompt)
        return Example([Tokens(ids, [False] * len(ids))], 1, extra, row_format, notes, given=given)

    def uses_chat(self, data: Data) -> bool:
        return has_chats(data)

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.rewards.load(placement, data)
        return super().load(placement, data)

    def make_examples(self, update: Update, inference: Inference) -> Update:
        world, started = inference.world, time.perf_counter()
        samples = self.sampler(update.local_examples, self.grpo.num_generations, update.step, inference)
        sampled = time.perf_counter()
        self.rewards.logged.clear()
        groups = self._scored(update.local_examples, samples, Progress(update.step - 1, inference.total_steps))
        world.wait_for_everyone(may_idle=True)  # a reward may wait for a server
        for model in self.rewards.reward_models:
            if world.any(model.has_warned):  # only the first rank's log is shown
                model.warn_of_long_prompts()
        seconds = {"sampling_time": sampled - started, "reward_time": time.perf_counter() - sampled}

        examples, num_targets, num_tokens = [], 0, 0
        for scored in groups:
            for sample, advantage in zip(scored.samples, scored.advantages, strict=True):
                num_tokens += len(scored.prompt_ids) + len(sample.ids)
                if self.grpo.mask_truncated_completions and not sample.stopped:
                    continue
                num_targets += len(sample.ids)
                if advantage or self.beta:  # the others count in the mean, but have no gradient
                    sequence = sample.after(scored.prompt_ids)
                    examples.append(Example([sequence], len(sample.ids), {"advantage": advantage}))

        totals = world.sum({"targets": num_targets, "tokens": num_tokens})
        measurements = measure(groups, self._reward_names, world)
        self.watch_flat_groups(measurements["flat_groups"], update.step == inference.total_steps)
        return replace(
            update,
            local_examples=examples,
            global_num_targets=int(totals["targets"]),
            global_num_tokens=int(totals["tokens"]),
            measurements=measurements | seconds | logged_means(self.rewards.logged, measurements | seconds, world),
            samples=best_and_worst(groups, world),
        )

    def _scored(self, rows: list[Example], samples: list[list[Sample]], progress: Progress) -> list[ScoredGroup]:
        groups = []
        for row, answers in zip(rows, samples, strict=True):
            texts = [self._text(row, answer.ids[:-1] if answer.stopped else answer.ids) for answer in answers]
            groups.append(Group(row.source, row.extra, texts, [answer.ids for answer in answers]))
        scored = []
        for row, answers, group, values in zip(rows, samples, groups, self.rewards(groups, progress), strict=True):
            totals = self.rewards.total(values)
            of_answers = advantages(totals, statistics.stdev if self.grpo.scale_rewards else None)
            scored.append(ScoredGroup(row.sequences[0].ids, answers, group, {"": totals} | values, of_answers))
        return scored

    def _text(self, row: Example, answer: list[int]) -> str:
        return as_said(self.language_model, row.sequences[0].ids, answer)

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return super().split(examples, budget, max_rows * self.grpo.num_generations)  # -bs counts prompts

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        if "advantage" not in examples[0].extra:  # a dummy, which has no answer
            examples = [Example([Tokens([0, 0], [False, True])], 1, {"advantage": 0.0})]
        of_answers = torch.tensor([example.extra["advantage"] for example in examples])
        return {"tokens": self.collate_tokens(examples), "advantages": of_answers}

    def forward(self, batch: dict[str, Any]) -> Sums:
        reference = self.reference.logprobs(batch["tokens"]) if self.reference else None
        scores = self.score(batch["tokens"])
        # The answers come from these very weights, so each ratio is 1. Its gradient is that of the log-probability.
        ratios = (scores.logprobs - scores.logprobs.detach()).exp()
        sums = {"loss": -(batch["advantages"][scores.owners] * ratios).sum()}
        if reference is not None:
            sums["kl"] = kl_estimate(scores.logprobs, reference).sum()
            sums["loss"] = sums["loss"] + self.beta * sums["kl"]
        return sums

    def identity(self) -> dict[str, Any]:
        """A function may be corrected or moved, but not swapped for one of another name. A model may only move."""
        fingerprints = (model.classifier.fingerprint for model in self.rewards.reward_models)
        names = []
        for reward in self.grpo.reward or []:
            if is_reward_model(reward):
                names.append(f"model {next(fingerprints)[:16]}")
            else:
                names.append(reward.rpartition(":")[2] if is_code(reward) else reward)
        return super().identity() | {"list_of_rewards": names}

    # Evaluation: the rewards of the greedy answers

    def grader(self, tests: dict[str, Examples]) -> Grader:
        metrics = [RowMetric(event_name(name), partial(self._count, name)) for name in self._reward_names]
        return Grader([*metrics, SHARE_STOPPED], lambda name, inference: self._answer(tests[name], inference))

    def _answer(self, examples: Examples, inference: Inference) -> list[Answer]:
        rows = examples.fetch(range(self.config.rows_to_evaluate(len(examples))))
        answer = partial(self.language_model.answer_ids, max_new_tokens=self.language_model.sampled_tokens)
        results = inference.map_over_ranks(answer, [row.sequences[0].ids for row in rows])
        answers = []
        for row, (ids, stopped) in zip(rows, results, strict=True):
            texts = as_text(row.extra["prompt"]), row.extra.get("reference", ""), self._text(row, ids)
            with_end = ids + self.language_model.stop_tokens()[:1] if stopped else ids  # as in training
            group = Group(row.source, row.extra, [texts[2]], [with_end])
            details = {"group": group, "progress": Progress(inference.total_steps, inference.total_steps)}
            answers.append(Answer(row.row, row.source, *texts, stopped, details=details))
        return answers

    def _count(self, name: str, answer: Answer) -> Counts | None:
        if "values" not in answer.details:
            (values,) = self.rewards([answer.details["group"]], answer.details["progress"])
            answer.details["values"] = {"": self.rewards.total(values)} | values
        (value,) = answer.details["values"][name]
        return None if value is None else (value, 1)

    def sample(self, example: Example) -> dict[str, str] | None:
        prompt = example.sequences[0].ids
        ((answer, _),) = self.language_model.answer([prompt], self.language_model.sampled_tokens)
        reference = example.extra.get("reference", "")
        return {"prompt": self.tokenizer.decode(prompt), "generated": answer, "reference": reference}

    def try_rows(self, data: Data, total_steps: int) -> dict[str, str]:
        self.rewards.find_columns(data)
        lines = []
        for row in data.train.fetch(range(min(ROWS_TRIED, len(data.train)))):
            texts = [text for text in (row.extra.get("reference"), "I do not know.", "") if text is not None]
            ids = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
            (values,) = self.rewards([Group(row.source, row.extra, texts, ids)], Progress(0, total_steps))
            lines.append(f"-- {row.source}")
            for index, text in enumerate(texts):
                scores = ", ".join(f"{name} {of_answers[index]}" for name, of_answers in values.items())
                lines.append(f"{text[-60:]!r}: {scores}")
        if self.rewards.reward_models:
            lines.append("A reward model gives None here, because no weights are loaded.")
        return {"Rewards for trial answers": "\n".join(lines)}
