"""What a new user does: install the package, and type the documented commands. These use a real model."""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.runs import PYTHON, ROOT, Output, command, environment, write_rows
from tests.tasks.rows import said
from trainloop.processes import free_port

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_runs_outside_the_checkout(runs, tmp_path, route):
    command(PYTHON, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    # The dependencies are borrowed; this project's own editable install is not, since .pth files do not nest.
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        command("git", "clone", ROOT, tmp_path / "clone")
        command(PYTHON, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")
        (source,) = (tmp_path / "dist").glob("*.whl")
    command(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", source, cwd=tmp_path, PYTHONPATH="")
    assert str(tmp_path) in command(
        python, "-c", "import trainloop; print(trainloop.__file__)", cwd=tmp_path, PYTHONPATH=""
    )
    settings = {"wheel": {"lora": True, "ds_config": "zero2"}, "git": {"lora_config": "qv_embeddings"}}[route]
    command(
        python.with_name("trainloop"), "finetune", *runs.flags(as_test=True, **settings), cwd=tmp_path, PYTHONPATH=""
    )
    assert runs["run"].summary["status"] == "completed" and (runs["run"].path / "report.html").exists()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_the_readmes_commands_run_as_written(tmp_path):
    orders = map(json.loads, (ROOT / "examples" / "orders_train.jsonl").read_text().splitlines()[:160])
    chats = [said("user", order["prompt"]) + said("assistant", order["completion"].strip()) for order in orders]
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    (block,) = re.findall(r"```bash\npip install .*?\n(.*?)```", Path(ROOT, "README.md").read_text(), re.DOTALL)
    output = command("bash", "-euc", block, cwd=tmp_path, timeout=580)
    assert Output(tmp_path / "runs" / "chat").summary["status"] == "completed"
    assert "better" in output and "Verified with Ollama" in output


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_the_guides_commands_run_as_written(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"```bash\n(.*?)```", Path(ROOT, "docs", "guide.md").read_text(), re.DOTALL)
    own = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": tmp_path / "models", "OLLAMA_NO_CLOUD": 1}
    server = subprocess.Popen(["ollama", "serve"], env=environment(HOME=tmp_path, **own), stderr=subprocess.DEVNULL)
    try:
        output = command("bash", "-euc", "\n".join(blocks), cwd=tmp_path, timeout=580, **own)
    finally:
        server.terminate()
        server.wait()
    assert Output(tmp_path / "runs" / "orders").summary["exact_match"] > 0.9
    for expected in ("better", "MOCHA | L | x2 | OUT", "Verified with Ollama: 8 of 8", "TEA | S | x3 | IN"):
        assert expected in output


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tasks/*.md")), ids=lambda page: page.stem)
def test_each_tasks_commands_run_as_written(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    first_block = re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)[0]
    command("bash", "-euc", first_block, cwd=tmp_path, timeout=580)
    statuses = [Output(file.parent).summary["status"] for file in tmp_path.glob("runs/*/summary.json")]
    assert statuses == ["completed"] * first_block.count("trainloop finetune")


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama; see docs/architecture.md")
def test_the_tools_page_goes_from_a_chat_log_to_a_call_from_ollama(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (block,) = re.findall(r"```bash\n(.*?)```", Path(ROOT, "docs", "tools.md").read_text(), re.DOTALL)
    output = command("bash", "-euc", block, cwd=tmp_path, timeout=1500)
    assert Output(tmp_path / "runs" / "calls").summary["tool_call_arguments"] > 0.8
    assert "← 125403" in output and "Verified with Ollama" in output and "returns our call, add(" in output


def test_the_python_pages_examples_run_as_written(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"```python\n(.*?)```", Path(ROOT, "docs", "python.md").read_text(), re.DOTALL)
    command(PYTHON, "-c", "\n".join(blocks[:2]), cwd=tmp_path, timeout=580)
    statuses = [Output(tmp_path / "runs" / name).summary["status"] for name in ("python", "objects")]
    assert statuses == ["completed", "early_stopped"]


@pytest.mark.parametrize("page", ["optimizers", "streaming", "sweeps"])
def test_a_pages_commands_run_as_written(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "\n".join(re.findall(r"```bash\n(.*?)```", Path(ROOT, "docs", f"{page}.md").read_text(), re.DOTALL))
    command("bash", "-euc", script, cwd=tmp_path, timeout=1500)
    statuses = [Output(file.parent).summary["status"] for file in tmp_path.glob("runs/*/summary.json")]
    assert statuses == ["completed"] * script.count("trainloop finetune")
