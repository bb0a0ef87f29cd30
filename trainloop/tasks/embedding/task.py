"""A search model: each query is to find its passage among all those of the update, and its hard negatives."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.stored import run_settings
from trainloop.config.tasks.embedding import EmbeddingSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.inputs import either_way_round
from trainloop.data.io.readers import Reader
from trainloop.data.rows import Row, optional_text, text_field
from trainloop.data.where import filtered_columns
from trainloop.errors import BadRow, UsageError, abridge
from trainloop.export.exported import Export
from trainloop.grading.row_metrics import Answer, RowMetric
from trainloop.tasks.base import Grader, Inference
from trainloop.tasks.embedding.rows import SearchRows
from trainloop.tasks.links import ranking
from trainloop.tasks.links.contrastive import Contrastive, stored_nodes
from trainloop.tasks.links.encoder import TextEncoder
from trainloop.tasks.links.modules import Modules
from trainloop.tasks.metrics import overall_and_by_set

logger = logging.getLogger(__name__)

SCORES_AT_A_TIME = 2**24


def _ndcg_at_10(ranks: list[int]) -> float:
    gain = sum(1 / math.log2(rank + 1) for rank in ranks if rank <= 10)
    ideal_gain = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(ranks), 10) + 1))
    return gain / ideal_gain


def _mean_over_queries(name: str, of_ranks: Callable[[list[int]], float]) -> RowMetric:
    """`of_ranks` gets the ranks of one query's positives, the best first."""
    return RowMetric(name, lambda answer: (of_ranks(answer.details["ranks"]), 1))


METRICS = (
    _mean_over_queries("ndcg_at_10", _ndcg_at_10),
    _mean_over_queries("mrr", lambda ranks: 1 / ranks[0]),
    _mean_over_queries("mrr_at_10", lambda ranks: (ranks[0] <= 10) / ranks[0]),
    _mean_over_queries("recall_at_1", lambda ranks: fmean(rank == 1 for rank in ranks)),
    _mean_over_queries("recall_at_10", lambda ranks: fmean(rank <= 10 for rank in ranks)),
    # A mean over pairs, as in training.
    RowMetric(
        "eval_loss", lambda answer: (answer.details["loss"], len(answer.details["ranks"])), higher_is_better=False
    ),
)


