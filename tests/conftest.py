import functools
import gc
import logging
import os
import tempfile
from contextlib import closing

# Before any library reads them. Child processes inherit them.
os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or the other tests starve its workers
    "OMP_NUM_THREADS": "1",  # tiny models gain nothing from more
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TOKENIZERS_PARALLELISM": "false",
}
if not os.environ.get("TRAINLOOP_TEST_CUDA"):  # the tests compare bits, on CPUs
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
_cache = tempfile.TemporaryDirectory(prefix="trainloop-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache.name

gc.disable()  # until the libraries are imported

import pytest  # noqa: E402
import torch  # noqa: E402

from tests import tiny  # noqa: E402
from tests.ranks import Ranks  # noqa: E402
from tests.runs import Runs, write_rows  # noqa: E402
from tests.shortcuts import shortcuts  # noqa: E402
from trainloop import cli  # noqa: E402
from trainloop.compat import import_bitsandbytes_offline  # noqa: E402
from trainloop.models.fast import compiling  # noqa: E402
from trainloop.models.model import Model  # noqa: E402

import_bitsandbytes_offline()  # the tests' own uses of peft would import it too


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(config, items):
    """One worker takes all tests on two ranks, so that the ranks start only once. The other begins with Ray's."""
    items.sort(key=lambda item: item.path.name != "test_ray.py")
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if "two_ranks" in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group("two_ranks"))


def pytest_collection_finish():
    gc.freeze()  # each run collects garbage, and would walk through all the imported libraries to do it
    gc.enable()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """model_folder("gemma2", sliding_window=8) is the path of a tiny random model with its tokenizer."""
    folders = {}

    def make(family="llama", **overrides):
        key = repr((family, overrides))
        if key not in folders:
            folders[key] = tiny.save(tmp_path_factory.mktemp(family), family, **overrides)
        return folders[key]

    return make


@pytest.fixture(scope="session")
def data_files(tmp_path_factory):
    """11 training and 5 test rows, with very unequal label counts."""
    folder = tmp_path_factory.mktemp("data")
    return {
        "train_path": write_rows(folder / "train.jsonl", tiny.rows(11, seed=0)),
        "test_path": write_rows(folder / "test.jsonl", tiny.rows(5, seed=1)),
    }


@pytest.fixture(scope="session")
def baselines(tmp_path_factory):
    return tmp_path_factory.mktemp("baselines")


@pytest.fixture
def runs(tmp_path, model_folder, data_files, baselines):
    return Runs(tmp_path, {"model_name": model_folder(), **data_files}, baselines)


@pytest.fixture(autouse=True)
def take_shortcuts(request, monkeypatch):
    if not request.node.get_closest_marker("no_shortcuts"):
        with shortcuts():
            yield
        return
    remembered = Model.remembered

    def checking_anew(self, question, answer):  # the test may patch the code that is checked
        return answer() if question[0] == "self-check" else remembered(self, question, answer)

    monkeypatch.setattr(Model, "remembered", checking_anew)
    yield


@pytest.fixture
def traced(monkeypatch):
    """The compiler traces as ever, but runs its graphs as they are. Returns the list of those graphs."""
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs, options=None):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    monkeypatch.setattr(compiling, "_compiled", functools.cache(compiling._compiled.__wrapped__))
    torch.compiler.reset()
    return graphs


@pytest.fixture
def command(capsys):
    """Runs `trainloop WORDS...` in this process. Returns what it printed or, if it is to fail, its error."""

    def run(*words, status=0):
        capsys.readouterr()
        found = cli.main(list(map(str, words)))
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return run


@pytest.fixture(scope="session")
def two_ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


@pytest.fixture(autouse=True)
def log_to_stderr():
    from trainloop.monitor.progress import configure_logging

    configure_logging(is_main=True)
    yield
    logging.getLogger("trainloop").handlers.clear()
