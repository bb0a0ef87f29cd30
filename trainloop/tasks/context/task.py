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
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.given import open_source
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.saving import save_generation_config, save_tokenizer
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.context.adapters import baseline_lora_options
from trainloop.tasks.context.generator import CONFIG, AdapterGenerator, ContextEncoder, SavedHypernetwork
from trainloop.tasks.context.hypernetwork import l1_terms
from trainloop.tasks.context.rows import draws_per_epoch, encode_row, with_added_prompts
from trainloop.tasks.metrics import perplexity_of

MOST_TOKENS_WITH_LOGITS = 4096  # accuracy and distillation hold a whole row of logits for each label
TEACHER_TOKENS = 16


class _ContextTask(CausalTask):
    """The rows, the loss on their responses and its metrics, however the model comes to know the context."""

    columns = ("context", "prompts", "responses")
    metrics_to_maximise = ("token_accuracy", "token_accuracy_without_end", "prefix_matching")
    metrics_to_minimise = ("eval_token_loss",)

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.config, model)
        model.most_tokens = MOST_TOKENS_WITH_LOGITS
        self.settings = self.config.own(ContextSettings)
        self.is_chat = bool(self.tokenizer.chat_template) or self.config.data.chat

    def encode_with(self, encoder: ContextEncoder | None, row: Row) -> Example:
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

    def make_schedule(self, data: Data) -> Schedule:
        return Schedule.from_config(data.train.sizes, self.config, draws_per_epoch(data.train.sizes))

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

    def logprobs(self, tokens: TokenBatch) -> Tensor:
        """(labels,) or, where accuracy or a teacher needs them all, (labels, vocabulary)."""
        if self.training and not self.settings.use_kl_loss:
            return self.score([tokens]).logprobs
        return self.score.distribution(tokens)

    def response_sums(self, batch: dict[str, Any], logprobs: Tensor, teacher: tuple[Tensor, Tensor] | None) -> Sums:
        if logprobs.ndim == 1:
            return {"loss": -(batch["weights"] * logprobs).sum()}
        labels = torch.cat([tokens.labels for tokens in batch["tokens"]])
        nll = -logprobs.gather(1, labels[:, None])[:, 0]
        token_losses = distillation_losses(logprobs, *teacher) if teacher else nll
        sums = {"loss": (batch["weights"] * token_losses).sum()}
        if not self.training:
            label_counts = [count for tokens in batch["tokens"] for count in tokens.label_counts]
            by_response = (batch["weights"] * nll).split(label_counts)
            sums["nll"] = nll.sum()
            sums["sequence_losses"] = torch.stack([response.sum() for response in by_response])
            sums |= accuracy_sums(logprobs.argmax(1) == labels, label_counts)
        return sums

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        means = {f"eval_{name}": value for name, value in self.update_metrics(sums, units).items()}
        return means | accuracy_metrics(sums)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        if not (export.folder / CONFIG).is_file():
            return dict.fromkeys(NOT_IN_BASELINE) | {"baseline": True}
        base = SavedHypernetwork(str(export.folder)).base_model(export.given_base)
        return {"model_name": base, "revision": export.revision, "init_hypernetwork": str(export.folder)}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"prompt_suffix": "" if self.language_model.is_chat else "\n"}


class ContextInPrompt(_ContextTask):
    """--baseline: one ordinary adapter, with the context in the prompt."""

    def __init__(self, config: Config) -> None:
        source = open_source(config)
        lora_config = baseline_lora_options(config.model, source.skeleton())
        super().__init__(LanguageModel(config.replace(lora=True, lora_config=lora_config), source))

    def encode(self, row: Row) -> Example:
        return self.encode_with(None, row)

    def forward(self, batch: dict[str, Any]) -> Sums:
        return self.response_sums(batch, torch.cat([self.logprobs(tokens) for tokens in batch["tokens"]]), None)

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return {"loss": sums["loss"] / units}


