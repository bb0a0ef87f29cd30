"""The test rows as prompts with references, and what a language model says to them."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from trainloop.data.dataset import Examples
from trainloop.data.example import Tokens
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation
from trainloop.errors import UsageError
from trainloop.grading.row_metrics import Answer, Case, RowMetric
from trainloop.grading.tool_calls import CallTurn
from trainloop.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

Generate = Callable[[list[list[int]]], list[tuple[list[int], bool]]]
_REASONING_TAG = re.compile(r"[<\[](/?)[\w:]*think\w*[>\]]", re.IGNORECASE)
TOKENS_OF_A_TAG = 16


@dataclass
class Question:
    ids: list[int]  # what the model continues
    prompt: str  # as a person would read it
    reference: str
    other_references: Sequence[str] = ()
    call_turns: Sequence[CallTurn] = ()  # of the whole row, for --metrics tool_call
    chat: Conversation | None = None  # all that precedes the answer, for a judge


def question_in(sequence: Tokens, model: LanguageModel) -> Question | None:
    """For a task that only says which tokens are scored: their last stretch is the answer."""
    start = sequence.last_answer_start()
    if start is None:
        return None
    ends = [model.tokenizer.eos_token_id, *model.chat.stop_ids] if model.is_chat else [model.tokenizer.eos_token_id]
    beyond = (
        index for index in range(start, len(sequence)) if sequence.ids[index] in ends or not sequence.scored[index]
    )
    prompt, reference = sequence.as_prompt(start), sequence.ids[start : next(beyond, None)]
    return Question(prompt, model.tokenizer.decode(prompt), as_said(model, prompt, reference))


def call_turns_in(chat: Conversation, model: LanguageModel) -> list[CallTurn]:
    """One for each scored answer, if --metrics tool_call asks for them and the chat has tools or calls."""
    if "tool_call" not in (model.config.settings()["metrics"] or []):
        return []
    if not (chat.tools_as_json() and model.replies.form):
        return []
    turns = []
    for index in chat.scored:
        ids = model.chat.encode_prompt(chat.excerpt(0, index)).as_prompt()
        rendered = model.chat.render_answer(chat.excerpt(0, index + 1)).answer
        turns.append(CallTurn(ids, chat.tools, chat.turns[index - 1].describe(), chat.turns[index], rendered))
    return turns


class Questions:
    """Those of one test set."""

    def __init__(self, examples: Examples, count: int, read: Callable[[Row], Question | None], ctx_len: int) -> None:
        self.questions: list[Question] = []
        self.unanswered: list[Answer] = []
        (part,) = examples.parts
        too_long = 0
        for number, source, row in part.read_again(count):
            question = read(row)
            if question and len(question.ids) >= ctx_len:
                too_long += 1
            elif question:
                turns = enumerate(question.call_turns, -len(question.call_turns))
                new_turns = [turn for place, turn in turns if place not in part.seen_turns.get(number, ())]
                question.call_turns = [turn for turn in new_turns if len(turn.ids) < ctx_len]
                self.questions.append(question)
                answer = Answer(number, source, question.prompt, question.reference, generated="")
                references = map(after_reasoning, [question.reference, *question.other_references])
                prompt = replace(question.chat, row={}) if question.chat else question.prompt
                answer.case = Case(prompt, [text for text in references if text.strip()])
                answer.other_references = list(map(final_answer, question.other_references))
                self.unanswered.append(answer)
        if too_long:
            logger.warning("%s: %d prompts fill --ctx-len %d, and are not answered.", part.name, too_long, ctx_len)

    def answer(self, model: LanguageModel, generate: Generate) -> list[Answer]:
        prompts = [question.ids for question in self.questions]
        further = [turn.ids for each in self.questions for turn in each.call_turns if turn.ids != each.ids]
        results = generate(prompts + further)
        of_further = iter(results[len(prompts) :])
        answers = []
        for answer, question, (ids, stopped) in zip(self.unanswered, self.questions, results, strict=False):
            text = as_said(model, question.ids, ids)
            reference, generated = final_answer(answer.reference), final_answer(text)
            answers.append(replace(answer, reference=reference, generated=generated, stopped=stopped, counts={}))
            answers[-1].said = after_reasoning(text)
            turns = []
            for turn in question.call_turns:
                said, has_stopped = (ids, stopped) if turn.ids == question.ids else next(of_further)
                parsed = model.replies.parse(turn.ids, said, turn.tools)
                turns.append(replace(turn, ids=[], generated=parsed, stopped=has_stopped))
            answers[-1].details = {"call_turns": turns} if turns else {}
        return answers

    def call_turns(self) -> list[CallTurn]:
        return [turn for question in self.questions for turn in question.call_turns]


def applies(metric: RowMetric, unanswered: list[Answer]) -> bool:
    """To any of these rows. `number`, `math` and `json` apply only to references of their kind."""
    if not metric.is_judged and (several := [answer for answer in unanswered if answer.other_references]):
        raise UsageError(
            f"{several[0].source} has several right answers, and the metric {metric.name} does not say which score "
            f"is the best. Set {metric.name}.higher_is_better to True or False, below the function."
        )
    count = len(unanswered)
    if metric.name in ("number", "math", "json", "json_valid"):
        references = (final_answer(answer.reference) for answer in unanswered)
        count = sum(metric.count(Answer(0, "", "", text, "")) is not None for text in references)
    if 0 < count < len(unanswered) and metric.name != "json_valid":
        logger.warning("%s scores only the %d of %d answers of its kind.", metric.name, count, len(unanswered))
    return count > 0


def as_said(model: LanguageModel, prompt: list[int], answer: list[int]) -> str:
    """With a reasoning tag that the prompt has opened, and without the tokens that only frame a text or a turn."""
    tokenizer = model.tokenizer
    end_of_prompt = tokenizer.decode(prompt[-TOKENS_OF_A_TAG:])
    tags = list(_REASONING_TAG.finditer(end_of_prompt))
    opening = ""
    if tags and not tags[-1][1] and not end_of_prompt[tags[-1].end() :].strip():
        opening = end_of_prompt[tags[-1].start() :]
    left_out = _framing_tokens(tokenizer)
    return opening + tokenizer.decode([token for token in answer if token not in left_out])


@lru_cache(maxsize=1)
def _framing_tokens(tokenizer: Any) -> set[int]:
    """Any other special token may be one that the user has added, in this run or an earlier one."""
    framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        is_the_templates = token.special and token.content in str(tokenizer.chat_template)
        if is_the_templates and not _REASONING_TAG.fullmatch(token.content):
            framing.add(token_id)
    return framing


def after_reasoning(text: str) -> str:
    """Reasoning that never closes leaves nothing."""
    tags = list(_REASONING_TAG.finditer(text))
    if not tags:
        return text
    return text[tags[-1].end() :].lstrip() if tags[-1][1] else ""


def final_answer(text: str) -> str:
    """What follows the reasoning, in Unicode's composed form."""
    return unicodedata.normalize("NFC", after_reasoning(text).strip())
