"""Runs a converted model in llama.cpp or Ollama: a server of its own, on loopback, for as long as it is needed."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import requests

from trainloop.checkpoint.atomic import ASIDE
from trainloop.data.text.conversation import Call, Conversation, function_of, with_call_ids
from trainloop.data.text.replies import json_at
from trainloop.errors import TrainingError
from trainloop.exports.serving.prompting import Prompt, Prompting
from trainloop.processes import end_with_parent, free_port

GGUF, MODELFILE = "model.gguf", "Modelfile"
CONTEXT = 2048
SECONDS_TO_WAIT = 1800


@dataclass
class Reply:
    prompt_ids: list[int]
    text: str
    stopped: bool
    is_whole: bool  # llama.cpp gives up on text that is no UTF-8, and Ollama on a token that repeats


class Server:
    name: str
    program: str
    health_route: str
    rule_for_calls = ""  # why it may return another call than the model would make

    def __init__(self, folder: Path, prompting: Prompting, scratch: Path) -> None:
        self.folder, self.prompting, self.scratch = folder, prompting, scratch
        self.port = free_port()
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy
        self.session.headers["Connection"] = "close"  # llama.cpp closes it after a stream, without saying so
        self.requests = ThreadPoolExecutor(1)

    def command(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        """Without the user's settings for their own server."""
        return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}

    def load(self) -> None:
        """Called once the server is ready."""

    def ask(self, prompt: Prompt, max_new_tokens: int) -> Reply:
        """As a user's client would, greedily."""
        raise NotImplementedError

    def prompt_ids(self, request: Conversation) -> list[int]:
        raise NotImplementedError

    def calls(self, request: Conversation, max_new_tokens: int) -> list[Call]:
        """Those that its chat route returns to a request with tools."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        with suppress(requests.RequestException):
            return self.session.get(f"http://127.0.0.1:{self.port}{self.health_route}", timeout=5).ok
        return False

    def post(self, route: str, **body: Any) -> dict[str, Any]:
        return self.send(route, **body).json()

    def send(self, route: str, **body: Any) -> requests.Response:
        url = f"http://127.0.0.1:{self.port}{route}"
        pending = self.requests.submit(self.session.post, url, json=body, timeout=SECONDS_TO_WAIT)
        while not wait([pending], timeout=1).done:
            if "runner terminated" in self._log():  # Ollama then never answers
                raise self.failure("the process that runs it has crashed.")
        try:
            response = pending.result()
        except requests.RequestException as error:
            raise self.failure(str(error)) from None
        if not response.ok:
            raise self.failure(response.text)
        return response

    def failure(self, message: str) -> TrainingError:
        log = self._log().splitlines()
        errors = [line for line in log if re.search(r"\berror[ :=]|failed|assert", line, re.IGNORECASE)] or log
        advice = "Add --no-verify to keep the files anyway."
        return TrainingError("\n".join([f"{self.name} cannot run the model: {message[:500]}", *errors[-5:], advice]))

    def _log(self) -> str:
        return (self.scratch / "log").read_text(encoding="utf-8", errors="replace")


class LlamaCpp(Server):
    name, program = "llama.cpp", "llama-server"
    health_route = "/health"
    rule_for_calls = " It forces required arguments to come first, in the tool's order. Train on calls in that order."

    def command(self) -> list[str]:
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        return [self.program, "-m", str(self.folder / GGUF), *address, "-c", str(CONTEXT), "-np", "1", "--jinja"]

    def ask(self, prompt: Prompt, max_new_tokens: int) -> Reply:
        if isinstance(prompt, str):
            text = prompt + self.prompting.suffix
        else:
            text = self.post("/apply-template", messages=prompt)["prompt"]
        ids = self.post("/tokenize", content=text, add_special=True)["tokens"]
        options = {"n_predict": max_new_tokens, "temperature": 0, "cache_prompt": False, "stream": True}
        try:
            lines = self.send("/completion", prompt=text, **options).content.splitlines()
        except TrainingError as error:
            if "Failed to parse input" not in str(error):  # else the very first token is no UTF-8
                raise
            lines = []
        pieces = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        ending = pieces[-1].get("stop_type") if pieces else None
        return Reply(ids, "".join(piece.get("content", "") for piece in pieces), ending == "eos", ending is not None)

    def prompt_ids(self, request: Conversation) -> list[int]:
        text = self.post("/apply-template", **_as_sent(request))["prompt"]
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def calls(self, request: Conversation, max_new_tokens: int) -> list[Call]:
        reply = self.post("/v1/chat/completions", **_as_sent(request), max_tokens=max_new_tokens, temperature=0)
        calls = [call["function"] for call in reply["choices"][0]["message"].get("tool_calls") or []]
        return [Call(call["name"], json_at(call["arguments"], 0)[0]) for call in calls]


class Ollama(Server):
    """It keeps its models in the scratch folder, so the user's own are untouched."""

    name, program = "Ollama", "ollama"
    health_route = "/api/version"

    def command(self) -> list[str]:
        return [self.program, "serve"]

    def environment(self) -> dict[str, str]:
        own = {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "HOME": str(self.scratch), "OLLAMA_NO_CLOUD": "1"}
        return super().environment() | own | {"OLLAMA_MODELS": str(self.scratch / "models")}

    def load(self) -> None:
        words = [self.program, "create", "exported", "-f", str(self.folder / MODELFILE)]
        done = subprocess.run(words, env=self.environment(), capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise self.failure(done.stderr.strip().splitlines()[-1])

    def ask(self, prompt: Prompt, max_new_tokens: int) -> Reply:
        route, content = ("/api/generate", "prompt") if isinstance(prompt, str) else ("/api/chat", "messages")
        rendered = self._request(route, 1, **{content: prompt}, _debug_render_only=True)
        text = rendered["_debug_info"]["rendered_template"]
        # Raw, since the chat route may take reasoning and tool calls out of the answer.
        result = self._request("/api/generate", max_new_tokens, prompt=text, raw=True)
        return Reply(self._tokenize(text), result["response"], result.get("done_reason") == "stop", result["done"])

    def prompt_ids(self, request: Conversation) -> list[int]:
        rendered = self._request("/api/chat", 1, **_as_sent(request), _debug_render_only=True)
        return self._tokenize(rendered["_debug_info"]["rendered_template"])

    def calls(self, request: Conversation, max_new_tokens: int) -> list[Call]:
        message = self._request("/api/chat", max_new_tokens, **_as_sent(request))["message"]
        return [Call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]

    def _request(self, route: str, max_new_tokens: int, **body: Any) -> dict[str, Any]:
        options = {"num_predict": max_new_tokens, "num_ctx": CONTEXT}
        return self.post(route, model="exported", stream=False, options=options, **body)

    def _tokenize(self, text: str) -> list[int]:
        """Ollama has no call for this. But a reply's `context` starts with the prompt's tokens, less any BOS."""
        # What follows the text must not merge with its end, so a stop token does.
        stop = self.prompting.stop_ids[0]
        request = {"prompt": text + self.prompting.tokenizer.decode(stop), "template": "{{ .Prompt }}"}
        result = self._request("/api/generate", 1, **request)
        opening = self.prompting.text.opening_ids if self.prompting.adds_bos else []
        return (opening + result["context"])[: result["prompt_eval_count"] - 1]


def _as_sent(request: Conversation) -> dict[str, Any]:
    tools = [{"type": "function", "function": function_of(tool)} for tool in request.tools or []]
    return {"messages": [turn.as_message() for turn in with_call_ids(request.turns)], "tools": tools}


@contextmanager
def running(kind: type[Server], folder: Path, prompting: Prompting) -> Iterator[Any]:
    """The scratch folder is beside `folder`, since Ollama copies the model into it."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{ASIDE}runtime-") as scratch:
        server = kind(folder, prompting, Path(scratch))
        with Path(scratch, "log").open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            end_with_us = partial(end_with_parent, signal.SIGTERM)
            process = subprocess.Popen(server.command(), env=server.environment(), preexec_fn=end_with_us, **streams)
        try:
            deadline = time.monotonic() + SECONDS_TO_WAIT
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise server.failure("its server did not start.")
                time.sleep(0.05)
            server.load()
            yield server
        finally:
            process.terminate()  # so that Ollama ends the runner that it started
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=30)
            process.kill()
            process.wait()
            server.requests.shutdown()
            server.session.close()
