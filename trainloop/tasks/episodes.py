"""Plays episodes: the model answers, its tools run, and it goes on from their results.

A single answer is the simplest episode. Those of a batch take their turns together, so which of them share a forward
never depends on timing.
"""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trainloop.data.example import Example, Tokens
from trainloop.data.text.conversation import Conversation, Turn
from trainloop.data.text.messages import read_turns
from trainloop.errors import BadRow, CodeFailed
from trainloop.models.language_model import LanguageModel
from trainloop.models.sampling.decode_loop import Sample
from trainloop.tasks.tools import Result, Session, Toolbox

CHARACTERS_PER_TOKEN = 256  # at the very most


@dataclass(kw_only=True)
class Episode(Sample):
    """`ids` are all that follows the prompt, results included. It has `stopped` if the model ended it with no call."""

    prompt_ids: list[int]
    source: str = ""
    key: tuple[int, ...] = ()  # its row's, and then its number among that row's episodes
    max_length: int = sys.maxsize  # of `ids`
    ctx_len: int = sys.maxsize
    answers: list[Sample] = field(default_factory=list)
    ending: Literal["stop", "length", "max_turns", "long_result"] | None = None  # None while it goes on
    # Only with tools:
    prompt: Conversation | None = None  # with what the environment has added
    turns: list[Turn] = field(default_factory=list)  # the answers and the results
    result_positions: set[int] = field(default_factory=set)  # in `ids`
    session: Session | None = None
    seed: int = 0  # for its environment
    reset_with: dict[str, Any] | None = None  # the columns that its environment was given
    environment_reward: Any = None
    tool_errors: int = 0

    @property
    def is_over(self) -> bool:
        return self.ending is not None

    @property
    def room(self) -> int:
        return min(self.max_length, self.ctx_len - len(self.prompt_ids)) - len(self.ids)

    @property
    def key_of_next_answer(self) -> tuple[int, ...]:
        """All that its randomness depends on."""
        return (*self.key, len(self.answers) + 1) if self.session else self.key

    @property
    def environment(self) -> Any:
        return self.session.environment if self.session else None

    @property
    def is_sampled(self) -> list[bool]:
        return [position not in self.result_positions for position in range(len(self.ids))]

    @property
    def tokens(self) -> Tokens:
        return self.after(self.prompt_ids)

    def after(self, prompt: list[int]) -> Tokens:
        """To train on: the very ids that the model saw and sampled."""
        return Tokens(prompt + self.ids, [False] * len(prompt) + self.is_sampled)


def play(
    episodes: Sequence[Episode],
    answer: Callable[[dict[int, Episode]], Sequence[Sample]],
    model: LanguageModel,
    toolbox: Toolbox,
) -> None:
    """To their ends. `answer` gets those that go on, by their index, and gives each one's next answer.

    If `answer` raises, the episodes keep their finished turns, and can be played on from there.
    """
    while waiting := {index: episode for index, episode in enumerate(episodes) if not episode.is_over}:
        for episode, sample in zip(waiting.values(), answer(waiting), strict=True):
            _add_answer(episode, sample, model, toolbox.settings.max_turns)
        calling = [episode for episode in waiting.values() if not episode.is_over]
        sessions = [episode.session for episode in calling if episode.session]
        all_results = toolbox.run(sessions, [episode.turns[-1].calls for episode in calling])
        for episode, results in zip(calling, all_results, strict=True):
            _add_results(episode, results, model, toolbox)


def _add_answer(episode: Episode, sample: Sample, model: LanguageModel, max_turns: int) -> None:
    has_calls = False
    if episode.prompt:
        turn = model.replies.parse(episode.prompt_ids + episode.ids, sample.ids_without_stop, episode.prompt.tools)
        episode.turns.append(turn)
        has_calls = bool(turn.calls)
    episode.answers.append(sample)
    episode.ids += sample.ids
    episode.logprobs += sample.logprobs
    episode.entropy += sample.entropy
    episode.stopped = sample.stopped and not has_calls
    if sample.stopped and not (has_calls and episode.session):
        episode.ending = "stop"
    elif not sample.stopped or episode.room <= 0:
        episode.ending = "length"
    elif len(episode.answers) >= max_turns:
        episode.ending = "max_turns"


