"""Trains the hypernetwork through the frozen model, which answers each question under its own context's adapter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.tasks.context import NOT_IN_BASELINE, ContextSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.rows import Row
from trainloop.data.schedule import Schedule
from trainloop.data.text.prompts import Prompt, as_turns, make_conversation
from trainloop.errors import BadRow, UsageError
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.given import open_source
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.portable import save_tokenizer
from trainloop.models.saving import save_generation_config
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.context import losses, mixing
from trainloop.tasks.context.adapters import RowAdapters, baseline_lora_options
from trainloop.tasks.context.generator import AdapterGenerator
from trainloop.tasks.context.hypernetwork import l1_terms
from trainloop.tasks.context.rows import encode_row
from trainloop.tasks.context.saved import SavedHypernetwork

MOST_TOKENS_WITH_LOGITS = 4096  # accuracy and distillation hold a whole row of logits for each label


class ContextToLora(CausalTask):
    """With --baseline it has no `generator`, and trains an ordinary adapter."""

    columns = ("context", "prompts", "responses")
    metrics_to_maximise = ("token_accuracy", "token_accuracy_without_end", "prefix_matching")
    metrics_to_minimise = ("eval_token_loss",)

    def __init__(self, config: Config) -> None:
        source = open_source(config)
        is_baseline = config.own(ContextSettings).baseline
        generator = None
        if is_baseline:
            config = config.replace(lora=True, lora_config=baseline_lora_options(config.model, source.skeleton()))
        else:
            generator = AdapterGenerator(config, source.skeleton())
            config = generator.config
        super().__init__(config, LanguageModel(config, source, frozen=not is_baseline))
        self.generator = generator
        self.settings = config.own(ContextSettings)
        self.shares_prefixes = self.language_model.shares_prefixes = is_baseline
        self.language_model.most_tokens = MOST_TOKENS_WITH_LOGITS
        self.is_chat = bool(self.tokenizer.chat_template) or config.data.chat

    # Rows

    def encoding_key(self) -> dict[str, Any]:
        key = super().encoding_key()
        if self.generator:
            key["encoder"] = self.generator.encoding_key()
        return key

    def encode(self, row: Row) -> Example:
        encoder = self.generator.encoder if self.generator else None
        return encode_row(row, self.settings, self.ctx_len, partial(self._encode_exchange, row), encoder)

    def _encode_exchange(self, row: Row, prompt: Prompt, response: str) -> Tokens:
        if not self.is_chat:
            if not isinstance(prompt, str):
                raise BadRow("a prompt is a list of messages, and the model has no chat template. Add --chat.")
            return self.text.encode(f"{prompt}\n", response)
        turns = as_turns(prompt) + as_turns(response, "assistant")
        conversation = make_conversation(row, turns, self.config.data)
        return self.chat.encode_conversation(replace(conversation, scored=conversation.scored[-1:]))[0]

    def uses_chat(self, data: Data) -> bool:
        return self.is_chat

    def arrange_data(self, data: Data) -> Data:
        if not (self.settings.repeat_prob or self.settings.add_negative_prompt):
            return data
        parts = [mixing.with_added_prompts(part, self.settings, self.config.optim.seed) for part in data.train.parts]
        return Data(Examples(parts), data.tests)

    def make_schedule(self, data: Data) -> Schedule:
        return Schedule.from_config(data.train.sizes, self.config, mixing.draws_per_epoch(data.train.sizes))

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if self.generator:  # first, so that it counts against the memory budget
            if placement.sharded:
                raise UsageError(
                    "A hypernetwork cannot train under ZeRO-3 or FSDP: they need all ranks to run the same modules, "
                    "and each rank skips the encoder for the contexts that it has cached. Use DDP, zero1 or zero2."
                )
            self.generator.load(placement)
        budget = super().load(placement, data)
        if self.generator:
            self.generator.check_fingerprint("base model", self.language_model.fingerprint)
            self.adapters = RowAdapters(self.language_model.transformer, self.generator.targets)
            if self.score.fast_path.layout == "single":  # one backward follows several forwards, each with its adapter
                self.language_model.recomputable_layers = []
        return budget

    def load_fake(self, model: Any, setup: DeviceSetup) -> None:
        super().load_fake(model, setup)
        if self.generator:
            self.generator.load_fake(setup)
            self.adapters = RowAdapters(model, self.generator.targets)

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        # The loop divides by the update's targets, but the L1 term is a mean over its contexts.
        weight = {"l1_weight": self.settings.l1_coef * update.global_num_targets / update.global_num_rows}
        return replace(
            update, local_examples=[replace(each, extra=each.extra | weight) for each in update.local_examples]
        )

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        row_of_sequence: list[int] = []
        label_weights: list[float] = []
        teacher_sequences: list[Tokens] = []
        for row, example in enumerate(examples):
            for sequence in example.sequences:
                row_of_sequence.append(row)
                weight = 1 / (len(example.sequences) * sequence.labels) if self.settings.per_context_loss else 1.0
                label_weights += [weight] * sequence.labels
            if self.settings.use_kl_loss:
                teacher_sequences += [Tokens(**sequence) for sequence in example.extra["with_context"]]
        tokens = self.score.collate(sequences_of(examples))  # so a mixture of experts adds no balancing loss
        return {
            "tokens": tokens,
            "owners": _row_of_each_position(tokens, row_of_sequence),
            "weights": torch.tensor(label_weights),
            "contexts": [example.extra.get("context", []) for example in examples],
            "l1_weight": examples[0].extra.get("l1_weight", 0.0),
            "teacher": self.score.collate(teacher_sequences) if teacher_sequences else [],
        }

    def forward(self, batch: dict[str, Any]) -> Sums:
        sums: Sums = {}
        teacher = self._teacher_targets(batch["teacher"]) if batch["teacher"] else None
        if self.generator:
            generated = self.generator(batch["contexts"])
            stacked = self.generator.network.with_shared(generated)
            sums["l1"] = l1_terms(generated).sum()
            sums["contexts"] = batch["weights"].new_full((), len(batch["contexts"]))
            sums["aux_loss"] = batch["l1_weight"] * sums["l1"]

        needs_whole_vocabulary = teacher is not None or not self.training
        parts = []
        for tokens, owners in zip(batch["tokens"], batch["owners"], strict=True):
            if self.generator:
                self.adapters.use(stacked, owners)
            parts.append(self.score.distribution(tokens) if needs_whole_vocabulary else self.score([tokens]).logprobs)
        if self.generator and not self.training:  # in training, recomputed layers need them in the backward pass
            self.adapters.clear()
        logprobs = torch.cat(parts)

        if not needs_whole_vocabulary:
            return sums | {"loss": -(batch["weights"] * logprobs).sum()}
        labels = torch.cat([tokens.labels for tokens in batch["tokens"]])
        nll = -logprobs.gather(1, labels[:, None])[:, 0]
        token_losses = losses.distillation_losses(logprobs, *teacher) if teacher else nll
        sums["loss"] = (batch["weights"] * token_losses).sum()
        if not self.training:
            label_counts = [count for tokens in batch["tokens"] for count in tokens.label_counts]
            by_response = (batch["weights"] * nll).split(label_counts)
            sums["nll"] = nll.sum()
            sums["sequence_losses"] = torch.stack([response.sum() for response in by_response])
            sums |= losses.accuracy_sums(logprobs.argmax(1) == labels, label_counts)
        return sums

    @torch.no_grad()
    def _teacher_targets(self, tokens: list[TokenBatch]) -> tuple[Tensor, Tensor]:
        self.adapters.clear()
        self.language_model.eval()
        logprobs = torch.cat([self.score.distribution(part) for part in tokens])
        self.language_model.train(self.training)
        return losses.teacher_targets(logprobs)

    def after_backward(self) -> None:
        if self.generator:
            self.adapters.clear()

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        token_loss = sums["loss"] / units
        if not self.generator:
            return {"loss": token_loss}
        l1 = sums["l1"] / sums["contexts"]
        return {"loss": token_loss + self.settings.l1_coef * l1, "token_loss": token_loss, "l1": l1}

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        means = {f"eval_{name}": value for name, value in self.update_metrics(sums, units).items()}
        return means | losses.accuracy_metrics(sums)

    # Saving

    def exported_parameters(self) -> list[nn.Parameter]:
        return list(self.generator.network.parameters()) if self.generator else super().exported_parameters()

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        if self.generator is None:
            super().export(weights, folder)
            return
        self.generator.save(weights, folder, self.language_model.source.name)
        save_tokenizer(self.tokenizer, folder)
        save_generation_config(self.language_model.transformer, self.language_model.stop_tokens(), folder)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        if not (export.folder / "hypernetwork.json").is_file():
            return dict.fromkeys(NOT_IN_BASELINE) | {"baseline": True}
        base = SavedHypernetwork(str(export.folder)).base_model(export.given_base)
        return {"model_name": base, "revision": export.revision, "init_hypernetwork": str(export.folder)}

    def describe(self) -> dict[str, str]:
        return {"What trains": self.generator.describe()} if self.generator else {}

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.generator:
            identity["encoder"] = self.generator.encoder.fingerprint
        return identity

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        if self.generator:
            facts["generated_lora_parameters"] = self.generator.targets.plan.total
        return facts | {"prompt_suffix": "" if self.language_model.is_chat else "\n"}

    def how_to_load(self, folder: Path) -> str:
        if self.generator is None:
            return self.language_model.how_to_load(folder)
        return f"Turn a document into an adapter with: trainloop adapt {folder} --document FILE --output-dir ADAPTER"


def _row_of_each_position(batches: list[TokenBatch], row_of_sequence: list[int]) -> list[Tensor]:
    """For each batch, the row that each of its positions belongs to. Padding belongs to row 0."""
    rows = iter(row_of_sequence)
    results = []
    for batch in batches:
        owners = torch.zeros(batch.inputs["input_ids"].numel(), dtype=torch.long)
        for places in batch.places:
            owners[places] = next(rows)
        results.append(owners)
    return results
