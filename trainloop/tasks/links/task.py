"""One encoder embeds both ends of an edge. An edge's negatives are the other keys of the whole update."""

from typing import Any

import numpy as np

from trainloop.config.config import Config
from trainloop.config.tasks.embedding import LinkSettings
from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.data.inputs import either_way_round
from trainloop.data.rows import Row, text_field
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.errors import UsageError
from trainloop.grading.row_metrics import Answer
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Grader, Inference
from trainloop.tasks.links import ranking
from trainloop.tasks.links.contrastive import Contrastive
from trainloop.tasks.links.encoder import TextEncoder
from trainloop.tasks.links.modules import Modules


class LinkPrediction(Contrastive):
    headline = "mrr"
    columns = ("q_text", "k_text")
    default_lora_dropout = 0.1  # with --disable-dropout false

    def __init__(self, config: Config) -> None:
        has_dropout = not config.own(DropoutSettings).disable_dropout
        dropout = self.default_lora_dropout if has_dropout else 0.0
        super().__init__(TextEncoder(config, dropout, Modules("cls", "dot", 32)))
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
        return super().load(placement, data)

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
        vectors = self.embed_texts([tuple(sequence.ids) for sequence in sequences_of(edges)], inference)
        results: list[tuple[int, float]] = []
        for start in range(0, len(edges), self.settings.pool_size):
            stop = start + self.settings.pool_size
            nodes = [edge.extra["nodes"] for edge in edges[start:stop]]
            scores = ranking.masked_scores(vectors[2 * start : 2 * stop], nodes, self.similarity)
            results += zip(ranking.ranks(scores.float()).tolist(), ranking.edge_losses(scores).tolist(), strict=True)
        return [self._answer(edge, rank, loss) for edge, (rank, loss) in zip(edges, results, strict=True)]

    def _answer(self, edge: Example, rank: int, loss: float) -> Answer:
        query, key = (self.encoder.tokenizer.decode(end.ids, skip_special_tokens=True) for end in edge.sequences)
        return Answer(edge.row, edge.source, query, key, f"rank {rank}", details={"rank": rank, "loss": loss})