def _add_results(episode: Episode, results: list[Result], model: LanguageModel, toolbox: Toolbox) -> None:
    prompt = episode.prompt
    assert prompt is not None
    longest = CHARACTERS_PER_TOKEN * episode.room  # more cannot fit, and need not be tokenised

    def encode(results: list[Result]) -> list[int]:
        turns = [result.turn.with_parts(result.content[:longest]) for result in results]
        return model.replies.encode_results(turns, prompt.tools or [], prompt.variables)

    def error_unless_it_encodes(result: Result) -> Result:
        with suppress(BadRow):
            encode([result])
            return result
        return Result.error(re.sub(r"[^\w.-]", "", result.name), "The result cannot be shown as text.")

    try:
        ids = encode(results)
    except BadRow:
        results = list(map(error_unless_it_encodes, results))
        ids = encode(results)
    episode.tool_errors += sum(result.failed for result in results)
    if len(ids) >= episode.room:
        toolbox.warn_once("Some tools' results exceed --max-completion-length. Their episodes end without them.")
        episode.ending = "long_result"
        return
    episode.turns += [result.turn for result in results]
    episode.result_positions.update(range(len(episode.ids), len(episode.ids) + len(ids)))
    episode.ids += ids


# Before and after


def reset_environments(episodes: list[Episode], rows: list[Example], model: LanguageModel, toolbox: Toolbox) -> None:
    """Gives each episode a session, and its chat. Its row's `extra` holds what `grpo.rows.with_tools` has put there."""
    sessions = toolbox.open([row.extra["environment"] for row in rows])
    resets = []
    for episode, row, session in zip(episodes, rows, sessions, strict=True):
        chat = row.extra["chat"]
        episode.prompt = Conversation(read_turns(chat["messages"], "prompt"), [], chat["tools"], chat["variables"])
        episode.session, session.source = session, episode.source
        if toolbox.has_environments:
            own_prompt = {"prompt": row.extra["prompt"]} if row.extra["has_prompt"] else {}
            episode.reset_with = session.with_seed(row.extra["columns"] | own_prompt, episode.seed)
            resets.append(session.reset(episode.reset_with))
    for episode, observation in zip(episodes, toolbox.results_of(resets), strict=False):
        _observe(episode, observation, model, toolbox)


def _observe(episode: Episode, observation: Any, model: LanguageModel, toolbox: Toolbox) -> None:
    assert episode.prompt is not None
    source = episode.source
    if observation is None:
        if not any(turn.text for turn in episode.prompt.turns):
            raise CodeFailed(f"{source} has no prompt, and reset returns none. Give the model its task in either.")
        return
    if not isinstance(observation, str):
        raise CodeFailed(f"For {source}, reset returns {type(observation).__name__}. Return a text, or None.")
    *earlier, last = episode.prompt.turns
    episode.prompt = replace(episode.prompt, turns=[*earlier, last.with_parts(*last.parts, observation)])
    episode.prompt_ids = model.chat.encode_prompt(episode.prompt).ids
    if len(episode.prompt_ids) >= episode.ctx_len:  # with room for one token, it ends as cut off
        episode.prompt_ids = episode.prompt_ids[: episode.ctx_len - 1]
        toolbox.warn_once("What reset returns fills --ctx-len in some rows. Their episodes are cut off.")


def collect_environment_rewards(episodes: list[Episode], toolbox: Toolbox) -> None:
    asked = [
        (episode, session, session.call("The environment's get_reward", session.environment.get_reward))
        for episode in episodes
        if (session := episode.session) and hasattr(session.environment, "get_reward")
    ]
    toolbox.results_of([call for _, session, call in asked if not session.has_hung])
    toolbox.attempt([call for _, session, call in asked if session.has_hung])  # a tool may still hold the environment
    for episode, _, call in asked:
        episode.environment_reward = call.value
