"""A search model: each query is to find its passage among all those of the update, and its hard negatives."""

import math
import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.stored import run_settings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.io.files import Row
from trainloop.data.io.readers import Reader
from trainloop.data.text.marks import as_switch, drop_if_unwanted
from trainloop.data.text.messages import json_list
from trainloop.data.text.prompts import has_value, optional_text, text_field
from trainloop.errors import BadRow, UsageError, abridge
from trainloop.export.exported import Export
from trainloop.grading.row_metrics import Answer
from trainloop.tasks.base import Grader, Inference
from trainloop.tasks.embedding.settings import EmbeddingSettings
from trainloop.tasks.links import ranking
from trainloop.tasks.links.contrastive import Contrastive
from trainloop.tasks.links.encoder import TextEncoder
from trainloop.tasks.links.modules import Modules

_QUERIES = ("query", "anchor")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
SCORES_AT_A_TIME = 2**24
METRICS = (
    ranking.mean_of("ndcg_at_10", lambda rank: (rank <= 10) / math.log2(rank + 1)),
    ranking.mean_of("mrr", lambda rank: 1 / rank),
    ranking.mean_of("recall_at_1", lambda rank: rank == 1),
    ranking.mean_of("recall_at_10", lambda rank: rank <= 10),
    ranking.EVAL_LOSS,
)


class Embedding(Contrastive):
    headline = "ndcg_at_10"
    columns = (*_QUERIES, "positive", "negative")

    def __init__(self, config: Config) -> None:
        super().__init__(TextEncoder(config, 0.0, Modules("mean", "cosine", 256), uses_prompts=True))
        self.settings = config.own(EmbeddingSettings)
        prompts = self.encoder.modules_to_write.prompts
        for name, given in {"query": self.settings.query_prompt, "document": self.settings.document_prompt}.items():
            prompts[name] = prompts.get(name, "") if given is None else given
        self.prompts = prompts

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"prompts": self.prompts}

    def encode(self, row: Row) -> Example:
        query = next((name for name in _QUERIES if name in row), None)
        if query is None or "positive" not in row:
            raise BadRow(f"a row needs the columns query (or anchor) and positive; found {abridge(row) or 'none'}.")
        drop_if_unwanted(row)
        if as_switch(row.get("label")) is False:
            raise BadRow("its label is 0, so its passage may be no positive. Remove the row, or the column.")
        passages = [text_field(row, "positive")]
        for name in [name for name in row if _NEGATIVE.fullmatch(name) and has_value(row, name)]:
            is_a_list = isinstance(row[name], list) or (name.endswith("s") and str(row[name]).startswith("["))
            passages += [
                text_field({name: text}, name) for text in (json_list(row[name], name) if is_a_list else [row[name]])
            ]
        texts = [
            self.prompts["query"] + text_field(row, query),
            *(self.prompts["document"] + text for text in passages),
        ]
        example = self.example_of([text.strip() for text in texts], "queries and passages")
        example.given = [row[query]]
        return example

    def arrange_data(self, data: Data) -> Data:
        if self.config.batch.global_batch_size == 1 and len(data.train.fetch([0])[0].sequences) == 2:
            raise UsageError("One row without negatives has nothing to learn from. Raise --global-batch-size.")
        return data

    # Evaluation

    def grader(self, tests: dict[str, Examples]) -> Grader:
        corpus = self._corpus  # so that a fault in it is found before any training
        return Grader(METRICS, lambda name, inference: self._search(tests[name], corpus, inference))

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
                raise UsageError(f"{reader.files[file]}:{line}: {fault}") from None
        return passages

    def _search(self, examples: Examples, corpus: list[tuple[int, ...]], inference: Inference) -> list[Answer]:
        """Against the passages of all test rows, less the query's other positives."""
        fetched = examples.fetch(range(len(examples)))
        rows = [[tuple(text.ids) for text in example.sequences] for example in fetched]
        passages = list(dict.fromkeys([*(passage for _, *own in rows for passage in own), *corpus]))
        places, positives = {passage: place for place, passage in enumerate(passages)}, dict[Any, list[int]]()
        for query, positive, *_ in rows:
            positives.setdefault(query, []).append(places[positive])

        asked = fetched[: self.config.rows_to_evaluate(len(examples))]
        queries = self.embed_texts([query for query, *_ in rows[: len(asked)]], inference)
        queries, keys = ranking.scaled(queries, self.embed_texts(passages, inference), self.similarity)
        decode, answers = partial(self.encoder.tokenizer.decode, skip_special_tokens=True), []
        at_a_time = max(1, SCORES_AT_A_TIME // len(passages))
        for start in range(0, len(asked), at_a_time):
            for index, scores in enumerate(queries[start : start + at_a_time] @ keys.T, start):
                query, positive, *_ = rows[index]
                own = scores[places[positive]].clone()
                scores[positives[query]] = -torch.inf
                rank, loss = 1 + int((~(scores < own)).sum()), float(scores.logsumexp(0).logaddexp(own) - own)
                generated = f"rank {rank}, behind: {decode(passages[int(scores.argmax())])}" if rank > 1 else "rank 1"
                answer = Answer(asked[index].row, asked[index].source, decode(query), decode(positive), generated)
                answers.append(replace(answer, details={"rank": rank, "loss": loss}))
        return answers

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        corpus = run_settings(export.run_folder).get("test_corpus_path") if export.run_folder else None
        return super().settings_to_evaluate(export) | ({"test_corpus_path": corpus} if corpus else {})
