"""export --to hub, against a server on loopback that answers huggingface_hub's calls as the hub does."""

import base64
import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

from tests import tiny
from tests.runs import LORA, first_are_quick
from tests.tasks.rows import set_up
from trainloop import cli

COMMIT = "0" * 40


def commit_of(repo):
    return hashlib.sha1(repr(repo["files"]).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        """Starts the download of a file, and returns its content."""
        _, owner, name, _, _, file = urlparse(self.path).path.split("/", 5)
        content = self.server.repos[f"{owner}/{name}"]["files"][file]
        self.send_response(200)
        commit = commit_of(self.server.repos[f"{owner}/{name}"])
        headers = {"Content-Length": len(content), "ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def do_GET(self):
        if "/resolve/" in self.path:
            return self.wfile.write(self.do_HEAD())
        _, _, kind, *rest = urlparse(self.path).path.split("/")
        repo = self.server.repos.get("/".join(rest[:2]))
        if kind != "models" or repo is None:
            return self.reply({"error": "not found"}, 404)
        if "tree" in rest:
            entries = [
                (name, len(content), hashlib.sha1(content).hexdigest()) for name, content in repo["files"].items()
            ]
            return self.reply([{"type": "file", "path": name, "size": size, "oid": oid} for name, size, oid in entries])
        siblings = [{"rfilename": name} for name in repo["files"]]
        facts = {"id": "/".join(rest[:2]), "private": repo["private"], "sha": commit_of(repo), "siblings": siblings}
        return self.reply(facts)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        path, address = urlparse(self.path).path, f"http://{self.headers['Host']}"
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != "Bearer right":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            status = 409 if name in self.server.repos else 200
            is_private = request.get("private") or request.get("visibility") == "private"
            self.server.repos.setdefault(name, {"private": is_private, "files": {}})
            return self.reply({"url": f"{address}/{name}"}, status)
        name, action = "/".join(path.split("/")[3:5]), path.split("/")[5]
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        files = self.server.repos[name]["files"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            if line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return self.reply({"commitUrl": f"{address}/{name}/commit/{COMMIT}", "commitOid": COMMIT})


@pytest.fixture
def repos(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "right")
        yield server.repos
        server.shutdown()


def test_the_export_goes_up_whole_and_private_and_nothing_else_does(runs, command, repos):
    run = runs.train(as_test=True)
    written = {path.name: path.read_bytes() for path in run.model.iterdir()}
    (run.model / "secret.txt").write_text("mine")
    assert "me/tuned (private)" in command("export", run.path, "--to", "hub", "--repo", "tuned")
    assert repos == {"me/tuned": {"private": True, "files": written}} and b"library_name" in written["README.md"]
    flags = ["--prompt", "a cat", "--max-new-tokens", 5]  # as plain text, which only its record tells
    assert command("generate", "me/tuned", *flags) == command("generate", run.path, *flags)


def test_a_public_repository_must_be_asked_for_and_loses_its_stale_weights(runs, command, repos):
    repos["us/open"] = {"private": False, "files": {"adapter_config.json": b"{}", "LICENSE": b"a"}}
    flags = ["export", runs.baseline(lora_config=LORA).path, "--to", "hub", "--repo", "us/open"]
    assert "Add --merge" in command(*flags, status=2)  # its base model is a folder
    assert "exists, and is public" in command(*flags, "--merge", status=2) and len(repos["us/open"]["files"]) == 2
    assert "Add --overwrite to replace adapter_config.json" in command(*flags, "--merge", "--public", status=2)
    assert "(public)" in command(*flags, "--merge", "--public", "--overwrite")
    names = repos["us/open"]["files"].keys()
    assert {"model.safetensors", "README.md", "LICENSE"} <= names and "adapter_config.json" not in names


def test_only_the_model_at_the_top_is_replaced_and_named(runs, command, repos):
    theirs = {"README.md": b"# Mine", "onnx/model.safetensors": b"1", "vae.safetensors": b"2", "notes.txt": b"3"}
    stale = {"chat_template.jinja": b"old", "model-00001-of-00002.safetensors": b"old", "config.json": b"{}"}
    repos["me/a"] = {"private": True, "files": theirs | stale}
    model = tiny.save(runs.folder / "plain", chat_template=None)
    flags = ["export", runs.train(model_name=model, as_test=True).path, "--to", "hub", "--repo", "me/a"]
    assert "already holds a model" in command(*flags, status=2) and repos["me/a"]["files"] == theirs | stale

    output, files = command(*flags, "--overwrite"), repos["me/a"]["files"]
    assert "Replaced: config.json.\nRemoved: chat_template.jinja, model-00001-of-00002.safetensors." in output
    assert files.items() >= theirs.items() and b"library_name" in files["trainloop-card.md"]
    assert "chat_template.jinja" not in files and files["config.json"] != b"{}"


def test_our_own_card_is_replaced_until_someone_edits_it(runs, command, repos):
    flags = ["export", runs.baseline().path, "--to", "hub", "--repo", "me/a", "--overwrite"]
    command(*flags)
    assert "Replaced: README.md" in command(*flags)
    repos["me/a"]["files"]["README.md"] += b"\nUse it kindly.\n"
    assert "own README.md stays" in command(*flags) and repos["me/a"]["files"]["README.md"].endswith(b"kindly.\n")


@pytest.mark.parametrize("task", first_are_quick(1, ["classification", "reward"]))
def test_no_local_path_goes_up(runs, command, repos, task):
    run = set_up(runs, task, lora_config=LORA).baseline()
    command("export", run.path, "--to", "hub", "--repo", "me/a")
    folder = str(runs.baselines.parent).encode()
    assert [name for name, content in repos["me/a"]["files"].items() if folder in content] == []
    flags = ["--test-path", runs.common["test_path"]]
    found, expected = (json.loads(command("evaluate", model, *flags)) for model in ("me/a", run.path))
    assert found["eval_loss"] == expected["eval_loss"]


def test_a_system_prompt_is_not_published_in_silence(runs, command, repos, capsys):
    run = runs.train(chat=True, system_prompt="The code is 1234.", as_test=True)
    capsys.readouterr()
    assert cli.main(["export", str(run.path), "--to", "hub", "--repo", "me/a"]) == 0
    assert "system prompt is published with the model: 'The code is 1234.'" in capsys.readouterr().err


def test_a_refusal_names_the_fix(runs, command, repos, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong")
    flags = ["export", runs.baseline().path, "--to", "hub", "--repo"]
    assert "hf auth login" in command(*flags, "me/a", status=1) and not repos
    assert "owner/model" in command(*flags, "a/b/c", status=2)
