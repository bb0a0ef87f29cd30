"""The user's tools and environments, by TRL's conventions."""

import copy
import inspect
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from transformers.image_utils import is_pil_image
from transformers.utils import get_json_schema

from trainloop.config.objects import Objects, find_function, forget_imported_files
from trainloop.config.tasks.grpo import ToolSettings
from trainloop.data.images.files import SOURCE_KEYS
from trainloop.data.images.in_chats import is_image_part
from trainloop.data.rows import arguments_for
from trainloop.data.text.conversation import Call, Turn, make_turn
from trainloop.errors import BadRow, UsageError, abridge
from trainloop.reaper import Reaper
from trainloop.user_code import UserCall, Worker, attempt, results_of

logger = logging.getLogger(__name__)

Tool = Callable[..., Any]
NO_ENVIRONMENT = ""
_reaper = Reaper()  # one for all toolboxes, since those of one module share its processes


@contextmanager
def ending_tool_processes() -> Iterator[None]:
    """Around a whole run or comparison."""
    try:
        yield
    finally:
        if _reaper.end_all():
            forget_imported_files()  # a module may still hold one of them


@dataclass
class Session:
    """What one episode at a time works with. Environments are made once, and reset often."""

    name: str  # of its environment
    environment: Any
    tools: dict[str, Tool]
    worker: Worker | None  # None for the main thread
    source: str = ""  # of the row that it serves
    has_hung: bool = False  # a call may still be running, so no other episode gets this environment

    def call(self, name: str, function: Callable[[], Any]) -> UserCall:
        return UserCall(name, f"for {self.source}", function, self.worker)

    def with_seed(self, row: dict[str, Any], seed: int) -> dict[str, Any]:
        """If `reset` takes one. The row's own comes first."""
        takes_one = "seed" in inspect.signature(self.environment.reset).parameters
        return row | {"seed": seed} if takes_one and row.get("seed") is None else row

    def reset(self, row: dict[str, Any]) -> UserCall:
        reset, row = self.environment.reset, copy.deepcopy(row)
        if row.get("environment") == self.name:
            del row["environment"]
        return self.call("The environment's reset", partial(reset, **arguments_for(reset, row)))


@dataclass
class Result:
    name: str
    content: str
    failed: bool = False

    @classmethod
    def error(cls, name: str, message: str) -> "Result":
        return cls(name, str({"error": message}), failed=True)

    @property
    def turn(self) -> Turn:
        return make_turn("tool", self.content, tool_name=self.name)


