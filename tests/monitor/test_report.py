"""The report, in a real browser."""

import os
import shutil
from html.parser import HTMLParser

import pytest

from tests.runs import command
from trainloop import cli

pytestmark = pytest.mark.no_shortcuts

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><b>{{ 7 * 7 }}"
COUNT_LEGENDS_OVER_CURVES = """<script>
const plots = [...document.querySelectorAll(".js-plotly-plot")];
const box = (plot, part) => plot.querySelector(part).getBoundingClientRect();
const covered = plots.filter(plot => box(plot, ".legend").bottom > box(plot, ".nsewdrag").top + 1);
document.body.dataset.covered = `${covered.length} of ${plots.length}`;
</script>"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] not in ("script", "style"):
            self.texts.append(data)

    def attribute(self, name):
        return next(attributes[name] for _, attributes in self.tags if name in attributes)

    def count(self, css_class):
        return sum(css_class in (attributes.get("class") or "").split() for _, attributes in self.tags)


def in_browser(path, profile):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    return Page(command(CHROMIUM, *flags.split(), offline, f"--user-data-dir={profile}", path.as_uri()))


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
def test_the_report_draws_offline_and_users_text_stays_text(runs, tmp_path):
    path = runs.file("test.jsonl", [{"prompt": MARKUP, "completion": MARKUP}])
    name = "<i onclick=x>first"
    first, second = runs.train(name, test_path=path, num_samples=1, max_new_tokens=2), runs.train("second", lr=0.01)
    page = in_browser(first.path / "report.html", tmp_path / "profile")
    assert page.count("js-plotly-plot") == 5 and page.count("scatter") == 6
    assert page.texts.count(MARKUP) == 2 and "ran" not in page.texts
    assert not {"img", "b", "i"} & {tag for tag, _ in page.tags}

    assert cli.main(["report", str(first.path), str(second.path), "--output", str(tmp_path / "both.html")]) == 0
    with (tmp_path / "both.html").open("a") as file:
        file.write(COUNT_LEGENDS_OVER_CURVES)
    page = in_browser(tmp_path / "both.html", tmp_path / "profile")
    assert page.count("scatter") == 12 and f"{name} training" in page.texts and page.count("differs") == 13
    assert page.attribute("data-covered") == "0 of 5"


def test_the_report_is_there_during_the_run_and_can_be_rebuilt(runs):
    from tests.faults import injected

    with injected("error", [3]), pytest.raises(RuntimeError):
        runs.train(eval_steps=2)
    report = runs["run"].path / "report.html"
    written = report.read_text()
    assert "Worst test rows of run at step 2" in written and "failed" in Page(written).texts
    report.unlink()
    assert cli.main(["report", str(runs["run"].path)]) == 0 and report.read_text() == written


@pytest.mark.slow
def test_a_test_loss_that_turns_up_is_pointed_out_and_the_run_has_its_name(runs, capsys):
    settings = {"lr": 0.02, "max_steps": 30, "eval_steps": 3, "num_checkpoints_to_keep": 1, "run_name": "Tenth try"}
    settings |= {"global_batch_size": 11, "lr_scheduler": "constant"}
    run = runs.train(**settings)
    losses = dict(zip(run.column("step", "eval"), run.column("eval_loss", "eval"), strict=True))
    warning = f"The test loss was lowest at update {min(losses, key=losses.get)}, and has risen"
    page = (run.path / "report.html").read_text()
    assert f"Tenth try: {warning}" in page and warning in capsys.readouterr().err
    assert "has risen" not in (runs.train("short", eval_steps=1).path / "report.html").read_text()


def test_a_run_that_ends_far_above_its_start_says_so(runs, capsys):
    run = runs.train(lr=3.0, max_steps=8, test_path=None)
    warning = run.summary["warning"]
    assert f"began at {run.column('train_loss_batch')[0]:.4g} and ends far above" in warning
    assert warning in capsys.readouterr().err and warning in (run.path / "report.html").read_text()
    assert "warning" not in runs.train("idle", lr=1e-9, max_steps=8, test_path=None).summary
