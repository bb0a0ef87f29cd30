"""Trains the hypernetwork through the frozen model, which answers each question under its own context's adapter."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.checkpoints.exported import Export
from trainloop.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens
from trainloop.data.files import Row
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.model.batch import TokenBatch
from trainloop.model.export import save_generation_config
from trainloop.model.lora import Options
from trainloop.model.memory import Budget
from trainloop.model.placement import Placement
from trainloop.settings import flag
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.context import losses, mixing
from trainloop.tasks.context.adapters import RowAdapters, read_options
from trainloop.tasks.context.generator import AdapterGenerator, adopt_saved_settings
from trainloop.tasks.context.hypernetwork import Sizes, l1_terms
from trainloop.tasks.context.rows import encode_row
from trainloop.tasks.context.saved import SavedHypernetwork
from trainloop.tasks.gradient_rules import Batches, Passes, Sums, summed

MOST_TOKENS_WITH_LOGITS = 4096  # accuracy and distillation hold a whole row of logits for each label
_NOT_IN_BASELINE = (
    *("init_hypernetwork", "encoder_model", "encoder_layers", "use_kl_loss", "l1_coef", "add_negative_prompt"),
    *("repeat_prob", *(declared.name for declared in fields(Sizes))),
)


class ContextToLora(CausalTask):
    columns = ("context", "prompts", "responses")

    def __init__(self, config: Config) -> None:
        for name in config.changed(_NOT_IN_BASELINE if config.baseline else ["init_adapter", "num_samples"]):
            mode = "with --baseline" if config.baseline else "on a hypernetwork"
            raise UsageError(f"{flag(name)} has no effect {mode}. Drop it.")
        if config.init_hypernetwork:
            adopt_saved_settings(config, SavedHypernetwork(config.init_hypernetwork))
        config.lora = config.lora or config.baseline
        self._trains_model = self.shares_prefixes = config.baseline
        super().__init__(config)

    def _study_skeleton(self, skeleton: Any) -> None:
        super()._study_skeleton(skeleton)
        self.generator = None if self.config.baseline else AdapterGenerator(self.config, skeleton)

    def _lora_options(self, skeleton: Any) -> Options:
        """For the baseline. Its scale is 2 sqrt(r), unless the config gives an alpha."""
        given = self.config.lora_config
        if self._adapter or (isinstance(given, dict) and "lora_alpha" in given):
            return super()._lora_options(skeleton)
        options = read_options(given, skeleton)
        return options | {"lora_alpha": 2 * options["r"] ** 1.5 if type(options["r"]) is int else 1}

    # Rows

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | ({"encoder": self.generator.encoding_key()} if self.generator else {})

    def encode(self, row: Row) -> Example:
        return encode_row(row, self.config, self._exchange, self.generator.encoder if self.generator else None)

    def _exchange(self, prompt: str, response: str) -> Tokens:
        if not self.tokenizer.chat_template:
            return self.text.encode(f"{prompt}\n", response)
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return self.chat.encode(messages, [1])[0]

    def uses_chat(self, data: Data) -> bool:
        return bool(self.tokenizer.chat_template)

    def arrange_data(self, data: Data) -> Data:
        if not (self.config.repeat_prob or self.config.add_negative_prompt):
            return data
        return Data(Examples([mixing.with_added_prompts(part, self.config) for part in data.train.parts]), data.tests)

    def make_schedule(self, data: Data) -> Schedule:
        return Schedule(data.train.sizes, self.config, mixing.draws_per_epoch(data.train.sizes))

    # Training

    def download(self) -> None:
        super().download()
        if self.generator:
            self.generator.encoder.source.download()

    def load(self, placement: Placement, data: Data) -> Budget:
        if self.generator and placement.sharded:
            raise UsageError(
                "A hypernetwork cannot train under ZeRO-3 or FSDP: they need all ranks to run the same modules, and "
                "each rank skips the encoder for the contexts that it has cached. Use DDP, zero1 or zero2."
            )
        budget = super().load(placement, data)
        budget.tokens = min(budget.tokens, MOST_TOKENS_WITH_LOGITS)
        budget.tokens_with_prefix = min(budget.tokens_with_prefix, MOST_TOKENS_WITH_LOGITS)
        return budget

    def _load_companions(self, placement: Placement) -> None:
        if self.generator:
            if self.score.route.layout == "single":
                self._recomputable = []  # one backward follows several forwards, each under other adapters
            self.generator.load(placement, self._base_fingerprint)
            self.adapters = RowAdapters(self.score.model, self.generator.targets)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        config, rows = self.config, [(row, e, s) for row, e in enumerate(examples) for s in e.sequences]
        weights = [1 / (len(e.sequences) * s.labels) if config.per_context_loss else 1.0 for _, e, s in rows]
        tokens, owners = self.collate_tokens(examples), iter(row for row, *_ in rows)
        teacher = [Tokens(**each) for e in examples for each in e.extra["with_context"]] if config.use_kl_loss else []
        return {
            "tokens": tokens,
            "owners": [_by_position(part, [next(owners) for _ in part.places]) for part in tokens],
            "weights": torch.tensor(weights).repeat_interleave(torch.tensor([s.labels for *_, s in rows])),
            "contexts": [example.extra.get("context", []) for example in examples],
            "teacher": self.score.collate(teacher) if teacher else [],
        }

    def forward(self, batch: dict[str, Any]) -> Sums:
        sums: Sums = {}
        teacher = self._teacher(batch["teacher"]) if batch["teacher"] else None
        if self.generator:
            generated = self.generator(batch["contexts"])
            stacked = self.generator.network.with_shared(generated)
            sums = {"l1": l1_terms(generated).sum(), "contexts": batch["weights"].new_tensor(len(batch["contexts"]))}
        needs_all_tokens, parts = teacher is not None or not self.training, []
        for tokens, owners in zip(batch["tokens"], batch["owners"], strict=True):
            if self.generator:
                self.adapters.use(stacked, owners)
            parts.append(self.score.distribution(tokens) if needs_all_tokens else self.score([tokens]).logprobs)
        if self.generator and not self.training:  # in training, recomputed layers need them in the backward pass
            self.adapters.clear()
        logprobs = torch.cat(parts)
        if not needs_all_tokens:
            return sums | {"loss": -(batch["weights"] * logprobs).sum()}
        labels = torch.cat([t.targets if t.repeats is None else t.targets[t.repeats] for t in batch["tokens"]])
        nll = -logprobs.gather(1, labels[:, None])[:, 0]
        sums["loss"] = (batch["weights"] * (losses.distillation_losses(logprobs, *teacher) if teacher else nll)).sum()
        if self.training:
            return sums
        counts = [count for tokens in batch["tokens"] for count in tokens.label_counts]
        by_response = torch.stack([each.sum() for each in (batch["weights"] * nll).split(counts)])
        sums |= {"nll": nll.sum(), "sequence_losses": by_response}
        return sums | losses.accuracy_sums(logprobs.argmax(1) == labels, counts)

    @torch.no_grad()
    def _teacher(self, tokens: list[TokenBatch]) -> tuple[Tensor, Tensor]:
        self.adapters.clear()
        self.score.model.eval()
        logprobs = torch.cat([self.score.distribution(part) for part in tokens])
        self.score.model.train(self.training)
        return losses.teacher_targets(logprobs)

    def accumulate_gradients(self, batches: Batches, passes: Passes) -> Sums:
        """The token term is a mean over the update's units, and the L1 term a mean over its contexts."""
        l1_weight = self.config.l1_coef * passes.units / passes.rows
        try:
            return summed(batches, passes, lambda sums: sums["loss"] + l1_weight * sums.get("l1", 0))
        finally:
            if self.generator:
                self.adapters.clear()

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        token_loss, l1 = sums["loss"] / units, sums.get("l1", 0) / sums.get("contexts", 1)
        return {"loss": token_loss + self.config.l1_coef * l1} | (
            {"token_loss": token_loss, "l1": l1} if self.generator else {}
        )

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        means = {f"eval_{name}": value for name, value in self.update_metrics(sums, units).items()}
        return means | losses.accuracy_metrics(sums)

    # Saving

    def exported_parameters(self) -> list[nn.Parameter]:
        return list(self.generator.network.parameters()) if self.generator else super().exported_parameters()

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        if self.generator is None:
            return super().export(weights, folder)
        self.generator.save(weights, folder, self.source.name)
        self.tokenizer.save_pretrained(folder)
        save_generation_config(self.score.model, self._stop_tokens(), folder)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        if export.adapter or not export.record:
            return super().settings_to_evaluate(export) | {"baseline": True}
        base = SavedHypernetwork(str(export.folder)).base_model(export.given_base)
        return {"model_name": base, "init_hypernetwork": str(export.folder)}

    def describe(self) -> dict[str, str]:
        return {"What trains": self.generator.describe()} if self.generator else super().describe()

    def shape(self) -> Any:
        return None if self.generator else super().shape()

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({"the encoder": self.generator.encoder.fingerprint} if self.generator else {})

    def facts(self) -> dict[str, Any]:
        generated = {"generated_lora_parameters": self.generator.targets.plan.total} if self.generator else {}
        return super().facts() | generated | {"prompt_suffix": "" if self._is_chat else "\n"}

    def how_to_load(self, folder: Path) -> str:
        if self.generator is None:
            return super().how_to_load(folder)
        return f"Turn a document into an adapter with: trainloop adapt {folder} --document FILE --output-dir ADAPTER"


def _by_position(tokens: TokenBatch, rows: list[int]) -> Tensor:
    """The row that each position of the batch belongs to, given each sequence's. Padding belongs to row 0."""
    owners = torch.zeros(tokens.inputs["input_ids"].numel(), dtype=torch.long)
    for places, row in zip(tokens.places, rows, strict=True):
        owners[places] = row
    return owners
