"""One encoder embeds both ends of an edge. An edge's negatives are the other keys of the whole update."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.tasks.embedding import LinkSettings
from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.data.inputs import either_way_round
from trainloop.data.rows import Row, text_field
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.errors import UsageError
from trainloop.grading.row_metrics import LOSS, Answer, RowMetric
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Grader, Inference
from trainloop.tasks.links.contrastive import Contrastive, edge_losses, masked_scores
from trainloop.tasks.links.encoder import SentenceConfig, TextEncoder, choose_sentence_config, open_encoder


def key_ranks(scores: Tensor) -> Tensor:
    """Each true key's rank, from 1. It loses a tie, and any comparison with NaN."""
    return (~(scores < scores.diagonal()[:, None])).sum(1)


def _mean_of(name: str, of_rank: Callable[[int], float]) -> RowMetric:
    return RowMetric(name, lambda answer: (of_rank(answer.details["rank"]), 1))


METRICS = (
    _mean_of("mrr", lambda rank: 1 / rank),
    _mean_of("p_at_1", lambda rank: rank == 1),
    _mean_of("ndcg_at_10", lambda rank: (rank <= 10) / math.log2(rank + 1)),
    _mean_of("ndcg_at_100", lambda rank: (rank <= 100) / math.log2(rank + 1)),
    LOSS,
)


class LinkPrediction(Contrastive):
    headline = "mrr"
    columns = ("q_text", "k_text")
    default_lora_dropout = 0.1  # with --disable-dropout false

    def __init__(self, config: Config) -> None:
        source, own = open_encoder(config)
        if own and own.has_default_prompt and not own.unsupported:
            own = replace(own, unsupported="a prompt before every text")
        chosen = choose_sentence_config(config, source, own, default=SentenceConfig("cls", "dot", 32))
        dropout = 0.0 if config.own(DropoutSettings).disable_dropout else self.default_lora_dropout
        super().__init__(TextEncoder(config, source, chosen, dropout))
        self.settings = self.config.own(LinkSettings)

    # Rows

    def encode(self, row: Row) -> Example:
        texts = [text_field(row, name).strip() for name in self.columns]
        drop_if_unwanted(row)
        example = self.example_of(texts, "edges")
        example.given = [either_way_round(*texts)]  # an edge has one score
        return example

    def arrange_data(self, data: Data) -> Data:
        wanted = self.settings.train_pools * self.settings.pool_size
        if wanted > len(data.train):
            raise UsageError(f"--train-pools needs {wanted} training edges, and there are {len(data.train)}. Lower it.")
        return data

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        order = np.random.RandomState(self.config.optim.seed).permutation(len(data.train))
        self._training_sample = data.train.fetch(order[: self.settings.train_pools * self.settings.pool_size])
        return super().load(placement, data)

    # Evaluating

    def grader(self, tests: dict[str, Examples]) -> Grader:
        for name, edges in tests.items():
            count = min(len(edges), self.config.data.max_test_rows or len(edges))
            if count < self.settings.pool_size:
                raise UsageError(
                    f"The test set {name} has {count} edges, fewer than one pool of {self.settings.pool_size}. "
                    "Add edges, or lower --pool-size."
                )
        return Grader(METRICS, lambda name, inference: self._rank(tests[name], inference))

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
            metrics |= {f"training_edges/{metric.name}": metric.over_answers(answers) for metric in METRICS}
        return metrics

    def _rank_in_pools(self, edges: list[Example], inference: Inference) -> list[Answer]:
        vectors = self.embed_texts([tuple(sequence.ids) for sequence in sequences_of(edges)], inference)
        results: list[tuple[int, float]] = []
        for start in range(0, len(edges), self.settings.pool_size):
            stop = start + self.settings.pool_size
            nodes = [edge.extra["nodes"] for edge in edges[start:stop]]
            scores = masked_scores(vectors[2 * start : 2 * stop], nodes, self.similarity)
            results += zip(key_ranks(scores.float()).tolist(), edge_losses(scores).tolist(), strict=True)
        return [self._answer(edge, rank, loss) for edge, (rank, loss) in zip(edges, results, strict=True)]

    def _answer(self, edge: Example, rank: int, loss: float) -> Answer:
        query, key = (self.encoder.tokenizer.decode(end.ids, skip_special_tokens=True) for end in edge.sequences)
        return Answer(edge.row, edge.source, query, key, f"rank {rank}", details={"rank": rank, "loss": loss})