def _passages(pairs: list[Example], corpus: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each distinct one once."""
    own_passages = [tuple(text.ids) for pair in pairs for text in pair.sequences[1:]]
    return list(dict.fromkeys(own_passages + corpus))


class Embedding(Contrastive):
    headline = "ndcg_at_10"

    def __init__(self, config: Config) -> None:
        super().__init__(TextEncoder(config, 0.0, Modules("mean", "cosine", 256), is_for_search=True))
        self.settings = config.own(EmbeddingSettings)
        prompts = self.encoder.modules_to_write.prompts
        for name, given in {"query": self.settings.query_prompt, "document": self.settings.document_prompt}.items():
            prompts[name] = prompts.get(name, "") if given is None else given
        self.prompts = prompts
        fields = config.data.prompt_field, config.data.completion_field, self.settings.negative_field
        self.rows = SearchRows(*fields, filtered_columns(config.data))
        self.columns = self.rows.columns
        # The nodes of all training pairs, sorted by query. A dict of sets would take 20 times the memory.
        self._queries = self._positives = np.empty(0, dtype=np.int64)

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"prompts": self.prompts}

    def encode(self, row: Row) -> list[Example]:
        """One pair for each positive, each with all of the row's negatives."""
        query, positives, negatives = self.rows.read(row)
        pairs = []
        for positive in positives:
            passages = [self.prompts["document"] + text for text in (positive, *negatives)]
            texts = [self.prompts["query"] + query, *passages]
            pair = self.example_of([text.strip() for text in texts], "queries and passages")
            pair.given = [query]
            pairs.append(pair)
        pairs[0].aliases = [either_way_round(query, positive) for positive in positives]
        return pairs

    def arrange_data(self, data: Data) -> Data:
        if self.config.batch.global_batch_size == 1 and len(data.train.fetch([0])[0].sequences) == 2:
            raise UsageError("One row without negatives has nothing to learn from. Raise --global-batch-size.")
        pairs = np.fromiter((nodes[:2] for nodes in stored_nodes(data.train)), dtype=(np.int64, 2))
        self._queries, self._positives = np.unique(pairs, axis=0).T.copy()
        self._refuse_split_query(data)
        if not self._has_a_negative(data.train):
            logger.warning(
                "Every passage is a positive of every query, so the loss is 0 and nothing is learned. "
                "Add other queries, or negatives."
            )
        return data

    def positives_of(self, query: int) -> np.ndarray:
        return self._positives[self._queries.searchsorted(query) : self._queries.searchsorted(query, "right")]

    def _refuse_split_query(self, data: Data) -> None:
        """A split ignores an input that all rows of a data set share, as it would a fixed prompt."""
        if self.config.data.split_by == "row":
            return
        for name, pairs in data.tests.items():
            if pairs.parts[0].is_held_out and any(len(self.positives_of(nodes[0])) for nodes in stored_nodes(pairs)):
                raise UsageError(f"{name} has one query, which --test-size cannot split. Add queries or a --test-path.")

    def _has_a_negative(self, train: Examples) -> bool:
        passages = np.unique(self._positives)
        if len(self._positives) < len(np.unique(self._queries)) * len(passages):
            return True  # some query lacks another's positive
        return any(not np.isin(nodes[2:], passages).all() for nodes in stored_nodes(train))

    # Evaluation

    def grader(self, tests: dict[str, Examples]) -> Grader:
        corpus = self._corpus  # so that a fault in it is found before any training
        return Grader(METRICS, lambda name, inference: self._search(tests[name], corpus, inference))

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        """A score among 50 passages says less than one among 50,000."""
        by_set = {name: _passages(pairs.fetch(range(len(pairs))), self._corpus) for name, pairs in tests.items()}
        return overall_and_by_set(lambda passages: {"ranked_passages": len(set(passages))}, by_set)

    @cached_property
    def _corpus(self) -> list[tuple[int, ...]]:
        if self.settings.test_corpus_path is None:
            return []
        reader, passages = (
            Reader(self.settings.test_corpus_path, ("text", "title"), encoding=self.config.data.encoding),
            [],
        )
        for file, (line, row, _) in reader:
            try:
                if isinstance(row, BadRow):
                    raise row
                text = f"{optional_text(row, 'title')} {text_field(row, 'text')}".strip()
                passages.append(tuple(self.encoder.tokenise(self.prompts["document"] + text).ids))
            except BadRow as fault:
                raise UsageError(f"{reader.source(file, line)}: {fault}") from None
        return passages

    def _search(self, examples: Examples, corpus: list[tuple[int, ...]], inference: Inference) -> list[Answer]:
        """One answer for each query, which is ranked against the passages of all test rows."""
        pairs = examples.fetch(range(len(examples)))
        passages = _passages(pairs, corpus)
        places = {passage: place for place, passage in enumerate(passages)}
        relevant: dict[int, set[int]] = defaultdict(set)
        for pair in pairs:
            relevant[pair.extra["nodes"][0]].add(places[tuple(pair.sequences[1].ids)])

        first_pairs: dict[int, Example] = {}
        for pair in pairs[: self.config.rows_to_evaluate(len(pairs))]:
            first_pairs.setdefault(pair.extra["nodes"][0], pair)
        asked = list(first_pairs.items())
        queries = self.embed_texts([tuple(pair.sequences[0].ids) for _, pair in asked], inference)
        queries, keys = ranking.scaled(queries, self.embed_texts(passages, inference), self.similarity)

        answers = []
        at_a_time = max(1, SCORES_AT_A_TIME // len(passages))
        for start in range(0, len(asked), at_a_time):
            for index, scores in enumerate(queries[start : start + at_a_time] @ keys.T, start):
                query, pair = asked[index]
                answers.append(self._answer(pair, scores, sorted(relevant[query]), passages))
        return answers

    def _answer(self, pair: Example, scores: Tensor, relevant: list[int], passages: list[tuple[int, ...]]) -> Answer:
        """`scores` has one for each of the `passages`, and `relevant` are the places of the query's positives."""
        positive_scores, order = scores[relevant].sort(descending=True)
        negative_scores = scores.index_fill(0, torch.tensor(relevant), -torch.inf)
        # A positive loses a tie with a negative, and any comparison with NaN.
        ranks = [place + int((~(negative_scores < score)).sum()) for place, score in enumerate(positive_scores, 1)]
        losses = negative_scores.logsumexp(0).logaddexp(positive_scores) - positive_scores

        decode = partial(self.encoder.tokenizer.decode, skip_special_tokens=True)
        query, best_positive = decode(pair.sequences[0].ids), decode(passages[relevant[order[0]]])
        generated = f"rank {abridge(map(str, ranks))}"
        if ranks[-1] > len(ranks):
            generated += f", behind: {decode(passages[int(negative_scores.argmax())])}"
        details = {"ranks": ranks, "loss": float(losses.sum())}
        return Answer(pair.row, pair.source, query, best_positive, generated, details=details)

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        corpus = run_settings(export.run_folder).get("test_corpus_path") if export.run_folder else None
        return super().settings_to_evaluate(export) | ({"test_corpus_path": corpus} if corpus else {})
