"""`trainloop generate` for a model from `--task translation`: it translates, or names the language."""

import json
from typing import Any

from trainloop.commands.prompter import Prompter
from trainloop.data.rows import Row, column_name
from trainloop.data.text.conversation import Turn
from trainloop.errors import BadRow, UsageError
from trainloop.exports.exported import Export
from trainloop.tasks import translation
from trainloop.tasks.translation import field, translation_prompt

Request = dict[str, str]  # what the prompt is made from, under the names of the training columns


class Translator(Prompter):
    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        super().__init__(export, options | {"format": "text"})
        self.format = options["prompt_format"]
        if self.format in translation.MARKER_FORMATS:
            if not set(translation.MARKERS) <= self.tokenizer.get_vocab().keys():
                raise UsageError(f"This model has no markers for {self.format}. Train it with --task translation.")
            self.stop = translation.marker_stops(self.tokenizer)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def answer_one(self, prompt: str, history: list[Turn]) -> dict[str, Any]:
        return self.answer_row({"text": prompt})

    def answer_row(self, row: Row) -> dict[str, Any]:
        return self._answer_requests([self._read(row)])[0]

    def answer_file(self, spec: str) -> None:
        named = self.options["prompt_field"] and column_name(self.options["prompt_field"])
        columns = [*translation.COLUMNS, *filter(None, [named])]
        for batch in self.read_in_batches(spec, columns, lambda row: self._read(row, named)):
            for result in self._answer_requests(batch):
                print(json.dumps(result, ensure_ascii=False), flush=True)

    def _read(self, row: Row, named: str | None = None) -> Request:
        """A flag overrules the row."""
        column = "instruction" if self.format == "alpaca" else "src_segm"
        request = {column: field(row, named or ("text" if "text" in row and column not in row else column))}
        if self.format == "alpaca":
            return request | {"input": field(row, "input", optional=True)}
        if self.format == "smugri_lid":
            return request
        for name in ("src_lang", "tgt_lang"):
            request[name] = (self.options[name] or field(row, name, optional=True)).strip()
        if not request["tgt_lang"]:
            raise BadRow("no language to translate into is named. Give --tgt-lang, or --prompt-format smugri_lid.")
        return request | {"task": row["task"] if row.get("task") in translation.PARALLEL_TASKS else "translate"}

    def _answer_requests(self, requests: list[Request]) -> list[dict[str, Any]]:
        unknown = [request for request in requests if request.get("src_lang") == ""]
        if unknown:
            for request, result in zip(unknown, self._identify(unknown), strict=True):
                request["src_lang"] = result["answer"]
        if self.format == "smugri_lid":
            results = self._identify(requests)
        else:
            results = self.answer([self._tokenise(self._prompt(request)) for request in requests])
        return [request | result for request, result in zip(requests, results, strict=True)]

    def _prompt(self, request: Request) -> str:
        if self.format == "alpaca":
            return translation.alpaca_prompt(request)
        return translation_prompt(request["src_segm"], request["src_lang"], request["tgt_lang"], request["task"])

    def _identify(self, requests: list[Request]) -> list[dict[str, Any]]:
        texts = [translation.identification_prompt(request["src_segm"]) for request in requests]
        return self.answer(list(map(self._tokenise, texts)), translation.LONGEST_LANGUAGE_NAME)

    def _tokenise(self, text: str) -> list[int]:
        return self.text.encode(text, "", close=False).ids
