"""A search model: each query is to find its passage among all those of the update, and its hard negatives."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from trainloop.config.config import Config
from trainloop.config.stored import run_settings
from trainloop.config.tasks.embedding import EmbeddingSettings, EncoderSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.inputs import either_way_round
from trainloop.data.io.json_rows import json_list
from trainloop.data.io.readers import Reader
from trainloop.data.rows import Row, column_name, has_value, optional_text, peek, restore_empty_cells, text_field
from trainloop.data.text.marks import as_switch, drop_if_unwanted
from trainloop.data.where import filtered_columns
from trainloop.errors import BadRow, UsageError, abridge
from trainloop.exports.exported import Export
from trainloop.grading.row_metrics import Answer, RowMetric
from trainloop.models.loading import Source
from trainloop.tasks.base import Grader, Inference
from trainloop.tasks.links.contrastive import COSINE_TEMPERATURE, Contrastive, stored_nodes
from trainloop.tasks.links.encoder import ROLES, Role, SentenceConfig, TextEncoder, choose_sentence_config, open_encoder
from trainloop.tasks.metrics import overall_and_by_set

logger = logging.getLogger(__name__)

_QUERIES = ("query", "anchor")
_POSITIVES = ("positive", "positives", "pos")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
# It opens with a quoted text, or holds only numbers. "[1] Smith, 2020" is a passage.
_LIST_IN_A_CELL = re.compile(r"""\s*\[(\s*["']|[-\d.,\s]*\]\s*$)""")
SCORES_AT_A_TIME = 2**24
_IF_MINED = 'If the rows are from mine_hard_negatives, mine them with output_format="n-tuple".'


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


class Embedding(Contrastive):
    headline = "ndcg_at_10"

    def __init__(self, config: Config) -> None:
        source, own = open_encoder(config)
        if config.own(EncoderSettings).pooling == "auto" and _is_cross_encoder(config, source, own):
            raise UsageError(
                f"{source.name} is a cross-encoder or a classifier: its head scores a text or a pair, and it gives no "
                "embeddings. Start from an embedding model, such as sentence-transformers/all-MiniLM-L6-v2. "
                "To drop the head and train its transformer alone, choose a --pooling."
            )
        super().__init__(TextEncoder(config, source, _choose_with_prompts(config, source, own)))
        self.settings = config.own(EmbeddingSettings)
        self.prompts = {role: self.encoder.sentence_config.prompt(role) for role in ROLES}
        self.rows = SearchRows(config)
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
            roles: list[Role] = ["document"] * len(passages)
            pair = self.example_of(texts, "queries and passages", ["query", *roles])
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
        reader = Reader(self.settings.test_corpus_path, ("text", "title"), encoding=self.config.data.encoding)
        passages = []
        for file, (line, row, _) in reader:
            try:
                if isinstance(row, BadRow):
                    raise row
                text = " ".join(filter(None, [optional_text(row, "title"), text_field(row, "text")]))
                passages.append(tuple(self.encoder.tokenise(self.prompts["document"] + text, "document").ids))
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
        keys = self.embed_texts(passages, inference)
        if self.similarity == "cosine":  # once, and not for each batch of queries
            queries, keys = normalize(queries, dim=-1) / COSINE_TEMPERATURE, normalize(keys, dim=-1)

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


def _passages(pairs: list[Example], corpus: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each distinct one once."""
    own_passages = [tuple(text.ids) for pair in pairs for text in pair.sequences[1:]]
    return list(dict.fromkeys(own_passages + corpus))


def _choose_with_prompts(config: Config, source: Source, own: SentenceConfig | None) -> SentenceConfig:
    settings = config.own(EmbeddingSettings)
    flags = {"query": settings.query_prompt, "document": settings.document_prompt}
    given = {role: prompt for role, prompt in flags.items() if prompt is not None}
    own = own and own.with_prompts(given).with_pooling_checked()
    chosen = choose_sentence_config(config, source, own, default=SentenceConfig("mean", "cosine", 256))
    if others := [name for name, prompt in chosen.prompts.items() if prompt and name not in ROLES]:
        logger.info(
            "Training leaves out the model's prompts %s, as encode_query and encode_document do. "
            "To train with one, give its text as --query-prompt or --document-prompt.",
            abridge(map(repr, others)),
        )
    return chosen.with_prompts(given)


def _is_cross_encoder(config: Config, source: Source, own: SentenceConfig | None) -> bool:
    if own:  # an embedding model's config may still name the classifier that it was made from
        return own.is_cross_encoder
    given = config.objects.behind(config.model.model_name)  # its source has taken the head off
    architectures = source.config.architectures if given is None else [type(given).__name__]
    return any(name.endswith("ForSequenceClassification") for name in architectures or [])


class SearchRows:
    """Reads a query, its positives and its hard negatives, from the rows of sentence-transformers or of BGE."""

    def __init__(self, config: Config) -> None:
        query, positive = config.data.prompt_field, config.data.completion_field
        self.queries = [column_name(query)] if query else _QUERIES
        self.positives = [column_name(positive)] if positive else _POSITIVES
        self.negatives = [column_name(name) for name in config.own(EmbeddingSettings).negative_field or []]
        self.columns = (*self.queries, *self.positives, *(self.negatives or ["negative"]))
        self.explained = {*self.columns, *filtered_columns(config.data)}

    def read(self, row: Row) -> tuple[str, list[str], list[str]]:
        """The query, its positives and its negatives."""
        restore_empty_cells(row)
        query_column = _find_column(row, self.queries, "--prompt-field")
        positive_column = _find_column(row, self.positives, "--completion-field")
        drop_if_unwanted(row, other_uses=("label", *self.columns))
        query, positives = text_field(row, query_column), _texts(row, positive_column)
        if not positives:
            raise BadRow(f"{positive_column!r} is empty. Fill it in or remove the row.")
        self._refuse_graded_pair(row)
        if _holds_list(row, positive_column):
            self._refuse_graded_list(row, positive_column)

        negative_columns = [_find_column(row, [name], "--negative-field") for name in self.negatives]
        if not negative_columns:
            negative_columns = [name for name in row if _NEGATIVE.fullmatch(name)]
        return query, positives, [text for name in negative_columns for text in _texts(row, name)]

    def _refuse_graded_pair(self, row: Row) -> None:
        for name in ("label", "score"):
            if name in row and name not in self.explained and not as_switch(row[name]):
                raise BadRow(
                    f"its {name!r} is not 1 or true, yet its passage would train as a positive. Choose the rows with "
                    f"--where {name}=1 or --where '{name}>=0.8', or remove the column. {_IF_MINED}"
                )

    def _refuse_graded_list(self, row: Row, passages: str) -> None:
        """sentence-transformers' "labeled-list" has positives and negatives in one list, and a grade for each."""
        for name in ("labels", "scores"):
            if name in self.explained or not _holds_list(row, name):
                continue
            if not all(map(as_switch, json_list(row[name], name))):
                raise BadRow(
                    f"its {name!r} are not all 1, yet all of {passages!r} would train as positives. "
                    f"Move the other passages into a column 'negatives', and remove {name!r}. {_IF_MINED}"
                )


def _find_column(row: Row, names: Collection[str], flag: str) -> str:
    present = [name for name in names if name in row]
    if not present:
        wanted = " or ".join(map(repr, names))
        raise BadRow(f"there is no column {wanted}; found {abridge(row) or 'none'}. Name the right one with {flag}.")
    return next((name for name in present if has_value(row, name)), present[0])


def _holds_list(row: Row, name: str) -> bool:
    """A table has it as JSON. Asking does not count as using the column."""
    value = peek(row, name)
    return isinstance(value, list) or (isinstance(value, str) and _LIST_IN_A_CELL.match(value) is not None)


def _texts(row: Row, name: str) -> list[str]:
    if not has_value(row, name):
        return []
    if not _holds_list(row, name):
        return [text_field(row, name)]
    items = {f"{name}[{index}]": item for index, item in enumerate(json_list(row[name], name))}
    return [text_field(items, path) for path in items]
