"""A tracker gets the run as it really went, and never ends it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.faults import injected
from tests.runs import assert_same_run
from trainloop.monitor import trackers


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    yield mlflow
    mlflow.set_tracking_uri(None)


def logged_runs(mlflow):
    return mlflow.search_runs(experiment_names=["trainloop"], output_format="list")


def wandb_records(run):
    """Of each start, from the file that an offline run leaves to be uploaded."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        content, place, payload = file.read_bytes(), 7, b""
        while place + 7 <= len(content):  # LevelDB's log: a checksum, a length and a kind, in blocks of 32 KiB
            size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
            payload += content[place + 7 : place + 7 + size]
            place += 7 + size
            place += -place % 2**15 if -place % 2**15 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(payload)
                payload = b""


@pytest.mark.slow
def test_a_resume_continues_the_same_run_at_each_tracker(runs, mlflow):
    settings = {"report_to": ["wandb", "mlflow"], "max_steps": 4}

    def wandb_ids():
        return {record.run.run_id for record in wandb_records(runs["run"]) if record.HasField("run")}

    with injected("stop", [2]):
        runs.train(**settings)
    assert logged_runs(mlflow)[0].info.status == "KILLED"
    runs.train(resume=True, **settings)
    (logged,) = logged_runs(mlflow)
    history = mlflow.MlflowClient().get_metric_history(logged.info.run_id, "train/train_loss_batch")
    assert [point.value for point in sorted(history, key=lambda p: p.step)] == runs["run"].column("train_loss_batch")
    assert len(wandb_ids()) == 1 and logged.info.status == "FINISHED"

    mlflow.delete_run(logged.info.run_id)
    assert runs.train(resume=True, **settings | {"max_steps": 5}).summary["steps"] == 5
    runs.train(overwrite=True, **settings)
    assert len(logged_runs(mlflow)) == len(wandb_ids()) == 2


@pytest.mark.slow
def test_a_crash_is_closed_as_one_and_the_repeated_updates_are_logged(runs, mlflow):
    settings = {"report_to": ["wandb", "mlflow"], "save_steps": 1, "max_steps": 3}
    with injected("error", [3]), pytest.raises(RuntimeError):
        runs.train(**settings)
    assert logged_runs(mlflow)[0].info.status == "FAILED"
    (runs["run"].path / "checkpoints" / "step-000002" / "manifest.json").unlink()
    records = list(wandb_records(runs.train(resume=True, **settings)))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    rows = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    assert [json.loads(row["step"]) for row in rows if "train/grad_norm" in row] == [1, 2, 2, 3]
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "step" for record in records)


class Unavailable(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(503)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_server_that_is_down_costs_a_warning(runs, mlflow, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with ThreadingHTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever).start()
        mlflow.set_tracking_uri(f"http://127.0.0.1:{server.server_port}")
        run = runs.train(report_to="mlflow")
        server.shutdown()
    assert capsys.readouterr().err.count("--report-to mlflow has failed") == 1
    assert_same_run(run, runs.baseline(), tolerance=0)


def test_a_tracker_that_hangs_holds_up_no_update(runs, monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.1)
    monkeypatch.setattr(trackers, "SECONDS_TO_START", 0.1)
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: released.wait())
    assert runs.train(report_to="tensorboard").summary["status"] == "completed"
    released.set()
    assert "tensorboard may lack some of this run" in capsys.readouterr().err
