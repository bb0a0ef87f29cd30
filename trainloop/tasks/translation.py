"""Translation and language identification in one decoder, from parallel and monolingual text."""

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF

from trainloop.config import Config
from trainloop.data import translation_prompts as prompts
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.files import Row
from trainloop.data.translation_prompts import field
from trainloop.errors import DropRow, UsageError
from trainloop.model.generation import generate
from trainloop.tasks.base import Spread, overall_and_by_set
from trainloop.tasks.lm import LanguageModelling

# A new token starts as the mean of its text's pieces, and the markers' own texts differ in just one of theirs.
_STARTING_MEANINGS = dict(zip(prompts.MARKERS, ["Text:", "\nLanguage", "\nTask", ":\n"], strict=True))


class Outcome(NamedTuple):
    row: dict[str, str]  # an example's `extra`
    language: str
    translation: str | None
    stopped: bool


class Translation(LanguageModelling):
    _default_ctx_len = 2000

    def __init__(self, config: Config) -> None:
        if config.loss_on == "target" and config.prompt_format in ("raw", "rawlines"):
            raise UsageError(f"--prompt-format {config.prompt_format} has no target. Drop --loss-on target.")
        super().__init__(config)
        self.columns = prompts.COLUMNS
        for marker in self._needed_tokens():
            if (token := self.tokenizer.convert_tokens_to_ids(marker)) in self.vocabulary.pieces:
                meaning = _STARTING_MEANINGS[marker]
                self.vocabulary.pieces[token] = self.tokenizer.encode(meaning, add_special_tokens=False)

    def _needed_tokens(self) -> list[str]:
        return prompts.MARKERS if self.config.prompt_format in prompts.MARKER_FORMATS else []

    def encode(self, row: Row) -> Example:
        example = Example([], 0, format=self.config.prompt_format)
        if self.config.prompt_format in prompts.MARKER_FORMATS:
            prompt, target = self._read_marked(row, example)
        elif self.config.prompt_format == "alpaca":
            prompt, target = prompts.alpaca_prompt(row), field(row, "output")
        else:
            prompt, target = "", field(row, "text")
        tokens = self.text.encode(*((prompt, target) if self.config.loss_on == "target" else ("", prompt + target)))
        if len(tokens) > self.ctx_len:  # cut, it would teach the model to stop in mid-sentence
            raise DropRow(f"it is longer than --ctx-len {self.ctx_len}; raise it to keep such rows")
        example.sequences, example.units = [tokens], tokens.labels
        return example

    def _read_marked(self, row: Row, example: Example) -> tuple[str, str]:
        """The prompt and the target. Fills in what `example` says about the row."""
        text, language = field(row, "src_segm"), field(row, "src_lang").strip()
        task, target, into = (field(row, name, optional=True) for name in ("task", "tgt_segm", "tgt_lang"))
        task, into = task.strip(), into.strip()
        example.format, example.extra = "monolingual", {"language": language}
        if task in prompts.PARALLEL_TASKS and target and into:
            example.format = "parallel"
            example.extra |= {"pair": f"{language}-{into}", "reference": target}
            return prompts.translation_prompt(text, language, into, task), target
        if task in prompts.PARALLEL_TASKS:
            example.notes.append("ask for a translation but lack tgt_segm or tgt_lang, and so count as monolingual")
        elif target:
            example.notes.append("have a target but their task is not translate, and so count as monolingual")
        return "", prompts.identification_prompt(text) + language

    def arrange_data(self, data: Data) -> Data:
        parts = [part for examples in data.tests.values() for part in examples.parts]
        if any("pair" in extra for part in parts for extra in part.extras()):
            self.headline, self.higher_is_better = "chrf", True
        return data

    def assess_test_sets(self, tests: dict[str, Examples], spread: Spread) -> dict[str, Any]:
        if self.config.prompt_format not in prompts.MARKER_FORMATS:
            return {}
        identify = partial(self._answer, limit=prompts.LONGEST_LANGUAGE_NAME)
        outcomes = {}
        for name, examples in tests.items():
            rows = examples.fetch(range(self.config.rows_to_evaluate(len(examples))))
            languages = spread(identify, [self._up_to(prompts.LANGUAGE, row) for row in rows])
            parallel = [self._up_to(prompts.TARGET, row) for row in rows if "pair" in row.extra]
            translations = iter(spread(self._answer, parallel))
            outcomes[name] = [
                Outcome(row.extra, language, *(next(translations) if "pair" in row.extra else (None, False)))
                for row, (language, _) in zip(rows, languages, strict=True)
            ]
        return overall_and_by_set(measure, outcomes)

    def sample(self, example: Example) -> dict[str, str] | None:
        if not example.extra:
            return super().sample(example)
        prompt = self._up_to(prompts.TARGET if "pair" in example.extra else prompts.LANGUAGE, example)
        reference = example.extra.get("reference", example.extra["language"])
        return {
            "prompt": self.tokenizer.decode(prompt),
            "generated": self._answer([prompt])[0][0],
            "reference": reference,
        }

    def _up_to(self, marker: str, example: Example) -> list[int]:
        ids = example.sequences[0].ids
        return ids[: ids.index(self.tokenizer.convert_tokens_to_ids(marker)) + 1]

    def _answer(self, batch: list[list[int]], limit: int | None = None) -> list[tuple[str, bool]]:
        stops, limit = prompts.marker_stops(self.tokenizer), limit or self.config.max_new_tokens
        with self.score.own_forward():
            answers = generate(
                self.score.model, batch, stops, limit, beams=self.config.num_beams, in_step=self.score.sharded
            )
        return [(self.tokenizer.decode(ids, skip_special_tokens=True).strip(), stopped) for ids, stopped in answers]


def measure(outcomes: list[Outcome]) -> dict[str, Any]:
    """chrF and BLEU over all parallel rows, and for each language pair as PAIR/METRIC."""
    metrics: dict[str, Any] = {
        "language_accuracy": sum(each.language == each.row["language"] for each in outcomes) / len(outcomes)
    }
    by_prefix = defaultdict(list)
    for outcome in outcomes:
        for prefix in ["", f"{outcome.row['pair']}/"] if "pair" in outcome.row else []:
            by_prefix[prefix].append(outcome)
    for prefix, group in by_prefix.items():
        texts = [str(each.translation) for each in group], [[each.row["reference"] for each in group]]
        for name, metric in [("chrf", CHRF()), ("bleu", BLEU())]:
            metrics[prefix + name] = metric.corpus_score(*texts).score
            metrics[f"{name}_signature"] = str(metric.get_signature())
    if parallel := by_prefix.get(""):
        metrics["share_stopped"] = sum(each.stopped for each in parallel) / len(parallel)
    return metrics
