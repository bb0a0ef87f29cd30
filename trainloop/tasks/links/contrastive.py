"""One encoder embeds a query, its key and any hard negatives. The keys of the whole update are its negatives too."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import to_device
from trainloop.models.memory.budget import Budget
from trainloop.models.parts import disable_dropout
from trainloop.tasks.base import Inference, Sums, Task, Update
from trainloop.tasks.links.encoder import Role, TextEncoder, own_sentence_config

COSINE_TEMPERATURE = 0.05


class Contrastive(Task):
    higher_is_better = True
    sums_in_evaluation = False

    def __init__(self, encoder: TextEncoder) -> None:
        super().__init__(encoder.config)
        self.encoder = encoder
        self.similarity = encoder.sentence_config.similarity

    def example_of(self, texts: list[str], row_format: str, roles: Sequence[Role] = ()) -> Example:
        encoder, nodes = self.encoder, list(map(node_id, texts))
        sequences = [encoder.tokenise(text, role) for text, role in zip_longest(texts, roles)]
        example = Example(sequences, 1, {"nodes": nodes}, row_format)
        whole = [encoder.tokenizer.encode(text, verbose=False) for text in texts]
        cuts = {len(kept.ids) for kept, ids in zip(sequences, whole, strict=True) if len(kept.ids) < len(ids)}
        for length in sorted(cuts):
            limit = "--ctx-len" if length == encoder.ctx_len else "the model's own length for it,"
            example.notes.append(f"have a text cut at {limit} {length}")
        return example

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.encoder.load(placement, data)
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self, in_adapter_too=False)  # the adapter has one only if the user has asked for it
        return self.encoder.choose_budget(self, placement, data)

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        """The loss couples all rows of the update, on all ranks, yet memory only holds one micro-batch.

        So a first pass without gradients gives all embeddings, and from them the loss's gradient at each.
        The micro-batches then carry those gradients back through the encoder.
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
        embeddings_by_row, nodes_by_row = zip(*chain.from_iterable(results_by_rank), strict=True)
        embeddings = torch.cat(embeddings_by_row).to(inference.world.device).requires_grad_()
        losses = self._losses(embeddings, list(nodes_by_row))
        gradients = torch.autograd.grad(losses.sum(), embeddings)[0].split(list(map(len, nodes_by_row)))

        first = sum(map(len, results_by_rank[: inference.world.rank]))
        prepared = {
            id(row): replace(row, extra=row.extra | {"loss": losses[index].detach(), "gradient": gradients[index]})
            for index, row in enumerate(local_rows, first)
        }
        # In their first order, so that they are cut into the same micro-batches again.
        return replace(update, local_examples=[prepared[id(row)] for row in update.local_examples])

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        ids, mask = self.encoder.pad([sequence.ids for sequence in sequences_of(examples)])
        batch: dict[str, Any] = {"ids": ids, "mask": mask, "nodes": _nodes(examples)}
        if "gradient" in examples[0].extra:
            batch["gradients"] = torch.cat([row.extra["gradient"] for row in examples])
            batch["losses"] = torch.stack([row.extra["loss"] for row in examples])
        return batch

    def forward(self, batch: dict[str, Any]) -> Sums:
        embeddings = self.encoder.embed(batch["ids"], batch["mask"])
        if not torch.is_grad_enabled():  # the first pass
            return {"embeddings": embeddings}
        if "gradients" not in batch:
            with torch.autocast(embeddings.device.type, enabled=False):
                return {"loss": self._losses(embeddings, batch["nodes"]).sum()}
        # It has the value of these rows' losses, and the gradient of the whole update's loss.
        surrogate = (embeddings * batch["gradients"]).sum()
        return {"loss": batch["losses"].sum() + (surrogate - surrogate.detach())}

    def _losses(self, embeddings: Tensor, nodes: list[list[int]]) -> Tensor:
        positives = [self.positives_of(query) for query, *_ in nodes]
        return edge_losses(masked_scores(embeddings, nodes, self.similarity, positives))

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

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        self.encoder.export(weights, folder)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """Also as the base of a comparison, a sentence-transformers model is scored in its own way."""
        if (
            not export.record
            and not export.adapter
            and (own := own_sentence_config(export.source))
            and not own.unsupported
        ):
            return {"pooling": "auto", "similarity": "auto", "ctx_len": None}
        return {}

    def how_to_load(self, folder: Path) -> str:
        return f"Load the result with sentence_transformers.SentenceTransformer({str(folder)!r})."


def plain_text(text: str) -> bytes:
    """Equal for texts that only differ in how their spaces and accents were saved."""
    return " ".join(unicodedata.normalize("NFC", text).split()).encode()


def node_id(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(plain_text(text), digest_size=8).digest(), signed=True)


def stored_nodes(examples: Examples) -> Iterator[list[int]]:
    """Each row's query, key and negatives, without reading its tokens."""
    return (extra["nodes"] for part in examples.parts for extra in part.extras())


def _nodes(examples: Sequence[Example]) -> list[list[int]]:
    return [example.extra["nodes"] for example in examples]


def similarities(queries: Tensor, keys: Tensor, similarity: str) -> Tensor:
    """(..., queries, width) and (..., keys, width) to (..., queries, keys)."""
    if similarity == "cosine":
        return normalize(queries, dim=-1) @ normalize(keys, dim=-1).mT / COSINE_TEMPERATURE
    return queries @ keys.mT


def masked_scores(
    embeddings: Tensor, nodes: list[list[int]], similarity: str, positives: Sequence[np.ndarray] = ()
) -> Tensor:
    """Every query against every key, and then against every hard negative.

    `nodes` identifies each row's query, key and negatives, and `embeddings` has a line for each of those in turn.
    Any other text that is the row's own key or query again is no negative; it gets minus infinity.
    So does any that is among the row's `positives`: the nodes of all that its query is paired with.
    """
    starts = [0, *accumulate(map(len, nodes))]
    negatives = [place for start, stop in pairwise(starts) for place in range(start + 2, stop)]
    queries, keys = starts[:-1], [start + 1 for start in starts[:-1]] + negatives
    key_nodes = np.array([node for of_row in nodes for node in of_row])[keys]
    own = np.array([of_row[:2] for of_row in nodes])
    is_masked = (own[:, :, None] == key_nodes).any(1)
    for row, of_query in enumerate(positives):
        is_masked[row] |= np.isin(key_nodes, of_query)
    np.fill_diagonal(is_masked, False)
    of_queries, of_keys = (embeddings[to_device(np.array(places), embeddings.device)] for places in (queries, keys))
    scores = similarities(of_queries, of_keys, similarity)
    return scores.masked_fill(to_device(is_masked, scores.device), -torch.inf)


def edge_losses(scores: Tensor) -> Tensor:
    return scores.logsumexp(1) - scores.diagonal()
