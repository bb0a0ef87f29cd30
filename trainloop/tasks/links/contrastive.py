"""One encoder embeds a query, its key and any hard negatives. The keys of the whole update are its negatives too."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.dropout import disable_dropout
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Inference, Sums, Task, Update
from trainloop.tasks.links import ranking
from trainloop.tasks.links.corpus import plain_text
from trainloop.tasks.links.encoder import TextEncoder, own_modules
from trainloop.tasks.links.modules import write_modules


class Contrastive(Task):
    higher_is_better = True
    sums_in_evaluation = False

    def __init__(self, encoder: TextEncoder) -> None:
        super().__init__(encoder.config)
        self.encoder = encoder
        self.similarity = encoder.modules_to_write.similarity

    def example_of(self, texts: list[str], row_format: str) -> Example:
        encoder, nodes = self.encoder, list(map(node_id, texts))
        example = Example(list(map(encoder.tokenise, texts)), 1, {"nodes": nodes}, row_format)
        if any(len(encoder.tokenizer.encode(text, verbose=False)) > encoder.ctx_len for text in texts):
            example.notes.append(f"have a text cut at --ctx-len {encoder.ctx_len}")
        return example

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.encoder.load(placement, data)
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self, in_adapter_too=False)  # the adapter has one only if the user has asked for it
        return self.encoder.choose_budget(self, placement, data)

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        """The loss couples all rows of the update, on all ranks, yet memory only holds one micro-batch.

        So a first pass without gradients gives all embeddings, and from them the loss's slope at each.
        The micro-batches then carry those slopes back through the encoder.
        """
        micro_batches = inference.micro_batches(update)
        if inference.world.size == 1 and len(micro_batches) == 1:
            return update  # `forward` sees the whole update

        local_rows: list[Example] = []
        local_results: list[tuple[Tensor, list[int]]] = []
        for micro_batch in micro_batches:
            embeddings = inference.forward(micro_batch)["embeddings"].cpu()
            if not micro_batch.is_dummy:
                nodes = _nodes(micro_batch.examples)
                local_rows += micro_batch.examples
                local_results += zip(embeddings.split(list(map(len, nodes))), nodes, strict=True)
        torch.manual_seed(torch.initial_seed())  # the second pass must draw the same dropout masks

        results_by_rank = inference.world.gather_lists([local_results])
        if not local_rows:
            return update
        results = [result for rank_results in results_by_rank for result in rank_results]
        embeddings = torch.cat([of_row for of_row, _ in results]).to(inference.world.device).requires_grad_()
        losses = self._losses(embeddings, [nodes for _, nodes in results])
        slopes = torch.autograd.grad(losses.sum(), embeddings)[0].split([len(nodes) for _, nodes in results])

        first = sum(map(len, results_by_rank[: inference.world.rank]))
        prepared = {
            id(row): replace(row, extra=row.extra | {"loss": losses[index].detach(), "slope": slopes[index]})
            for index, row in enumerate(local_rows, first)
        }
        # In their first order, so that they are cut into the same micro-batches again.
        return replace(update, local_examples=[prepared[id(row)] for row in update.local_examples])

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        ids, mask = self.encoder.pad([sequence.ids for sequence in sequences_of(examples)])
        batch: dict[str, Any] = {"ids": ids, "mask": mask, "nodes": _nodes(examples)}
        if "slope" in examples[0].extra:
            batch["slopes"] = torch.cat([row.extra["slope"] for row in examples])
            batch["losses"] = torch.stack([row.extra["loss"] for row in examples])
        return batch

    def forward(self, batch: dict[str, Any]) -> Sums:
        embeddings = self.encoder.embed(batch["ids"], batch["mask"])
        if not torch.is_grad_enabled():  # the first pass
            return {"embeddings": embeddings}
        if "slopes" not in batch:
            with torch.autocast(embeddings.device.type, enabled=False):
                return {"loss": self._losses(embeddings, batch["nodes"]).sum()}
        # It has the value of these rows' losses, and the gradient of the whole update's loss.
        surrogate = (embeddings * batch["slopes"]).sum()
        return {"loss": batch["losses"].sum() + (surrogate - surrogate.detach())}

    def _losses(self, embeddings: Tensor, nodes: list[list[int]]) -> Tensor:
        positives = [self.positives_of(query) for query, *_ in nodes]
        return ranking.edge_losses(ranking.masked_scores(embeddings, nodes, self.similarity, positives))

    def positives_of(self, query: int) -> np.ndarray:
        """The nodes that are never a negative of this one, whichever row brings them into the update."""
        return np.empty(0, dtype=np.int64)

    def embed_texts(self, texts: list[tuple[int, ...]], inference: Inference) -> Tensor:
        """Each distinct one once. In float64, equal embeddings give equal scores wherever they stand in a product."""

        def embed(batch: list[tuple[int, ...]]) -> list[np.ndarray]:
            ids, mask = self.encoder.pad(list(map(list, batch)))
            device = inference.world.device
            return list(self.encoder.embed(ids.to(device), mask.to(device)).cpu().numpy())

        distinct = list(dict.fromkeys(texts))
        vectors = dict(zip(distinct, inference.map_over_ranks(embed, distinct), strict=True))
        return torch.as_tensor(np.stack([vectors[text] for text in texts])).double()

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


def stored_nodes(examples: Examples) -> Iterator[list[int]]:
    """Each row's query, key and negatives, without reading its tokens."""
    return (extra["nodes"] for part in examples.parts for extra in part.extras())


def _nodes(examples: Sequence[Example]) -> list[list[int]]:
    return [example.extra["nodes"] for example in examples]
