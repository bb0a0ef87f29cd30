"""Distillation (Hinton et al., 2015), on the rows of language modelling or on the student's own answers to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.tasks.language import DistillationSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.errors import UsageError
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.distill.divergence import Divergence
from trainloop.tasks.distill.teacher import Teacher
from trainloop.tasks.lm import LanguageModelling
from trainloop.tasks.metrics import perplexity_of, sequence_ratio
from trainloop.tasks.sampler import PlannedSampling, Sampler


class Distillation(LanguageModelling):
    """Without a teacher, as when an export is evaluated far from its run, it only scores the labels."""

    headline = "eval_loss"
    metrics_to_minimise = ("kl",)
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = config.own(DistillationSettings)
        if self.settings.on_policy:
            self.trains_on_stored_rows = False
            self.sampler = Sampler(self.language_model, scores_at_temperature=False)
        self.teacher = Teacher(self.settings.teacher, self.language_model) if self.settings.teacher else None

    def arrange_data(self, data: Data) -> Data:
        if self.teacher is None:
            raise UsageError("--task distill needs a --teacher: a model with the same tokenizer.")
        has_prompts = any(name != "text" for part in data.train.parts for name in part.statistics.formats)
        if self.settings.on_policy and not has_prompts:
            raise UsageError("--on-policy answers the rows' prompts, and plain text has none. Drop it.")
        return data

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if self.teacher:  # first, so that it counts against the memory budget
            self.teacher.load(placement, data)
        return super().load(placement, data)

    def make_examples(self, update: Update, inference: Inference) -> Update:
        """On policy, each sequence's last answer is the student's own. Plain text stays as it is."""
        if not self.settings.on_policy:
            return update
        prompts, sequences = _prompts_and_texts(update.local_examples)
        sequences += [episode.tokens for (episode,) in self.sampler(prompts, 1, update.step, inference)]
        update = replace(update, measurements=self.sampler.timings)
        return update.with_examples([Example([sequence], sequence.labels) for sequence in sequences], inference)

    def plan_sampling(self, examples: list[Example]) -> PlannedSampling | None:
        if not self.settings.on_policy:
            return None
        prompts, sequences = _prompts_and_texts(examples)
        sequences += self.sampler.longest_answers(prompts, 1)
        return PlannedSampling(self.sampler, prompts, 1, [Example([each], each.labels) for each in sequences])

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """For whichever of the two models can take less at once."""
        layouts = ["single", "padded", "packed"]
        models = filter(None, [self.language_model, self.teacher])
        return min(models, key=lambda model: layouts.index(model.fast_path.layout)).split(examples, budget, max_rows)

    def collate(self, examples: Sequence[Example]) -> Any:
        if self.teacher is None:
            return super().collate(examples)
        return {"student": super().collate(examples), "teacher": self.teacher.score.collate(sequences_of(examples))}

    def forward(self, batch: Any) -> Sums:
        if self.teacher is None:
            return super().forward(batch)
        teacher = self.teacher.logits(batch["teacher"])
        sums: Sums = {}
        by_sequence, labels_done = [], 0
        for tokens in batch["student"]:  # several only for a model that takes one row at a time
            rest = replace(teacher, hidden=teacher.hidden[labels_done : labels_done + len(tokens.labels)])
            labels_done += len(tokens.labels)
            loss, kl, nll = self.score.with_head(tokens, Divergence(self.settings, rest, tokens.labels))
            terms = {"loss": loss, "kl": kl.sum(), "label_loss": nll.sum()}
            sums = {name: sums.get(name, 0) + term for name, term in terms.items()}
            if not self.training:
                by_label = torch.stack([nll, kl, torch.ones_like(kl)], dim=1)
                by_sequence.append(
                    by_label.new_zeros(len(tokens.label_counts), 3).index_add(0, tokens.owners, by_label)
                )
        if self.training:
            return sums
        losses, divergences, labels = torch.cat(by_sequence).T
        return sums | {"sequence_losses": losses} | sequence_ratio("kl", divergences, labels)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        if self.teacher is None:
            return super().metrics(sums, units)
        means = {"eval_loss": sums["loss"] / units, "kl": sums["kl"] / units}
        return means | {"perplexity": perplexity_of(sums["label_loss"] / units), "eval_tokens": units}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"teacher": self.teacher.fingerprint if self.teacher else None}

    def facts(self) -> dict[str, Any]:
        on_hub = self.teacher is not None and not self.teacher.source.is_local
        return super().facts() | {"teacher": self.settings.teacher if on_hub else None}

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        teacher = export.start_paths.get("teacher") or export.record.get("teacher")
        return {"teacher": teacher} if teacher else {}


def _prompts_and_texts(examples: list[Example]) -> tuple[list[Example], list[Tokens]]:
    prompts, texts = [], []
    for example in examples:
        for sequence in example.sequences:
            if start := sequence.last_answer_start():
                prompts.append(replace(example, sequences=[Tokens(sequence.ids[:start], [False] * start)]))
            else:
                texts.append(sequence)
    return prompts, texts