class Toolbox:
    """It may be empty. Then no episode has a session, and nothing is ever run."""

    def __init__(self, settings: ToolSettings, objects: Objects) -> None:
        self.settings = settings
        self._functions = _by_name(settings.tools, "--tools", objects)
        self._factories = _by_name(settings.environment, "--environment", objects)
        self._idle: dict[str, list[Session]] = defaultdict(list)
        self._open: list[Session] = []
        self._have_failed: set[str] = set()
        self._warnings: set[str] = set()
        self.seconds = 0.0  # spent in `run`
        sessions = self.open(list(self._factories) or [NO_ENVIRONMENT]) if settings.has_tools else []
        self.schemas = {session.name: _schemas(session.tools) for session in sessions}  # by environment
        rewarding = [session.environment for session in sessions if hasattr(session.environment, "get_reward")]
        self.reward_names = list(dict.fromkeys(type(environment).__name__ for environment in rewarding))
        self.release()

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    def environment_for(self, columns: dict[str, Any]) -> str:
        names = list(self.schemas)
        if len(names) > 1 and columns.get("environment") not in names:
            raise BadRow(f"its environment is {columns.get('environment')!r}. Name one of {abridge(names)} there.")
        return columns["environment"] if len(names) > 1 else names[0]

    def open(self, environments: Sequence[str]) -> list[Session]:
        """One for each name. `release` gives them back."""
        missing = Counter(environments) - Counter({name: len(idle) for name, idle in self._idle.items()})
        for session in self._new_sessions(list(missing.elements())):
            self._idle[session.name].append(session)
        opened = [self._idle[name].pop() for name in environments]
        if self.has_environments and len({id(session.environment) for session in opened}) < len(opened):
            raise UsageError("Two episodes would share one environment. Make a new instance at each call.")
        self._open += opened
        return opened

    def release(self) -> None:
        """All open sessions may now serve other episodes."""
        for session in self._open:
            if not session.has_hung:
                self._idle[session.name].append(session)
        self._open = []

    def results_of(self, calls: Sequence[UserCall]) -> list[Any]:
        """Of an environment's own methods, whose failure is not the model's doing."""
        if not calls:
            return []
        with _reaper.watching():
            return [result for batch in self._side_by_side(calls) for result in results_of(batch)]

    def attempt(self, calls: Sequence[UserCall]) -> None:
        """Within --tool-timeout."""
        if not calls:
            return
        with _reaper.watching():
            for batch in self._side_by_side(calls):
                attempt(batch, self.settings.tool_timeout if self.settings.parallel_tools else None)

    def _side_by_side(self, calls: Sequence[UserCall]) -> list[Sequence[UserCall]]:
        return [calls] if self.settings.parallel_tools else [[call] for call in calls]

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)

    def run(self, sessions: Sequence[Session], calls: Sequence[Sequence[Call]]) -> list[list[Result]]:
        """The calls of each session in their order, and different sessions side by side."""
        began = time.perf_counter()
        results: list[list[Result]] = [[] for _ in sessions]
        for index in range(max(map(len, calls), default=0)):
            due = {place: of_session[index] for place, of_session in enumerate(calls) if index < len(of_session)}
            tried = {
                place: sessions[place].call(f"The tool {call.name}", partial(_call, sessions[place], call))
                for place, call in due.items()
            }
            self.attempt(list(tried.values()))
            for place, call in tried.items():
                results[place].append(self._result(sessions[place], due[place].name, call))
        self.seconds += time.perf_counter() - began
        return results

    def _result(self, session: Session, name: str, call: UserCall) -> Result:
        if not call.is_done:
            session.has_hung, session.worker = True, Worker()
            fault = f"Tool {name} gave no result within {self.settings.tool_timeout:g} seconds."
        elif isinstance(call.error, _HasAnImage):
            raise call.fault("returns an image, and the model gets only text. Return a description, or a file's name.")
        elif call.error is not None:
            fault = str(call.error) or type(call.error).__name__
        else:
            return Result(name, call.value)
        if name in session.tools and name not in self._have_failed:  # the fault may be the tool's, not the model's
            self._have_failed.add(name)
            kind = type(call.error).__name__ if call.error else "a timeout"
            logger.warning("%s fails for the first time, with %s. The model is told: %.300s", call, kind, fault)
        return Result.error(name, fault)

    def _new_sessions(self, names: list[str]) -> list[Session]:
        workers = [Worker() if self.settings.parallel_tools else None for _ in names]
        if not self.has_environments:
            return [Session(NO_ENVIRONMENT, None, self._functions, worker) for worker in workers]
        calls = [
            UserCall(f"The environment {name}", "as it is made", self._factories[name], worker)
            for name, worker in zip(names, workers, strict=True)
        ]
        return list(map(self._session_of, names, self.results_of(calls), workers))

    def _session_of(self, name: str, environment: Any, worker: Worker | None) -> Session:
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(f"The environment {name} has no method reset(**row). Add one.")
        members = [member for member, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [member for member in members if member[0] != "_" and member not in ("reset", "get_reward")]
        if shared := self._functions.keys() & public:
            raise UsageError(f"{min(shared)} is both among --tools and a method of {name}. Rename one.")
        return Session(
            name, environment, self._functions | {each: getattr(environment, each) for each in public}, worker
        )


class _HasAnImage(Exception):
    pass


def _call(session: Session, call: Call) -> Any:
    if call.name not in session.tools:
        raise ValueError(f"Tool {call.name} not found.")
    value = session.tools[call.name](**copy.deepcopy(call.arguments))

    async def later() -> str:
        return _as_text(await value)

    return later() if inspect.isawaitable(value) else _as_text(value)


def _as_text(value: Any) -> str:
    """A list of content parts gives their text."""
    if _has_an_image(value):
        raise _HasAnImage
    if (
        isinstance(value, list)
        and value
        and all(isinstance(part, dict) and part.get("type") == "text" for part in value)
    ):
        return "".join(str(part.get("text")) for part in value)
    return str(value)


def _has_an_image(value: Any) -> bool:
    """As Pillow's object, or as a part of a message in the form of transformers, OpenAI, Anthropic or MCP."""
    if isinstance(value, list | tuple):
        return any(map(_has_an_image, value))
    if isinstance(value, BaseModel):
        value = dict(value)
    if not isinstance(value, dict):
        return is_pil_image(value)
    if "type" in value and is_image_part(value) and value.keys() & {*SOURCE_KEYS, "data"}:
        return True
    return _has_an_image(value.get("content")) or any(map(is_pil_image, value.values()))


def _by_name(paths: list[str] | None, flag: str, objects: Objects) -> dict[str, Tool]:
    found = {path.rpartition(":")[2]: find_function(path, flag, flag.strip("-s"), objects) for path in paths or []}
    if len(found) < len(paths or []):
        raise UsageError(f"{flag} has one name twice. Drop one, or rename it.")
    return found


def _schemas(tools: dict[str, Tool]) -> list[dict[str, Any]]:
    schemas = []
    for name, tool in tools.items():
        try:
            schema = get_json_schema(tool)
        except Exception as error:  # its docstring parser has many
            raise UsageError(
                f"The tool {name} cannot be described to the model: {str(error).rstrip('.')}. Give each argument a "
                "type, and a line under `Args:` in the docstring. A method that is no tool needs a leading underscore."
            ) from None
        schemas.append(schema | {"function": schema["function"] | {"name": name}})
    return schemas
