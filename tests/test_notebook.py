"""The notebook in examples/, in a real kernel and on the real model."""

import nbclient
import nbformat
import pytest

from tests.runs import ROOT, environment


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_notebook_runs_and_its_model_learns(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tickets.ipynb", as_version=4)
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.execute(env=environment())
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.data for output in outputs if output.output_type == "execute_result"]
    _, check, curves, history, comparison, answer, more_curves, second_answer = shown
    assert "[[" in check["text/plain"] and "<table" in history["text/html"]
    assert "<polyline" in curves["text/html"] and "<polyline" in more_curves["text/html"]
    assert "better" in comparison["text/plain"]
    assert answer["text/plain"] == "'MOCHA | L | x2 | OUT'"
    assert second_answer["text/plain"] == "'LEMONADE | S | x3 | IN'"
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    assert "Warning:" not in "".join(output.get("text", "") for output in outputs)
