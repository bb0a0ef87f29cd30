"""The user's tools and environments, by TRL's conventions, and the threads that they run in."""

import asyncio
import copy
import inspect
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

from transformers.utils import get_json_schema

from trainloop.config.objects import Objects, find_function
from trainloop.config.tasks.grpo import ToolSettings
from trainloop.data.rows import arguments_for
from trainloop.data.text.conversation import Call, Turn, make_turn
from trainloop.errors import BadRow, TrainingError, UsageError, abridge, describe

logger = logging.getLogger(__name__)

Tool = Callable[..., Any]
Job = tuple[Callable[[], Any], Future[Any]]
NO_ENVIRONMENT = ""
_ONE_LOOP = Lock()


@dataclass
class Session:
    """What one episode at a time works with. Environments are made once, and reset often."""

    name: str  # of its environment
    environment: Any
    tools: dict[str, Tool]
    worker: "Worker"
    has_hung: bool = False  # a call may still be running, so no other episode gets this environment

    def reset(self, row: dict[str, Any], seed: int) -> Future[Any]:
        """The row's own `seed` comes first."""
        parameters = inspect.signature(self.environment.reset).parameters
        row = copy.deepcopy(row)
        if row.get("environment") == self.name:
            del row["environment"]
        if "seed" in parameters and row.get("seed") is None:
            row["seed"] = seed
        return self.worker.submit(partial(self.environment.reset, **arguments_for(self.environment.reset, row)))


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
        sessions: list[Session | Future[Session]] = []
        for name in environments:
            if self._idle[name]:
                sessions.append(self._idle[name].pop())
            else:
                worker = Worker(self.settings.parallel_tools)
                sessions.append(worker.submit(partial(self._new_session, name, worker)))
        opened = [each if isinstance(each, Session) else outcome(each, "Making the environment") for each in sessions]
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
            started = {
                place: sessions[place].worker.submit(partial(_call, sessions[place], due[place])) for place in due
            }
            wait(started.values(), self.settings.tool_timeout)
            for place, future in started.items():
                results[place].append(self._result(sessions[place], due[place].name, future))
        self.seconds += time.perf_counter() - began
        return results

    def _result(self, session: Session, name: str, future: Future[Any]) -> Result:
        if not future.done():
            session.has_hung, session.worker = True, Worker(has_thread=True)
            fault = f"Tool {name} gave no result within {self.settings.tool_timeout:g} seconds."
        elif (error := future.exception()) is not None:
            fault = str(error) or type(error).__name__
        else:
            return Result(name, future.result())
        if name in session.tools and name not in self._have_failed:  # the fault may be the tool's, not the model's
            self._have_failed.add(name)
            logger.warning("The first failed call of %s tells the model: %.300s", name, fault)
        return Result.error(name, fault)

    def _new_session(self, name: str, worker: "Worker") -> Session:
        if name == NO_ENVIRONMENT:
            return Session(name, None, self._functions, worker)
        environment = self._factories[name]()
        if not callable(getattr(environment, "reset", None)):
            raise UsageError(f"The environment {name} has no method reset(**row). Add one.")
        members = [member for member, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [member for member in members if member[0] != "_" and member not in ("reset", "get_reward")]
        if shared := self._functions.keys() & public:
            raise UsageError(f"{min(shared)} is both among --tools and a method of {name}. Rename one.")
        return Session(
            name, environment, self._functions | {each: getattr(environment, each) for each in public}, worker
        )


def outcome(future: Future[Any], what: str) -> Any:
    """Of the user's code where a failure is not the model's doing."""
    try:
        return future.result()
    except UsageError:
        raise
    except Exception as error:
        raise TrainingError(
            f"{what} fails with {describe(error)}. Correct it; --resume then goes on from the last checkpoint."
        ) from error


def _call(session: Session, call: Call) -> Any:
    if call.name not in session.tools:
        raise ValueError(f"Tool {call.name} not found.")
    value = session.tools[call.name](**copy.deepcopy(call.arguments))

    async def later() -> str:
        return _as_text(await value)

    return later() if inspect.isawaitable(value) else _as_text(value)


def _as_text(value: Any) -> str:
    """A list of content parts gives their text."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(part, dict) and part.get("type") == "text" for part in value)
    ):
        return "".join(str(part.get("text")) for part in value)
    return str(value)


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


# Each episode's tools run in a thread of its own, and all that are async on one event loop.


class Worker:
    """Unlike an executor's, its thread does not keep the process from ending if a tool hangs."""

    def __init__(self, has_thread: bool) -> None:
        self._jobs: SimpleQueue[Job | None] | None = None
        if has_thread:
            self._jobs = SimpleQueue()
            Thread(target=_serve, args=(self._jobs,), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()
        if self._jobs is None:
            _run(work, result)
        else:
            self._jobs.put((work, result))
        return result


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # it holds the worker, which could then never be collected


def _run(work: Callable[[], Any], result: Future[Any]) -> None:
    try:
        value = work()
        if inspect.isawaitable(value):
            value = wait_for(value)
        result.set_result(value)
    except (
        Exception,
        SystemExit,
        asyncio.CancelledError,
    ) as error:  # a tool that runs the model's code may be told to exit
        result.set_exception(error)


def wait_for(value: Awaitable[Any]) -> Any:
    """Tools and rewards often share a client, which belongs to one event loop."""
    with _ONE_LOOP:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(_awaited(value), loop).result()


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"exit with {error}") from None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
