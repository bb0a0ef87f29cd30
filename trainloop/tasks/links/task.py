"""One encoder embeds both ends of an edge. An edge's negatives are the other keys of the whole update."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.data.inputs import in_plain_form, joined
from trainloop.data.io.files import Row
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import text_field
from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.grading.row_metrics import Answer
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.dropout import disable_dropout
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Grader, Inference, Sums, Task, Update
from trainloop.tasks.links import ranking
from trainloop.tasks.links.corpus import plain_text
from trainloop.tasks.links.encoder import TextEncoder, own_modules
from trainloop.tasks.links.modules import write_modules
from trainloop.tasks.links.settings import LinkSettings
from trainloop.tasks.shared_settings import DropoutSettings


class LinkPrediction(Task):
    headline = "mrr"
    higher_is_better = True
    columns = ("q_text", "k_text")
    sums_in_evaluation = False
    default_lora_dropout = 0.1  # with --disable-dropout false

    def __init__(self, config: Config) -> None:
        has_dropout = not config.own(DropoutSettings).disable_dropout
        encoder = TextEncoder(config, self.default_lora_dropout if has_dropout else 0.0)
        super().__init__(encoder.config)
        self.encoder = encoder
        self.settings = self.config.own(LinkSettings)

    # Rows

    def encode(self, row: Row) -> Example:
        encoder = self.encoder
        texts = [text_field(row, name).strip() for name in self.columns]
        drop_if_unwanted(row)
        nodes = [node_id(text) for text in texts]
        example = Example([encoder.tokenise(text) for text in texts], 1, {"nodes": nodes}, "edges")
        example.given = [joined(*sorted(texts, key=in_plain_form))]  # either way round, an edge has one score
        if any(len(encoder.tokenizer.encode(text, verbose=False)) > encoder.ctx_len for text in texts):
            example.notes.append(f"have a text cut at --ctx-len {encoder.ctx_len}")
        return example

    def arrange_data(self, data: Data) -> Data:
        wanted = self.settings.train_pools * self.settings.pool_size
        if wanted > len(data.train):
            raise UsageError(f"--train-pools needs {wanted} training edges, and there are {len(data.train)}. Lower it.")
        self._check_pools(data)
        return data

    def _check_pools(self, data: Data) -> None:
        for name, edges in data.tests.items():
            count = min(len(edges), self.config.data.max_test_rows or len(edges))
            if count < self.settings.pool_size:
                raise UsageError(
                    f"The test set {name} has {count} edges, fewer than one pool of {self.settings.pool_size}. "
                    "Add edges, or lower --pool-size."
                )

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self._check_pools(data)
        order = np.random.RandomState(self.config.optim.seed).permutation(len(data.train))
        self._training_sample = data.train.fetch(order[: self.settings.train_pools * self.settings.pool_size])
        self.encoder.load(placement, data)
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self, in_adapter_too=False)  # the adapter has one only if the user has asked for it
        return self.encoder.choose_budget(self, placement, data)

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        """The loss couples all edges of the update, on all ranks, yet memory only holds one micro-batch.

        So a first pass without gradients gives all embeddings, and from them the loss's slope at each.
        The micro-batches then carry those slopes back through the encoder.
        """
        micro_batches = inference.micro_batches(update)
        if inference.world.size == 1 and len(micro_batches) == 1:
            return update  # `forward` sees the whole update

        local_edges: list[Example] = []
        local_results: list[tuple[Tensor, list[int]]] = []
        for micro_batch in micro_batches:
            embeddings = inference.forward(micro_batch)["embeddings"].cpu()
            if not micro_batch.is_dummy:
                local_edges += micro_batch.examples
                local_results += zip(embeddings, _nodes(micro_batch.examples).tolist(), strict=True)
        torch.manual_seed(torch.initial_seed())  # the second pass must draw the same dropout masks

        results_by_rank = inference.world.gather_lists([local_results])
        if not local_edges:
            return update
        results = [result for rank_results in results_by_rank for result in rank_results]
        embeddings = torch.stack([embedding for embedding, _ in results]).to(inference.world.device).requires_grad_()
        losses = self._edge_losses(embeddings, torch.tensor([nodes for _, nodes in results]))
        (slopes,) = torch.autograd.grad(losses.sum(), embeddings)

        first = sum(map(len, results_by_rank[: inference.world.rank]))
        prepared = {
            id(edge): replace(edge, extra=edge.extra | {"loss": losses[index].detach(), "slope": slopes[index]})
            for index, edge in enumerate(local_edges, first)
        }
        # In their first order, so that they are cut into the same micro-batches again.
        return replace(update, local_examples=[prepared[id(edge)] for edge in update.local_examples])

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        ids, mask = self.encoder.pad([sequence.ids for sequence in sequences_of(examples)])
        batch = {"ids": ids, "mask": mask, "nodes": _nodes(examples)}
        if "slope" in examples[0].extra:
            batch["slopes"] = torch.stack([edge.extra["slope"] for edge in examples])
            batch["losses"] = torch.stack([edge.extra["loss"] for edge in examples])
        return batch

    def forward(self, batch: dict[str, Any]) -> Sums:
        embeddings = self.encoder.embed(batch["ids"], batch["mask"]).unflatten(0, (-1, 2))  # (edges, 2, width)
        if not torch.is_grad_enabled():  # the first pass
            return {"embeddings": embeddings}
        if "slopes" not in batch:
            with torch.autocast(embeddings.device.type, enabled=False):
                return {"loss": self._edge_losses(embeddings, batch["nodes"]).sum()}
        # It has the value of these edges' losses, and the gradient of the whole update's loss.
        surrogate = (embeddings * batch["slopes"]).sum()
        return {"loss": batch["losses"].sum() + (surrogate - surrogate.detach())}

    def _edge_losses(self, embeddings: Tensor, nodes: Tensor) -> Tensor:
        return ranking.edge_losses(ranking.masked_scores(embeddings, nodes, self.settings.similarity))

    # Evaluating

    def grader(self, tests: dict[str, Examples]) -> Grader:
        return Grader(ranking.METRICS, lambda name, inference: self._rank(tests[name], inference))

    def _rank(self, edges: Examples, inference: Inference) -> list[Answer]:
        count = self._edges_to_rank(edges)
        order = np.arange(count)
        if self.config.data.test_sample == "random":  # or a sorted file would fill each pool with near neighbours
            order = np.random.RandomState(0).permutation(count)
        return self._rank_in_pools(edges.fetch(order[: count - count % self.settings.pool_size]), inference)

    def _edges_to_rank(self, edges: Examples) -> int:
        return max(self.config.rows_to_evaluate(len(edges)), self.settings.pool_size)

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        left_over = sum(self._edges_to_rank(edges) % self.settings.pool_size for edges in tests.values())
        metrics: dict[str, Any] = {"edges_beyond_last_pool": left_over}
        if self._training_sample:
            answers = self._rank_in_pools(self._training_sample, inference)
            metrics |= {f"training_edges/{metric.name}": metric.over_answers(answers) for metric in ranking.METRICS}
        return metrics

    def _rank_in_pools(self, edges: list[Example], inference: Inference) -> list[Answer]:
        """A text is embedded once, however many edges it is in."""

        def embed(texts: list[list[int]]) -> list[np.ndarray]:
            ids, mask = self.encoder.pad(texts)
            device = inference.world.device
            return list(self.encoder.embed(ids.to(device), mask.to(device)).cpu().numpy())

        ends = [tuple(sequence.ids) for sequence in sequences_of(edges)]
        distinct = list(dict.fromkeys(ends))
        vectors = dict(zip(distinct, inference.map_over_ranks(embed, [list(ids) for ids in distinct]), strict=True))

        results: list[tuple[int, float]] = []
        for start in range(0, len(edges), self.settings.pool_size):
            stop = start + self.settings.pool_size
            # In float64, where equal embeddings give equal scores, whatever their place in the product.
            embeddings = torch.as_tensor(np.stack([vectors[ids] for ids in ends[2 * start : 2 * stop]])).double()
            nodes = _nodes(edges[start:stop])
            scores = ranking.masked_scores(embeddings.unflatten(0, (-1, 2)), nodes, self.settings.similarity)
            results += zip(ranking.ranks(scores.float()).tolist(), ranking.edge_losses(scores).tolist(), strict=True)
        return [self._answer(edge, rank, loss) for edge, (rank, loss) in zip(edges, results, strict=True)]

    def _answer(self, edge: Example, rank: int, loss: float) -> Answer:
        query, key = (self.encoder.tokenizer.decode(end.ids, skip_special_tokens=True) for end in edge.sequences)
        return Answer(edge.row, edge.source, query, key, f"rank {rank}", details={"rank": rank, "loss": loss})

    # Saving

    def exported_parameters(self) -> list[nn.Parameter]:
        return self.encoder.exported_parameters()

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        # sentence-transformers pads with the tokenizer, and would wrap each text in a chat template.
        tokenizer = self.encoder.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        tokenizer.chat_template = None
        self.encoder.export(weights, folder)
        width = self.encoder.source.config.get_text_config().hidden_size
        write_modules(folder, width, self.encoder.modules_to_write)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """Also as the base of a comparison, a sentence-transformers model is scored in its own way."""
        if not export.record and not export.adapter and (own := own_modules(export.source)) and not own.unsupported:
            return {"pooling": "auto", "similarity": "auto", "ctx_len": None}
        return {}

    def how_to_load(self, folder: Path) -> str:
        return f"Load the result with sentence_transformers.SentenceTransformer({str(folder)!r})."


def node_id(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(plain_text(text), digest_size=8).digest(), signed=True)


def _nodes(edges: Sequence[Example]) -> Tensor:
    return torch.tensor([edge.extra["nodes"] for edge in edges])
