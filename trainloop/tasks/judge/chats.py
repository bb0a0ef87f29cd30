"""Gets a judge's replies: from the cache, or else from a server or a local model."""

import asyncio
import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from tqdm.auto import tqdm

from trainloop.config.flags import config_from_dict
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.data.cache import cache_root
from trainloop.data.text.conversation import Conversation, make_turn
from trainloop.errors import BadRow, UsageError
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.loading import Source, weights_fingerprint
from trainloop.monitor.progress import terminal
from trainloop.tasks.lm import open_language_model
from trainloop.user_code import EventLoop

KEY = "TRAINLOOP_JUDGE_KEY"
DEFAULT_OPTIONS = {"temperature": 0, "max_tokens": 2048}
RETRIES, SECONDS_FOR_A_REPLY = 5, 300.0
FAILURES_TO_GIVE_UP = 8  # in a row
_FAULTS_OF_A_REQUEST = (400, 413, 422)  # as for a prompt that is too long
_loop = EventLoop()


@dataclass(frozen=True)
class Reply:
    text: str = ""
    is_whole: bool = False  # whether the model has ended it, and no limit
    failure: str = ""  # why there is none
    is_outage: bool = False  # if so, the failure says nothing about this question


class Chat(ABC):
    source: Source | None = None  # of a local model
    identity: Any = None  # what tells this model from any other, as a JSON value. A local one has it once it is loaded.

    def __init__(self, settings: JudgeSettings, cache_dir: str | None) -> None:
        self.settings = settings
        options = DEFAULT_OPTIONS | (self.settings.judge_options or {})
        self.options = {name: value for name, value in options.items() if value is not None}
        self._cache = cache_root(cache_dir) / "judge"

    @abstractmethod
    def load(self, setup: DeviceSetup) -> None: ...

    @abstractmethod
    def _answer(self, questions: list[str], on_reply: Callable[[str, Reply], None]) -> None:
        """Hands each reply over as it comes."""

    def ask(self, questions: Sequence[str], keeps_replies: bool = True) -> list[Reply]:
        """Each different one is put once. Of those that are kept, none is ever put again."""
        replies = {question: reply for question in set(questions) if (reply := self._stored(question))}
        missing = [question for question in dict.fromkeys(questions) if question not in replies]
        bar = tqdm(desc="judging", total=len(missing), file=terminal(), disable=not terminal(), delay=10, leave=False)

        def on_reply(question: str, reply: Reply) -> None:
            replies[question] = reply
            if keeps_replies and not reply.failure:
                self._store(question, reply)
            bar.update()

        with bar:
            self._answer(missing, on_reply)
        return [replies[question] for question in questions]

    def _file(self, question: str) -> Path:
        name = hashlib.sha256(json.dumps([self.identity, self.options, question], sort_keys=True).encode()).hexdigest()
        return self._cache / name[:2] / f"{name[2:]}.json"

    def _stored(self, question: str) -> Reply | None:
        file = self._file(question)
        with suppress(OSError, ValueError, TypeError):  # one that a kill has cut short is asked again
            return Reply(**json.loads(file.read_bytes()))
        return None

    def _store(self, question: str, reply: Reply) -> None:
        file = self._file(question)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(reply)))


