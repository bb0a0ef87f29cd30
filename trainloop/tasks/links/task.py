"""One encoder embeds both ends of an edge. Its negatives are the batch's other keys or, in private, public nodes."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as QUERY_AND_VALUE
from torch import Tensor, nn

from trainloop.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens
from trainloop.data.files import Row
from trainloop.data.formats import text_field
from trainloop.data.packing import group_by_length
from trainloop.data.schedule import Schedule
from trainloop.data.spans import check_characters
from trainloop.errors import BadRow, UsageError
from trainloop.model.loading import transformer_blocks
from trainloop.model.lora import Options
from trainloop.model.memory import Budget, choose_budget
from trainloop.model.placement import Placement
from trainloop.tasks.base import Spread, overall_and_by_set
from trainloop.tasks.gradient_rules import Batches, Passes, Sums, clipped_and_noised, coupled
from trainloop.tasks.links import privacy, ranking
from trainloop.tasks.links.export import write_modules
from trainloop.tasks.pretrained import PretrainedTask


class LinkPrediction(PretrainedTask):
    headline, higher_is_better = "mrr", True
    columns = ("q_text", "k_text")
    sums_in_evaluation = False
    _auto_class = transformers.AutoModel
    _peft_task = None
    _default_ctx_len = 32

    def __init__(self, config: Config) -> None:
        self.is_private = config.private
        if config.private:
            privacy.check_private_settings(config)
            self.corpus = privacy.read_corpus(str(config.corpus_path))
            self.random = np.random.default_rng()  # from the system, and never saved
        super().__init__(config)
        self._training_sample: list[Example] = []

    def _study_skeleton(self, skeleton: Any) -> None:
        config = self.config
        if skeleton.config.is_encoder_decoder:
            raise UsageError(f"{config.model_name} has an encoder and a decoder. Use a model that is one or the other.")
        is_decoder = _is_decoder(skeleton)
        if config.pooling == "cls" and is_decoder:
            raise UsageError("In a decoder the first token sees no other, so --pooling cls ignores the text. Use last.")
        if config.pooling == "auto":
            config.pooling = "last" if is_decoder else "cls"

    def _lora_options(self, skeleton: Any) -> Options:
        if self.config.lora_config is not None or self._adapter:
            return super()._lora_options(skeleton)
        usual = ["q_lin", "v_lin"] if skeleton.config.model_type == "distilbert" else ["q_proj", "v_proj"]
        targets = list(QUERY_AND_VALUE.get(skeleton.config.model_type, usual))
        return {"r": 8, "lora_alpha": 16, "lora_dropout": 0.0 if self.is_private else 0.1, "target_modules": targets}

    # Rows

    def encode(self, row: Row) -> Example:
        texts = [text_field(row, name).strip() for name in self.columns]
        example = Example(list(map(self._tokenise, texts)), 1, {"nodes": list(map(_identity, texts))}, "edges")
        if any(len(self.tokenizer.encode(text, verbose=False)) > self.ctx_len for text in texts):
            example.notes.append(f"have a text cut at --ctx-len {self.ctx_len}")
        return example

    def _tokenise(self, text: str) -> Tokens:
        check_characters(text)
        if not (ids := self.tokenizer.encode(text, truncation=True, max_length=self.ctx_len)):
            raise BadRow("a text gives no tokens. Fill it in or remove the row.")
        return Tokens(ids, [False] * len(ids))

    def arrange_data(self, data: Data) -> Data:
        if self.is_private:
            privacy.refuse_repeated_edges(data.train)
        if (wanted := self.config.train_pools * self.config.pool_size) > len(data.train):
            raise UsageError(f"--train-pools needs {wanted} training edges, and there are {len(data.train)}. Lower it.")
        sample = np.random.RandomState(self.config.seed).permutation(len(data.train))[:wanted]
        self._training_sample = data.train.fetch(sample)
        self._check_pools(data)
        return data

    def _check_pools(self, data: Data) -> None:
        for name, edges in data.tests.items():
            if (count := min(len(edges), self.config.max_test_rows or len(edges))) < self.config.pool_size:
                raise UsageError(
                    f"The test set {name} has {count} edges, fewer than one pool of {self.config.pool_size}. "
                    "Add edges, or lower --pool-size."
                )

    def make_schedule(self, data: Data) -> Schedule:
        if not self.is_private:
            return super().make_schedule(data)
        self.accountant = privacy.Accountant(self.config, len(data.train))
        return privacy.PoissonSchedule(data.train.sizes, self.config, self.accountant, self.random)

    # Training

    def load(self, placement: Placement, data: Data) -> Budget:
        if self.is_private and placement.world_size > 1:
            raise UsageError("--private runs on one process, so that sampling and noise have one source. Start one.")
        self._check_token_ids(data)
        self._check_pools(data)
        layers = len(transformer_blocks(self._load_model(placement, data)))
        layer_bytes = 6 * self._shape.activations_per_token  # in fp32, and half as much again for attention
        return choose_budget(self, layers, layer_bytes, placement, self.config.token_budget)

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return group_by_length(examples, budget.tokens, max_rows)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        texts = [sequence.ids for example in examples for sequence in example.sequences]
        return self._padded(texts) | {"rows": len(examples)}

    def _padded(self, texts: list[list[int]]) -> dict[str, Any]:
        width, padding = max(map(len, texts)), self.tokenizer.pad_token_id or 0
        return {
            "ids": torch.tensor([ids + [padding] * (width - len(ids)) for ids in texts]),
            "mask": torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in texts]),
        }

    def forward(self, batch: dict[str, Any]) -> Sums:
        """The embeddings, as (rows, texts of a row, width)."""
        return {"outputs": self._embed(batch["ids"], batch["mask"]).unflatten(0, (batch["rows"], -1))}

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        no_cache = {"use_cache": False} if getattr(self.source.config, "use_cache", False) else {}
        hidden = self.model(input_ids=ids, attention_mask=mask, **no_cache).last_hidden_state
        return ranking.pool(hidden.float(), mask, self.config.pooling)

    def accumulate_gradients(self, batches: Batches, passes: Passes) -> Sums:
        if not self.is_private:
            return coupled(
                batches, passes, lambda outputs, edges: ranking.edge_losses(self._scores(outputs, edges)).sum()
            )
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        losses = self._tuple_losses([edge for batch in batches for edge in batch], passes)
        expected = self.config.global_batch_size or 1
        return clipped_and_noised(losses, trained, self.config.clip, self.accountant.sigma, expected, self.random)

    def _tuple_losses(self, edges: list[Example], passes: Passes) -> Iterator[Tensor]:
        for edge in edges:
            drawn = self.random.integers(len(self.corpus), size=self.config.negatives)
            texts = [*edge.sequences, *(self._tokenise(self.corpus[node]) for node in drawn)]
            # From one known stream, each edge would shift the dropout masks of all that follow it.
            torch.manual_seed(int(self.random.integers(2**63)))
            (embeddings,) = passes.forward([replace(edge, sequences=texts)])["outputs"]
            yield ranking.tuple_loss(embeddings, self.config.similarity)

    def _scores(self, embeddings: Tensor, edges: list[Example]) -> Tensor:
        nodes = torch.tensor([edge.extra["nodes"] for edge in edges], dtype=torch.long).view(-1, 2)
        return ranking.masked_scores(embeddings, nodes, self.config.similarity)

    def checkpoint_state(self) -> dict[str, Any]:
        return {"history": self.accountant.history} | self.accountant.report() if self.is_private else {}

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        if not self.is_private:
            return
        if saved is not None and "history" not in saved:
            raise UsageError(
                "This checkpoint was trained without --private, so no epsilon can hold for it. Start anew."
            )
        self.accountant.resume(saved["history"] if saved else [], steps_left)

    def identity(self) -> dict[str, Any]:
        corpus = {"the corpus": _identity("\n".join(self.corpus))} if self.is_private else {}
        return super().identity() | corpus

    # Evaluating and saving

    def assess_test_sets(self, tests: dict[str, Examples], spread: Spread) -> dict[str, Any]:
        size, results, dropped = self.config.pool_size, {}, 0
        for name, edges in tests.items():
            count = max(self.config.rows_to_evaluate(len(edges)), size)
            results[name] = self._rank_in_pools(edges.fetch(range(count - count % size)), spread)
            dropped += count % size
        metrics = overall_and_by_set(_measure, results) | {"edges_beyond_last_pool": dropped}
        if self._training_sample:
            on_training = _measure(self._rank_in_pools(self._training_sample, spread))
            metrics |= {f"training_edges/{name}": value for name, value in on_training.items()}
        return metrics | (self.accountant.report() if self.is_private else {})

    def _rank_in_pools(self, edges: list[Example], spread: Spread) -> list[tuple[int, float]]:
        """Each edge's rank and loss. A text is embedded once, however many edges it is in."""

        def embed(texts: list[list[int]]) -> list[np.ndarray]:
            padded = {name: tensor.to(self.model.device) for name, tensor in self._padded(texts).items()}
            return list(self._embed(**padded).cpu().numpy())

        places: dict[tuple[int, ...], int] = {}
        ends = torch.tensor([[places.setdefault(tuple(s.ids), len(places)) for s in edge.sequences] for edge in edges])
        # In float64, where equal embeddings give equal scores, whatever their place in the product.
        vectors = torch.as_tensor(np.stack(spread(embed, list(map(list, places))))).double()
        results: list[tuple[int, float]] = []
        for start in range(0, len(edges), self.config.pool_size):
            pool = slice(start, start + self.config.pool_size)
            scores = self._scores(vectors[ends[pool]], edges[pool])
            results += zip(ranking.ranks(scores.float()).tolist(), ranking.edge_losses(scores).tolist(), strict=True)
        return results

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        # sentence-transformers pads with the tokenizer, and would wrap each text in a chat template.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side, self.tokenizer.chat_template = "right", None
        super().export(weights, folder)
        width = self.source.config.get_text_config().hidden_size
        write_modules(folder, width, self.config.pooling, self.config.similarity, self.ctx_len)

    def shape(self) -> None:
        """The estimate is made for language models."""

    def facts(self) -> dict[str, Any]:
        return super().facts() | ({"privacy": self.accountant.report()} if self.is_private else {})

    def how_to_load(self, folder: Path) -> str:
        warning = " Only that folder is safe to publish." * self.is_private
        return f"Load the result with sentence_transformers.SentenceTransformer({str(folder)!r}).{warning}"


def _measure(results: list[tuple[int, float]]) -> dict[str, float]:
    ranks, losses = zip(*results, strict=True)
    return {"eval_loss": sum(losses) / len(losses)} | ranking.ranking_metrics(torch.tensor(ranks))


def _identity(text: str) -> int:
    """Equal for texts that only differ in how their spaces and accents were saved."""
    plain = " ".join(unicodedata.normalize("NFC", text).split())
    return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest(), signed=True)


def _is_decoder(skeleton: Any) -> bool:
    """By what its attention layers say or, if it has none that do, by the heads that exist for it."""
    if flags := [module.is_causal for module in skeleton.modules() if hasattr(module, "is_causal")]:
        return any(flags)
    kind = type(skeleton.config)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
