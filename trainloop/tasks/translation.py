"""Translation and language identification in one decoder: the prompt formats, the task and its metrics."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from trainloop.config.config import Config
from trainloop.config.tasks.language import TranslationSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.inputs import either_way_round, joined
from trainloop.data.rows import Row, text_field
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.errors import BadRow, DropRow
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.given import open_source
from trainloop.models.language_model import LanguageModel
from trainloop.tasks.base import Inference, Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.metrics import cross_entropy_metrics, cross_entropy_sums, overall_and_by_set

MARKERS = SOURCE, LANGUAGE, REQUEST, TARGET = [f"<|reserved_special_token_{number}|>" for number in range(12, 16)]
MARKER_FORMATS = ("smugri_mt", "smugri_lid")
PARALLEL_TASKS = ("translate", "approx-translate")
COLUMNS = ("task", "src_segm", "src_lang", "tgt_segm", "tgt_lang", "text", "instruction", "input", "output")
LONGEST_LANGUAGE_NAME = 24  # tokens
# Stanford Alpaca's own wording, which models tuned on that format expect.
_ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
DEFAULT_CTX_LEN = 2000
# A new token starts as the mean of its text's pieces, and the markers' own texts differ in just one of theirs.
_STARTING_MEANINGS = dict(zip(MARKERS, ["Text:", "\nLanguage", "\nTask", ":\n"], strict=True))


def field(row: Row, name: str, *, optional: bool = False) -> str:
    """An optional one that is missing, null or blank comes back empty."""
    text = "" if optional and row.get(name) is None else text_field(row, name, may_be_empty=optional)
    if marker := next((marker for marker in MARKERS if marker in text), None):
        raise BadRow(f"{name!r} holds the marker {marker}, which the format reserves. Remove it.")
    return text if text.strip() else ""


def identification_prompt(text: str) -> str:
    return f"{SOURCE}{text}{LANGUAGE}"


def translation_prompt(text: str, source_language: str, target_language: str, task: str = "translate") -> str:
    return f"{identification_prompt(text)}{source_language}{REQUEST}{task} to {target_language}{TARGET}"


def alpaca_prompt(row: Row) -> str:
    return _ALPACA.format(instruction=field(row, "instruction"), input=field(row, "input", optional=True))


def marker_stops(tokenizer: Any) -> list[int]:
    return [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(REQUEST)]


class Outcome(NamedTuple):
    row: dict[str, str]  # an example's `extra`
    language: str
    translation: str | None
    stopped: bool


def measure(outcomes: list[Outcome]) -> dict[str, Any]:
    """chrF and BLEU over all parallel rows, and for each language pair as PAIR/METRIC."""
    from sacrebleu.metrics import BLEU, CHRF  # here, as every `generate` imports this module

    right_languages = sum(outcome.language == outcome.row["language"] for outcome in outcomes)
    metrics: dict[str, Any] = {"language_accuracy": right_languages / len(outcomes)}

    parallel = [outcome for outcome in outcomes if "pair" in outcome.row]
    by_prefix = defaultdict(list)
    for outcome in parallel:
        by_prefix[""].append(outcome)
        by_prefix[f"{outcome.row['pair']}/"].append(outcome)
    for prefix, group in by_prefix.items():
        translations = [str(outcome.translation) for outcome in group]
        references = [outcome.row["reference"] for outcome in group]
        for name, metric in [("chrf", CHRF()), ("bleu", BLEU())]:
            metrics[prefix + name] = metric.corpus_score(translations, [references]).score
            metrics[f"{name}_signature"] = str(metric.get_signature())
    if parallel:
        metrics["share_stopped"] = sum(outcome.stopped for outcome in parallel) / len(parallel)
    return metrics


class Translation(CausalTask):
    headline = "perplexity"  # until `arrange_data` finds parallel test rows
    metrics_to_maximise = ("chrf", "bleu", "language_accuracy", "share_stopped")
    trains_on_stored_rows = True
    columns = COLUMNS

    def __init__(self, config: Config) -> None:
        settings = config.own(TranslationSettings)
        markers = MARKERS if settings.prompt_format in MARKER_FORMATS else []
        model = LanguageModel(config, open_source(config), default_ctx_len=DEFAULT_CTX_LEN, needed_tokens=markers)
        super().__init__(config, model)
        self.settings = settings
        new_tokens = model.vocabulary.pieces
        for marker in markers:
            token = self.tokenizer.convert_tokens_to_ids(marker)
            if token in new_tokens:
                new_tokens[token] = self.tokenizer.encode(_STARTING_MEANINGS[marker], add_special_tokens=False)

    def encode(self, row: Row) -> Example:
        example = Example([], 0, format=self.settings.prompt_format)
        if self.settings.prompt_format in MARKER_FORMATS:
            prompt, target = self._read_marked(row, example)
        elif self.settings.prompt_format == "alpaca":
            prompt, target = alpaca_prompt(row), field(row, "output")
        else:
            prompt, target = "", field(row, "text")
        drop_if_unwanted(row, has_answer=bool(prompt))
        example.given = example.given or [prompt or target]
        if self.settings.loss_on == "target":
            tokens = self.text.encode(prompt, target)
        else:
            tokens = self.text.encode("", prompt + target)
        if len(tokens) > self.ctx_len:  # cut, it would teach the model to stop in mid-sentence
            raise DropRow(f"it is longer than --ctx-len {self.ctx_len}; raise it to keep such rows")
        return replace(example, sequences=[tokens], units=tokens.labels)

    def _read_marked(self, row: Row, example: Example) -> tuple[str, str]:
        """The prompt and the target. Fills in what `example` says about the row."""
        text, language = field(row, "src_segm"), field(row, "src_lang").strip()
        task = field(row, "task", optional=True).strip()
        target = field(row, "tgt_segm", optional=True)
        target_language = field(row, "tgt_lang", optional=True).strip()
        example.format = "monolingual"
        example.extra = {"language": language}
        example.subjects = [text, target] if target else [text]
        example.given = [joined(text, target_language, task)]
        if task in PARALLEL_TASKS and target and target_language:
            example.format = "parallel"
            example.aliases = [either_way_round(text, target)]
            example.extra |= {"pair": f"{language}-{target_language}", "reference": target}
            return translation_prompt(text, language, target_language, task), target
        if task in PARALLEL_TASKS:
            example.notes.append("ask for a translation but lack tgt_segm or tgt_lang, and so count as monolingual")
        elif target:
            example.notes.append("have a target but their task is not translate, and so count as monolingual")
        return "", identification_prompt(text) + language

    def arrange_data(self, data: Data) -> Data:
        parts = [part for examples in data.tests.values() for part in examples.parts]
        evaluated = (islice(part.extras(), self.config.rows_to_evaluate(len(part.positions))) for part in parts)
        if any("pair" in extra for extras in evaluated for extra in extras):
            self.headline = "chrf"
            self.higher_is_better = True
        return data

    def forward(self, batch: list[TokenBatch]) -> Sums:
        return cross_entropy_sums(self.score(batch, summed=True), self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return cross_entropy_metrics(sums, units)

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        if self.settings.prompt_format not in MARKER_FORMATS:
            return {}
        outcomes_by_set = {}
        for name, examples in tests.items():
            rows = examples.fetch(range(self.config.rows_to_evaluate(len(examples))))
            outcomes_by_set[name] = self._identify_and_translate(rows, inference)
        return overall_and_by_set(measure, outcomes_by_set)

    def _identify_and_translate(self, rows: list[Example], inference: Inference) -> list[Outcome]:
        identify = partial(self._answer, limit=LONGEST_LANGUAGE_NAME)
        languages = inference.map_over_ranks(identify, [self._up_to(LANGUAGE, row) for row in rows])
        to_translate = [self._up_to(TARGET, row) for row in rows if "pair" in row.extra]
        translations = iter(inference.map_over_ranks(self._answer, to_translate))
        outcomes = []
        for row, (language, _) in zip(rows, languages, strict=True):
            translation, stopped = next(translations) if "pair" in row.extra else (None, False)
            outcomes.append(Outcome(row.extra, language, translation, stopped))
        return outcomes

    def sample(self, example: Example) -> dict[str, str] | None:
        if not example.extra:
            return super().sample(example)
        prompt = self._up_to(TARGET if "pair" in example.extra else LANGUAGE, example)
        reference = example.extra.get("reference", example.extra["language"])
        ((generated, _),) = self._answer([prompt])
        return {"prompt": self.tokenizer.decode(prompt), "generated": generated, "reference": reference}

    def _up_to(self, marker: str, example: Example) -> list[int]:
        ids = example.sequences[0].ids
        return ids[: ids.index(self.tokenizer.convert_tokens_to_ids(marker)) + 1]

    def _answer(self, batch: list[list[int]], limit: int | None = None) -> list[tuple[str, bool]]:
        stops = marker_stops(self.tokenizer)
        limit = limit or self.config.run.max_new_tokens
        answers = self.language_model.answer_ids(batch, limit, stops, beams=self.settings.num_beams)
        return [(self.tokenizer.decode(ids, skip_special_tokens=True).strip(), stopped) for ids, stopped in answers]