class Server(Chat):
    """Any that has OpenAI's chat completions."""

    def __init__(self, settings: JudgeSettings, cache_dir: str | None) -> None:
        super().__init__(settings, cache_dir)
        if find_spec("openai") is None:
            raise UsageError("--judge-url needs the openai package. Install it with: pip install 'trainloop[judge]'")
        import openai

        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{KEY} has characters that no key has. Set it again.")
        # A redirect leads to a host that nobody has named, and a proxy would take local requests off the machine.
        may_use_a_proxy = not _is_on_this_machine(str(settings.judge_url))
        http_client = openai.DefaultAsyncHttpxClient(follow_redirects=False, trust_env=may_use_a_proxy)
        with _without_openais_variables():
            self._client = openai.AsyncOpenAI(
                base_url=self.settings.judge_url,
                api_key=self._key or "none",  # the package insists on one
                max_retries=RETRIES,
                timeout=openai.Timeout(SECONDS_FOR_A_REPLY, connect=10.0),
                http_client=http_client,
            )
            self._impatient_client = self._client.with_options(max_retries=1, timeout=30)
        self._outages: list[Reply] = []  # in a row
        self.identity = self._identify()  # now, so that a wrong URL or key shows before any answer is generated

    def load(self, setup: DeviceSetup) -> None:
        pass

    def _identify(self) -> Any:
        """A server that has one model may answer to any name, so that model's own is part of it."""
        import openai

        async def list_models() -> Any:
            return await self._impatient_client.models.list()

        names = []
        try:
            names = [model.id for model in _loop.wait_for(list_models()).data]
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise UsageError(
                f"The judge at {self.settings.judge_url} cannot be asked: {self._describe(error)}. Check --judge-url, "
                f"and that the server runs. If it needs a key, set {KEY}."
            ) from None
        except (openai.APIError, AttributeError, TypeError, ValueError):  # not every server lists them
            pass
        return [str(self._client.base_url), self.settings.judge, names if len(names) == 1 else None]

    def _answer(self, questions: list[str], on_reply: Callable[[str, Reply], None]) -> None:
        waiting, outages = iter(questions), self._outages

        async def take_turns() -> None:
            for question in waiting:
                if len(outages) >= FAILURES_TO_GIVE_UP:
                    on_reply(question, outages[-1])
                    continue
                reply = await self._request(question)
                if reply.is_outage:
                    outages.append(reply)
                else:
                    outages.clear()
                on_reply(question, reply)

        async def side_by_side() -> None:
            await asyncio.gather(*(take_turns() for _ in range(self.settings.judge_concurrency)))

        _loop.wait_for(side_by_side())

    async def _request(self, question: str) -> Reply:
        import openai

        try:
            response = await self._client.chat.completions.create(
                model=str(self.settings.judge),
                messages=[{"role": "user", "content": question}],
                extra_body=self.options,
            )
            choice = response.choices[0]
            if context := await self._context_exceeded(response):
                return Reply(failure=f"Ollama has cut the row to {context} tokens; raise its OLLAMA_CONTEXT_LENGTH")
            if choice.finish_reason in ("error", "abort"):  # as OpenRouter and vLLM report a failure midway
                return Reply(failure=f"the server has ended its reply with {choice.finish_reason}", is_outage=True)
            content: Any = choice.message.content or ""
            if not isinstance(content, str):  # Mistral sends parts
                content = "".join(part["text"] for part in content if part["type"] == "text")
            return Reply(content, is_whole=choice.finish_reason != "length")
        except openai.APIError as error:
            is_outage = getattr(error, "status_code", None) not in _FAULTS_OF_A_REQUEST
            return Reply(failure=self._describe(error), is_outage=is_outage)
        except (AttributeError, TypeError, LookupError, ValueError):  # the package checks no response
            return Reply(failure="the response is no chat completion; most servers' URL ends in /v1", is_outage=True)

    async def _context_exceeded(self, response: Any) -> int | None:
        """Other servers refuse a prompt that is too long. Ollama drops its start, and says nothing."""
        import openai

        if response.system_fingerprint != "fp_ollama":
            return None
        with suppress(openai.APIError, TypeError, LookupError, ValueError):  # a proxy may pass on only OpenAI's routes
            url = str(self._client.base_url.join("../api/ps"))
            loaded: Any = await self._impatient_client.get(url, cast_to=object)
            for model in loaded["models"]:
                is_the_judge = model["name"].lower() in (response.model.lower(), f"{response.model.lower()}:latest")
                if is_the_judge and 0 < model.get("context_length", 0) < response.usage.total_tokens:
                    return model["context_length"]
        return None

    def _describe(self, error: Exception) -> str:
        response = getattr(error, "response", None)
        text = str(error) if response is None else f"status {response.status_code} {response.text}"
        if self._key:  # a server may quote one that it refuses
            text = text.replace(self._key, f"${KEY}")
        return " ".join(text.split())[:300].rstrip(".")


def _is_on_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def _without_openais_variables() -> Iterator[None]:
    """A new client takes keys, account names and headers from them, and would send those to this other host."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


class LocalChat(Chat):
    """It answers greedily. Each rank holds all of it."""

    def __init__(self, settings: JudgeSettings, cache_dir: str | None, export: Export) -> None:
        super().__init__(settings, cache_dir)
        if (self.settings.judge_options or {}).keys() - {"max_tokens"}:
            raise UsageError("Without --judge-url, --judge-options takes only max_tokens. Drop the others.")
        self.export = export  # kept, since a checkpoint's files go with it
        further = {"trust_remote_code": export.trust_remote_code, "cache_dir": cache_dir, "ctx_len": 0}
        config = config_from_dict(export.settings_to_load() | further, required=())
        self.model = open_language_model(config, frozen=export.adapter is None)
        if not self.model.tokenizer.chat_template:
            raise UsageError(f"--judge {export.name} has no chat template. Name a chat model, or a reward model.")
        self.model.is_chat = True
        self.source = self.model.source

    def load(self, setup: DeviceSetup) -> None:
        self._setup = setup
        self.model.load(setup, data=None)
        self.model.to(setup.device).eval()
        weights = [self.export.history.checksum, weights_fingerprint(self.model.model, setup)]
        self.identity = [*weights, self.model.tokenizer.chat_template]

    @torch.no_grad()
    def _answer(self, questions: list[str], on_reply: Callable[[str, Reply], None]) -> None:
        prompts = {}
        for question in questions:
            try:
                ids = self.model.chat.encode_prompt(Conversation([make_turn("user", question)])).ids
            except BadRow as fault:
                on_reply(question, Reply(failure=str(fault).rstrip(".")))
                continue
            if len(ids) < self.model.ctx_len:
                prompts[question] = ids
            else:
                on_reply(question, Reply(failure=f"the row is longer than the judge's {self.model.ctx_len} tokens"))

        size, limit = self.settings.judge_concurrency, self.options.get("max_tokens", self.model.ctx_len)
        fitting = list(prompts)
        for start in range(0, len(fitting), size):
            batch = fitting[start : start + size]
            with self._setup.autocast():
                answers = self.model.answer([prompts[question] for question in batch], limit)
            for question, (text, stopped) in zip(batch, answers, strict=True):
                on_reply(question, Reply(text, is_whole=stopped))
