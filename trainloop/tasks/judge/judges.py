"""The two kinds of judge: a chat model, which is asked, and a reward model, which scores each answer alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainloop.config.config import Config
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.errors import UsageError, reading
from trainloop.grading.row_metrics import Case, Said
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.loading import Source
from trainloop.tasks.judge import prompts
from trainloop.tasks.judge.chats import Chat, LocalChat, Reply, Server
from trainloop.tasks.reward import RewardModel
from trainloop.tasks.snapshots import open_model

Pair = tuple[Case, Said, Said]
Answers = tuple[Case, Sequence[Said]]
WIN, TIE, LOSS = 1.0, 0.5, 0.0


@dataclass
class Judgement:
    score: float | None  # of a pair, whether its first answer wins, ties or loses. None if nothing can be read.
    reasons: Sequence[str] = ()
    orders_agree: bool | None = None  # None unless a pair has been read in both orders
    failure: str = ""  # why the judge could not be asked
    is_outage: bool = False


class ChatJudge:
    reward_if_unread: float | None = 0.0  # so that no answer gains by confusing it

    def __init__(self, chat: Chat, criteria: str) -> None:
        self.chat, self.criteria = chat, criteria
        self.source = chat.source

    @property
    def is_loaded(self) -> bool:
        return self.chat.identity is not None

    def load(self, setup: DeviceSetup) -> None:
        self.chat.load(setup)

    def identity(self) -> list[Any]:
        """A server may move."""
        model = self.chat.identity if self.source else self.chat.settings.judge
        return [model, self.criteria, self.chat.options]

    def compare(self, pairs: Sequence[Pair]) -> list[Judgement]:
        """In both orders, since most models favour one place."""
        questions = []
        for case, first, second in pairs:
            questions.append(prompts.comparison(self.criteria, case, first, second))
            questions.append(prompts.comparison(self.criteria, case, second, first))
        replies = self.chat.ask(questions)
        return list(map(_of_both_orders, replies[::2], replies[1::2]))

    def rate(self, groups: Sequence[Answers], keeps_replies: bool) -> list[Judgement]:
        questions = [prompts.rating(self.criteria, case, answer) for case, answers in groups for answer in answers]
        return list(map(_as_rating, self.chat.ask(questions, keeps_replies)))


def _of_both_orders(as_given: Reply, swapped: Reply) -> Judgement:
    reasons = [_reason(as_given), _reason(swapped)]
    verdicts = [prompts.verdict_in(reply.text) if reply.is_whole else None for reply in (as_given, swapped)]
    if verdicts[0] is None or verdicts[1] is None:
        return Judgement(None, reasons, failure=as_given.failure or swapped.failure)
    score = {"a": WIN, "tie": TIE, "b": LOSS}[verdicts[0]]
    orders_agree = score == {"a": LOSS, "tie": TIE, "b": WIN}[verdicts[1]]
    return Judgement(score if orders_agree else TIE, reasons, orders_agree)


def _as_rating(reply: Reply) -> Judgement:
    score = prompts.score_in(reply.text) if reply.is_whole else None
    return Judgement(score, [_reason(reply)], failure=reply.failure, is_outage=reply.is_outage)


def _reason(reply: Reply) -> str:
    if reply.failure:
        return f"[no reply: {reply.failure}]"
    return reply.text.strip() if reply.is_whole else f"{reply.text.strip()} [cut off at max_tokens]"


class RewardModelJudge:
    reward_if_unread: float | None = None  # it reads all of a row's answers, or none

    def __init__(self, model: RewardModel) -> None:
        self.model = model
        self.source: Source | None = model.classifier.source

    @property
    def is_loaded(self) -> bool:
        return self.model.classifier.is_loaded

    def load(self, setup: DeviceSetup) -> None:
        self.model.load(setup.device, setup.precision)

    def identity(self) -> list[Any]:
        return [self.model.classifier.fingerprint]

    def compare(self, pairs: Sequence[Pair]) -> list[Judgement]:
        judgements = []
        for case, *answers in pairs:
            first, second = self._scores(case, answers)
            if first is None or second is None or math.isnan(first - second):
                judgements.append(Judgement(None, failure="the reward model gives no score, as to a long prompt"))
                continue
            score = TIE
            if first != second:
                score = WIN if first > second else LOSS
            judgements.append(Judgement(score, [f"It scores {first:.4g}, and the other answer {second:.4g}."]))
        return judgements

    def rate(self, groups: Sequence[Answers], keeps_replies: bool) -> list[Judgement]:
        return [Judgement(score) for case, answers in groups for score in self._scores(case, answers)]

    def _scores(self, case: Case, answers: Sequence[Said]) -> list[float | None]:
        """Of an episode, it reads the last answer."""
        texts = [answer if isinstance(answer, str) else answer[-1].text for answer in answers]
        if isinstance(case.prompt, str):
            return self.model(case.prompt, {}, texts)
        context = {"tools": case.prompt.tools} if case.prompt.tools else {}
        return self.model(case.prompt.messages(), context, texts)


Judge = ChatJudge | RewardModelJudge


def open_judge(settings: JudgeSettings, config: Config) -> Judge:
    """It loads no weights."""
    cache_dir = config.data.cache_dir
    assert settings.judge
    if settings.judge_url:
        return ChatJudge(Server(settings, cache_dir), _criteria(settings.judge_prompt))
    try:
        export = open_model(settings.judge, None, config.model.trust_remote_code)
        architectures = export.source.config.architectures or []
    except UsageError as error:
        raise UsageError(f"--judge: {error} For a model on a server, add --judge-url.") from None
    if not any(name.endswith("ForSequenceClassification") for name in architectures):
        export.require_language_model("compare --judge")
        return ChatJudge(LocalChat(settings, cache_dir, export), _criteria(settings.judge_prompt))
    if settings.judge_prompt:
        raise UsageError(f"--judge {settings.judge} is a reward model, which reads no --judge-prompt. Drop one.")
    return RewardModelJudge(RewardModel(export, cache_dir))


def _criteria(file: str | None) -> str:
    if file is None:
        return prompts.DEFAULT_CRITERIA
    with reading(f"--judge-prompt {file}", "Give a file of UTF-8 text."):
        criteria = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    if not criteria or "\0" in criteria:
        raise UsageError(f"--judge-prompt {file} is empty, or is no UTF-8 text. Write what makes an answer good.")
    return criteria
