"""Prompts a model with tools and, if it is given them, runs them, for `trainloop generate`."""

import sys
from dataclasses import replace
from typing import Any

from trainloop.commands.prompter import Prompter
from trainloop.config.objects import Objects
from trainloop.config.tasks.grpo import ToolSettings
from trainloop.data.example import PromptIds
from trainloop.data.text.conversation import Conversation, Turn, function_of
from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.tasks.tools.toolbox import NO_ENVIRONMENT, Toolbox


class _ChatPrompt(PromptIds):
    conversation: Conversation


class Agent(Prompter):
    """Each turn's prompt is rendered anew, as a server would do it."""

    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        super().__init__(export, options)
        if not self.chat:
            raise UsageError("--tools needs a chat, and this model is being given plain text. Add --format chat.")
        self.model.uses_tools = True
        self.tools = export.record.get("tools")
        self.toolbox = None
        if options["tools"]:
            self.model.replies.require_calls("--tools")
            settings = ToolSettings(**{name: options[name] for name in ("tools", "max_turns", "tool_timeout")})
            self.toolbox = Toolbox(settings, Objects())
            trained = {function_of(tool).get("name"): tool for tool in self.tools or []}
            # The model knows a tool best by the words that it was trained with.
            self.tools = [trained.get(tool["function"]["name"], tool) for tool in self.toolbox.schemas[NO_ENVIRONMENT]]

    def _encode_chat(self, conversation: Conversation) -> list[int]:
        conversation = replace(conversation, tools=conversation.tools or self.tools)
        if not conversation.tools:
            self._warn("the model was trained with tools, and has none here; give --tools, or a --file with tools")
        ids: Any = super()._encode_chat(conversation)
        prompt = _ChatPrompt(ids)
        prompt.images, prompt.conversation = ids.images, conversation
        return prompt

    def answer(self, prompts: list[Any], limit: int | None = None) -> list[dict[str, Any]]:
        """The last turn's "answer" and "tool_calls" and, if tools are run, all new "messages"."""
        results: list[dict[str, Any]] = [{} for _ in prompts]
        messages: list[list[Turn]] = [[] for _ in prompts]
        waiting = dict(enumerate(prompts))
        for turn in range(1, self.options["max_turns"] + 1):
            answers = self.answer_ids(list(waiting.values()), limit)
            for (index, prompt), (ids, stopped) in zip(waiting.items(), answers, strict=True):
                messages[index].append(self.model.replies.parse(prompt, ids, prompt.conversation.tools))
                calls = [call.as_function() for call in messages[index][-1].calls]
                results[index] = {"answer": self.decode(ids), "stopped": stopped, "tool_calls": calls}
            calling = [index for index in waiting if results[index]["stopped"] and results[index]["tool_calls"]]
            if not (self.toolbox and calling) or turn == self.options["max_turns"]:
                break
            sessions = self.toolbox.open([NO_ENVIRONMENT] * len(calling))
            outcomes = self.toolbox.run(sessions, [messages[index][-1].calls for index in calling])
            self.toolbox.close(sessions)
            for index, of_calls in zip(calling, outcomes, strict=True):
                messages[index] += [result.turn for result in of_calls]
            waiting = {index: self._continued(prompts[index].conversation, messages[index]) for index in calling}
        return [result | {"messages": new} for result, new in zip(results, messages, strict=True)]

    def _continued(self, conversation: Conversation, messages: list[Turn]) -> list[int]:
        return self._encode_chat(replace(conversation, turns=conversation.turns + messages))

    def answer_aloud(self, prompt: str, history: list[Turn]) -> list[Turn]:
        result = self.answer_one(prompt, history)
        *earlier, last = result["messages"]
        for message in earlier:
            print(message.describe(), file=sys.stderr)
        print(last.describe() if result["tool_calls"] else result["answer"], flush=True)
        if not result["stopped"]:
            self._warn("the answer was cut off; --max-new-tokens allows a longer one")
        elif result["tool_calls"]:
            self._warn(
                "--max-turns ended the episode" if self.toolbox else "to run the call, add --tools file.py:function"
            )
        return result["messages"]
