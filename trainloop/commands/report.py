"""`trainloop report`."""

from collections.abc import Sequence
from pathlib import Path

from trainloop.commands.folders import write_page
from trainloop.config.parser import Parser
from trainloop.errors import reading


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop report", "Rebuild a run's report.html, or compare several runs on one page.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders.")
    parser.add_argument("--output", help="The file to write. Default: RUN/report.html, or comparison.html for several.")
    given = parser.parse(argv)
    from trainloop.monitor.events import warn_of_missing_steps
    from trainloop.monitor.report import read_run, render_report

    folders = [Path(run).expanduser() for run in given["runs"]]
    target = Path(given.get("output") or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    with reading(" ".join(map(str, folders)), "A run's metrics.jsonl or summary.json has been edited or is damaged."):
        for folder in folders:
            run = read_run(folder)
            last_step = max(run.summary.get("steps", 0), run.last("step").get("step", 0))
            warn_of_missing_steps(folder / "metrics.jsonl", run.events, last_step)
        page = render_report(folders)
    write_page(target, page)
    print(target)
    return 0
