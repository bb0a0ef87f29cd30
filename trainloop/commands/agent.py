"""Prompts a model with tools and, if it is given them, runs them, for `trainloop generate`."""

import itertools
import json
import sys
from dataclasses import replace
from typing import Any

from trainloop.commands.prompter import Prompter
from trainloop.config.objects import Objects
from trainloop.config.tasks.grpo import ToolSettings
from trainloop.data.example import Example, PromptIds, Tokens
from trainloop.data.rows import Row, WatchedRow
from trainloop.data.text.conversation import Conversation, Turn, function_of
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.errors import UsageError
from trainloop.exports.exported import Export
from trainloop.models.sampling.decode_loop import Sample
from trainloop.tasks.episodes import Episode, collect_environment_rewards, play, reset_environments
from trainloop.tasks.grpo.rows import read_row, with_tools
from trainloop.tasks.tools import NO_ENVIRONMENT, Toolbox


class _ChatPrompt(PromptIds):
    conversation: Conversation


class Agent(Prompter):
    """Each turn's prompt is rendered anew, as a server would do it."""

    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        super().__init__(export, options)
        if not self.chat:
            raise UsageError("Tools need a chat, and this model is being given plain text. Add --format chat.")
        self.model.uses_tools = True
        self.tools = export.record.get("tools")
        names = ("tools", "environment", "max_turns", "tool_timeout")
        settings = ToolSettings(**{name: options[name] for name in names})
        if settings.has_tools:
            self.model.replies.require_calls("--tools" if settings.tools else "--environment")
        self.toolbox = Toolbox(settings, Objects())
        if settings.tools and not settings.environment:
            trained = {function_of(tool).get("name"): tool for tool in self.tools or []}
            # The model knows a tool best by the words that it was trained with.
            self.tools = [trained.get(tool["function"]["name"], tool) for tool in self.toolbox.schemas[NO_ENVIRONMENT]]

    def _encode_chat(self, conversation: Conversation) -> list[int]:
        conversation = replace(conversation, tools=conversation.tools or self.tools)
        if not (conversation.tools or self.toolbox.has_environments):
            self._warn("the model was trained with tools, and has none here; give --tools, or a --file with tools")
        ids: Any = super()._encode_chat(conversation)
        prompt = _ChatPrompt(ids)
        prompt.images, prompt.conversation = ids.images, conversation
        return prompt

    def answer(self, prompts: list[Any], limit: int | None = None) -> list[dict[str, Any]]:
        """The last turn's "answer" and "tool_calls" and, if tools are run, all new "messages"."""
        episodes = [Episode(prompt_ids=prompt, prompt=prompt.conversation) for prompt in prompts]
        if self.options["tools"]:
            for episode, session in zip(episodes, self.toolbox.open([NO_ENVIRONMENT] * len(episodes)), strict=True):
                episode.session, session.source = session, "this prompt"
        self._play(episodes, limit)
        self.toolbox.release()
        return list(map(self._result, episodes))

    def _play(self, episodes: list[Episode], limit: int | None) -> None:
        def next_answers(waiting: dict[int, Episode]) -> list[Sample]:
            answers = self.answer_ids(list(map(self._render, waiting.values())), limit)
            stop = self.model.stop_tokens()[0]  # `answer_ids` leaves it out, and a sample has one
            return [Sample([*ids, stop] if stopped else ids, stopped=stopped) for ids, stopped in answers]

        play(episodes, next_answers, self.model, self.toolbox)

    def _render(self, episode: Episode) -> list[int]:
        assert episode.prompt is not None
        if not episode.turns:
            return episode.prompt_ids
        return self._encode_chat(replace(episode.prompt, turns=episode.prompt.turns + episode.turns))

    def _result(self, episode: Episode) -> dict[str, Any]:
        last = episode.answers[-1]
        return {
            "answer": self.decode(last.ids_without_stop),
            "stopped": last.stopped,
            "tool_calls": [call.as_function() for call in episode.turns[-1].calls],
            "messages": episode.turns,
        }

    def answer_aloud(self, prompt: str, history: list[Turn]) -> list[Turn]:
        result = self.answer_one(prompt, history)
        *earlier, last = result["messages"]
        for message in earlier:
            print(message.describe(), file=sys.stderr)
        print(last.describe() if result["tool_calls"] else result["answer"], flush=True)
        if not result["stopped"]:
            self._warn("the answer was cut off; --max-new-tokens allows a longer one")
        elif result["tool_calls"] and self.options["tools"]:
            self._warn("--max-turns ended the episode")
        elif result["tool_calls"]:
            self._warn("to run the call, add --tools file.py:function")
        return result["messages"]


class Player(Agent):
    """Plays rows in an environment, as training does."""

    def play_rows(self) -> None:
        self.tools = None  # each row gets those of its environment
        if self.options["file"]:
            self._play_file(self.options["file"])
            return
        row = dict(self.options["row"] or {})
        if self.options["prompt"] is not None:
            row["prompt"] = self.fill_template(self.options["prompt"])
        (episode,) = self._episodes([self._read(WatchedRow(row))], ["this row"])
        assert episode.prompt is not None
        for turn in episode.prompt.turns:
            print(f"{turn.role}: {turn.describe()}")
        for turn in episode.turns:
            print(turn.describe())
        print(f"Ended by {episode.ending}, with the reward {episode.environment_reward}.")

    def _play_file(self, spec: str) -> None:
        numbers = itertools.count(1)
        for rows in self.read_in_batches(spec, [*PROMPT_COLUMNS, *named_columns(self.settings)], self._read):
            for episode in self._episodes(rows, [f"row {next(numbers)} of {spec}" for _ in rows]):
                assert episode.prompt is not None
                reward = None if episode.environment_reward is None else float(episode.environment_reward)
                line = {"prompt": episode.prompt.turns} | self._result(episode) | {"ended": episode.ending}
                print(json.dumps(line | {"reward": reward}, ensure_ascii=False, default=Turn.as_message), flush=True)

    def _read(self, row: Row) -> Example:
        needs = {"needs_reference": False, "needs_columns": True, "needs_context": False, "may_be_empty": True}
        prompt, extra, _ = read_row(row, self.settings, **needs)
        assert isinstance(prompt, Conversation)
        ids = self._encode_chat(with_tools(prompt, extra, row, self.toolbox))
        return Example([Tokens(ids, [False] * len(ids))], 0, extra)

    def _episodes(self, rows: list[Example], sources: list[str]) -> list[Episode]:
        episodes = [
            Episode(prompt_ids=row.sequences[0].ids, source=source, seed=self.options["seed"])
            for row, source in zip(rows, sources, strict=True)
        ]
        reset_environments(episodes, rows, self.model, self.toolbox)
        self._play(episodes, limit=None)
        collect_environment_rewards(episodes, self.toolbox)
        self.toolbox.release()
        return episodes
