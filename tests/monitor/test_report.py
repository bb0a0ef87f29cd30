"""The report, in a real browser."""

import json
import os
import re
import shutil
from html.parser import HTMLParser

import pytest

from tests import tool_chats
from tests.runs import command
from tests.tasks.rows import set_up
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


def in_browser(path, profile, *further):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    return Page(command(CHROMIUM, *flags.split(), offline, *further, f"--user-data-dir={profile}", path.as_uri()))


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
def test_the_report_draws_offline_and_users_text_stays_text(runs, tmp_path):
    path = runs.file("test.jsonl", [{"prompt": MARKUP, "completion": MARKUP}])
    name = "<i onclick=x>first"
    first, second = runs.train(name, test_path=path, num_samples=1, max_new_tokens=2), runs.train("second", lr=0.01)
    page = in_browser(first.path / "report.html", tmp_path / "profile")
    assert page.count("js-plotly-plot") == 6 and page.count("scatter") == 6
    assert page.texts.count(MARKUP) == 2 and "ran" not in page.texts
    assert not {"img", "b", "i"} & {tag for tag, _ in page.tags}

    assert cli.main(["report", str(first.path), str(second.path), "--output", str(tmp_path / "both.html")]) == 0
    with (tmp_path / "both.html").open("a") as file:
        file.write(COUNT_LEGENDS_OVER_CURVES)
    page = in_browser(tmp_path / "both.html", tmp_path / "profile")
    assert page.count("scatter") == 12 and f"{name} training" in page.texts and page.count("differs") == 13
    assert page.attribute("data-covered") == "0 of 6"


# Headless Chromium has no window as narrow as a phone's, so the page is measured in a frame.
MEASURE = """<script>
const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
while (walker.nextNode()) {
  for (const word of walker.currentNode.data.matchAll(/[\\w.,+]{2,25}/g)) {
    range.setStart(walker.currentNode, word.index), range.setEnd(walker.currentNode, word.index + word[0].length);
    if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
  }
}
const sortedBy = [...document.querySelectorAll(".sorts")].map((heading) => {
  heading.click();
  return [...heading.closest("table").tBodies[0].rows].map(row => +row.cells[heading.cellIndex].dataset.value);
});
const ranges = [...document.querySelectorAll(".js-plotly-plot")].map(
  plot => [plot.previousElementSibling.textContent, plot.layout.yaxis.range]);
parent.postMessage(JSON.stringify({
  broken, sortedBy, ranges: Object.fromEntries(ranges), background: getComputedStyle(document.body).backgroundColor,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
}), "*");
</script>"""
FRAME = """<body><script>onmessage = event => document.body.dataset.found = event.data</script>
<iframe src="measured.html" style="width: {}px; height: 900px; border: 0"></iframe>"""


def measured(page, width, folder):
    (folder / "measured.html").write_text(page.read_text() + MEASURE)
    (folder / "frame.html").write_text(FRAME.format(width))
    frame = in_browser(folder / "frame.html", folder / "profile", "--virtual-time-budget=5000")
    found = json.loads(frame.attribute("data-found"))
    assert (found["broken"], found["overflow"], found["background"]) == ([], 0, "rgb(255, 255, 255)")
    return found


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
@pytest.mark.parametrize("width", [1280, 390])
def test_the_pages_fit_a_desk_and_a_phone(runs, tmp_path, width):
    runs.common |= {"metrics": ["f1"], "num_samples": 2, "max_new_tokens": 4}
    assert cli.main(["sweep", *runs.flags("sweep"), "--vary", "lr=1e-3,1e-2"]) == 0
    sweep = runs["sweep"].path
    assert measured(sweep / "report.html", width, tmp_path)["ranges"]["F1"] == [0, 1]
    opening = (sweep / "report.html").read_text().partition("The trials")[0]
    assert re.search(r"class=.better.*lr=0.01.*lr=0.001.* to .*The best is lr=0.01", opening, re.DOTALL)

    flags = ["--slice-by", "prompt", "--output", str(tmp_path / "compare.html")]
    assert cli.main(["compare", str(sweep / "best"), *flags]) == 0
    measured(tmp_path / "compare.html", width, tmp_path)
    assert 'class="warning">"Too few' not in (tmp_path / "compare.html").read_text()

    set_up(runs, "grpo", reward=["pattern:a", "pattern:e"], metrics=None, max_steps=4)
    run = runs.train()
    found = measured(run.path / "report.html", width, tmp_path)
    assert len(found["sortedBy"]) == 5 and set(found["sortedBy"][0]) == {1, 2, 3, 4}
    assert all(values == sorted(values, reverse=True) and len(set(values)) > 1 for values in found["sortedBy"])
    assert found["ranges"]["Share of answers cut off"] == [0, 1]


def test_a_sample_of_a_chat_with_tools_shows_the_call(runs, baselines):
    path = runs.file("calls.jsonl", tool_chats.CLEAR[:1])
    settings = {"train_path": path, "test_path": path, "lr": 1e-9, "num_samples": 1, "ctx_len": 0}
    (sample,) = runs.train(model_name=str(tool_chats.taught(baselines).model), **settings).events("samples")[-1][
        "generations"
    ]
    assert sample["generated"] == sample["reference"] == '→ look(at="cat")'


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
    assert f"Tenth try: {warning}" in page and "That is overfitting" in page and warning in capsys.readouterr().err
    assert "overfitting" not in (runs.train("short", eval_steps=1).path / "report.html").read_text()


def test_a_run_that_ends_far_above_its_start_says_so(runs, capsys):
    run = runs.train(lr=3.0, max_steps=8, test_path=None)
    warning = run.summary["warning"]
    assert f"began at {run.column('train_loss_batch')[0]:.4g} and ends far above" in warning
    assert warning in capsys.readouterr().err and warning in (run.path / "report.html").read_text()
    assert "warning" not in runs.train("idle", lr=1e-9, max_steps=8, test_path=None).summary
