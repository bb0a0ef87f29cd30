"""`trainloop report`."""

from collections.abc import Sequence
from pathlib import Path

from trainloop.config.parser import Parser
from trainloop.errors import UsageError, reading


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop report", "Rebuild a run's report.html, or compare several runs on one page.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders.")
    parser.add_argument("--output", help="The file to write. Default: RUN/report.html, or comparison.html for several.")
    given = parser.parse(argv)
    from trainloop.monitor.metrics import warn_of_missing_steps
    from trainloop.monitor.progress import configure_logging
    from trainloop.monitor.report import read_run, render_report

    configure_logging(is_main=True)
    folders = [Path(run).expanduser() for run in given["runs"]]
    target = Path(given.get("output") or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    if target.is_symlink() and not target.is_char_device() and not target.is_fifo():
        raise UsageError(f"{target} is a symbolic link, and trainloop writes through none. Choose another --output.")
    with reading(" ".join(map(str, folders)), "A run's metrics.jsonl or summary.json has been edited or is damaged."):
        for folder in folders:
            run = read_run(folder)
            last_step = max(run.summary.get("steps", 0), run.last("step").get("step", 0))
            warn_of_missing_steps(folder / "metrics.jsonl", run.events, last_step)
        page = render_report(folders)
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
    print(target)
    return 0
