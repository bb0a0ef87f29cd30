"""Distillation (Hinton et al., 2015), on the rows of language modelling or on the student's own answers to them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainloop.config.config import Config
from trainloop.config.stored import run_settings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, sequences_of
from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import MemoryModel
from trainloop.tasks.base import Sums, Update
from trainloop.tasks.distill.divergence import Divergence
from trainloop.tasks.distill.settings import DistillationSettings
from trainloop.tasks.distill.teacher import Teacher
from trainloop.tasks.lm.task import LanguageModelling
from trainloop.tasks.metrics import perplexity_of, sequence_ratio
from trainloop.tasks.sampling.rollout import request_for, require_sampler, sample_answers
from trainloop.tasks.sampling.settings import CompletionSettings

if TYPE_CHECKING:
    from trainloop.training.inference import Inference


class Distillation(LanguageModelling):
    """Without a teacher, as when an export is evaluated far from its run, it only scores the labels."""

    headline = "eval_loss"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = config.own(DistillationSettings)
        if self.settings.on_policy:
            self.trains_on_stored_rows = False
            self.language_model.sampled_tokens = config.own(CompletionSettings).max_completion_length
        self.teacher = Teacher(self.settings.teacher, self.language_model) if self.settings.teacher else None

    def arrange_data(self, data: Data) -> Data:
        if self.teacher is None:
            raise UsageError("--task distill needs a --teacher: a model with the same tokenizer.")
        has_prompts = any(name != "text" for part in data.train.parts for name in part.statistics.formats)
        if self.settings.on_policy and not has_prompts:
            raise UsageError("--on-policy answers the rows' prompts, and plain text has none. Drop it.")
        return data

    def download(self) -> None:
        super().download()
        if self.teacher:
            self.teacher.source.download()

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if self.teacher:  # first, so that it counts against the memory budget
            self.teacher.load(placement, data)
        budget = super().load(placement, data)
        if self.settings.on_policy:
            require_sampler(self.language_model)
        return budget

    def memory_model(self, placement: DeviceSetup, data: Data | None) -> MemoryModel | None:
        if self.teacher:
            self.teacher.plan_fast_path(placement, data)
        return super().memory_model(placement, data)

    def parameters_beside(self, placement: DeviceSetup) -> list[nn.Parameter]:
        if self.teacher is None:
            return []
        skeleton = self.teacher.source.skeleton().to(placement.weight_dtype(frozen=True))
        return list(skeleton.requires_grad_(False).parameters())

    def make_examples(self, update: Update, inference: "Inference") -> Update:
        """On policy, each sequence's last answer is the student's own. Plain text stays as it is."""
        if not self.settings.on_policy:
            return update
        model, started = self.language_model, time.perf_counter()
        requests, sequences = [], []
        for example in update.local_examples:
            for sequence in example.sequences:
                if start := sequence.last_answer_start():
                    requests.append(request_for(model, sequence.ids[:start], update.step, example.row))
                else:
                    sequences.append(sequence)
        for request, (sample,) in zip(requests, sample_answers(model, requests, 1, inference), strict=True):
            sequences.append(sample.after(request.ids))
        seconds = time.perf_counter() - started

        examples = [Example([sequence], sequence.labels) for sequence in sequences]
        totals = inference.world.sum(
            {"targets": sum(each.units for each in examples), "tokens": sum(map(len, sequences))}
        )
        return replace(
            update,
            local_examples=examples,
            global_num_targets=int(totals["targets"]),
            global_num_tokens=int(totals["tokens"]),
            measurements={"sampling_time": seconds},
        )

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
            (loss, kl, nll), balancing = self.score.with_head(tokens, Divergence(self.settings, rest, tokens.labels))
            terms = {"loss": loss, "kl": kl.sum(), "label_loss": nll.sum()}
            if balancing is not None:
                terms["aux_loss"] = balancing[tokens.owners].sum()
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
        run = run_settings(export.run_folder) if export.run_folder else {}
        teacher = run.get("teacher") or export.record.get("teacher")
        return super().settings_to_evaluate(export) | ({"teacher": teacher} if teacher else {})