class ContextToLora(_ContextTask):
    shares_prefixes = False  # each row has its own adapter

    def __init__(self, config: Config) -> None:
        source = open_source(config)
        generator = AdapterGenerator(config, source.skeleton())
        super().__init__(LanguageModel(generator.config, source, frozen=True))
        self.generator = generator

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"encoder": self.generator.encoding_key()}

    def encode(self, row: Row) -> Example:
        return self.encode_with(self.generator.encoder, row)

    def arrange_data(self, data: Data) -> Data:
        if not (self.settings.repeat_prob or self.settings.add_negative_prompt):
            return data
        parts = [with_added_prompts(part, self.settings, self.config.optim.seed) for part in data.train.parts]
        return Data(Examples(parts), data.tests)

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if placement.sharded:
            raise UsageError(
                "A hypernetwork cannot train under ZeRO-3 or FSDP: they need all ranks to run the same modules, "
                "and each rank skips the encoder for the contexts that it has cached. Use DDP, zero1 or zero2."
            )
        self.generator.load(placement)  # first, so that it counts against the memory budget
        budget = super().load(placement, data)
        self.generator.check_fingerprint("base model", self.language_model.fingerprint)
        self.generator.attach_to(self.language_model.transformer)
        if self.score.fast_path.layout == "single":  # one backward follows several forwards, each with its adapter
            self.language_model.recomputable_layers = []
        return budget

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        # The loop divides by the update's targets, but the L1 term is a mean over its contexts.
        weight = {"l1_weight": self.settings.l1_coef * update.global_num_targets / update.global_num_rows}
        examples = [replace(example, extra=example.extra | weight) for example in update.local_examples]
        return replace(update, local_examples=examples)

    def forward(self, batch: dict[str, Any]) -> Sums:
        teacher = self._teacher_targets(batch["teacher"]) if batch["teacher"] else None
        generated = self.generator(batch["contexts"])
        stacked = self.generator.network.with_shared(generated)
        sums = {"l1": l1_terms(generated).sum(), "contexts": batch["weights"].new_full((), len(batch["contexts"]))}
        sums["aux_loss"] = batch["l1_weight"] * sums["l1"]

        logprobs = []
        for tokens, owners in zip(batch["tokens"], batch["owners"], strict=True):
            self.generator.adapters.use(stacked, owners)
            logprobs.append(self.logprobs(tokens))
        if not self.training:  # in training, recomputed layers need them in the backward pass
            self.generator.adapters.clear()
        return sums | self.response_sums(batch, torch.cat(logprobs), teacher)

    @torch.no_grad()
    def _teacher_targets(self, tokens: list[TokenBatch]) -> tuple[Tensor, Tensor]:
        self.generator.adapters.clear()
        self.language_model.eval()
        logprobs = torch.cat([self.score.distribution(part) for part in tokens])
        self.language_model.train(self.training)
        return teacher_targets(logprobs)

    def after_backward(self) -> None:
        self.generator.adapters.clear()

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        token_loss, l1 = sums["loss"] / units, sums["l1"] / sums["contexts"]
        return {"loss": token_loss + self.settings.l1_coef * l1, "token_loss": token_loss, "l1": l1}

    def exported_parameters(self) -> list[nn.Parameter]:
        return list(self.generator.network.parameters())

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        self.generator.save(weights, folder, self.language_model.source.name)
        save_tokenizer(self.tokenizer, folder)
        save_generation_config(self.language_model.transformer, self.language_model.stop_tokens(), folder)

    def describe(self) -> dict[str, str]:
        return {"What trains": self.generator.describe()}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"encoder": self.generator.encoder.fingerprint}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"generated_lora_parameters": self.generator.targets.plan.total}

    def how_to_load(self, folder: Path) -> str:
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


def teacher_targets(logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities, not renormalised, and their ids. Both are (labels, TEACHER_TOKENS)."""
    likeliest, ids = logprobs.topk(min(TEACHER_TOKENS, logprobs.shape[1]))
    return likeliest.exp(), ids


def distillation_losses(logprobs: Tensor, probabilities: Tensor, ids: Tensor) -> Tensor:
    return -(probabilities * logprobs.gather(1, ids)).sum(1)


def accuracy_sums(correct: Tensor, label_counts: list[int]) -> Sums:
    """`correct` has one flag per label, response by response. Each response's last label is its end token."""
    responses = correct.float().split(label_counts)
    return {
        "correct": correct.sum(),
        "correct_ends": torch.stack([response[-1] for response in responses]).sum(),
        "matched_prefixes": torch.stack([response.cumprod(0).mean() for response in responses]).sum(),
        "labels": correct.new_tensor(len(correct), dtype=torch.long),
        "responses": correct.new_tensor(len(responses), dtype=torch.long),
    }


def accuracy_metrics(sums: dict[str, float]) -> dict[str, float]:
    return {
        "token_accuracy": sums["correct"] / sums["labels"],
        "token_accuracy_without_end": (sums["correct"] - sums["correct_ends"]) / (sums["labels"] - sums["responses"]),
        "prefix_matching": sums["matched_prefixes"] / sums["responses"],
        "perplexity": perplexity_of(sums["nll"] / sums["labels"]),
    }
