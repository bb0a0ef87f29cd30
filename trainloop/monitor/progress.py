"""What the user sees while a run goes on: the log, a progress bar and the closing summary."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

from trainloop.monitor.events import SAMPLING_LABELS, TIME_LABELS

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15
_collected: list[list[str]] = []  # it has an entry while warnings are being collected


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _collected:
            if record.levelno >= logging.WARNING:
                _collected[-1].append(record.getMessage())
            return
        with suppress(OSError):  # a reader that has gone, such as `head`, must not end the training
            if record.levelno >= logging.WARNING:
                tqdm.write(f"trainloop: warning: {record.getMessage()}", file=sys.stderr)
            else:
                tqdm.write(f"trainloop: {record.getMessage()}", file=terminal() or sys.stderr)


def configure_logging(is_main: bool) -> None:
    root = logging.getLogger("trainloop")
    root.setLevel(logging.INFO if is_main else logging.ERROR)
    root.handlers = [_AboveTheBar()]
    root.propagate = False


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Inside, neither the log nor a bar is shown. The caller shows the warnings, unless an error ends the block."""
    warnings: list[str] = []
    _collected.append(warnings)
    try:
        yield warnings
    except Exception:
        for warning in dict.fromkeys(warnings):
            tqdm.write(f"trainloop: warning: {warning}", file=sys.stderr)
        raise
    finally:
        _collected.pop()


def terminal() -> Any:
    """Where a live bar can be drawn, if anywhere. `accelerate launch` pipes stderr, but leaves stdout alone."""
    if _collected:
        return None
    if "ipykernel" in sys.modules:
        return sys.stderr
    return next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)


class Progress:
    """A live bar in a terminal; in a log file, a plain line now and then."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self.first_step, self.total_steps = first_step, total_steps
        self.bar = None
        if terminal():
            layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
            self.bar = tqdm(total=total_steps, initial=first_step, bar_format=layout, file=terminal())
        self.started, self.last_line = time.monotonic(), -float("inf")
        self.time_left = ""  # as of the last update, at the pace so far. The report shows it too.

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "step":
            self._show_step(event)
        elif event["event"] == "eval":
            logger.info("Evaluation at step %d: %s.", event["step"], _numbers(event, without=("step", "epoch")))
        elif event["event"] == "samples":
            for sample in event["generations"]:
                logger.info("Sample: %r -> %r", sample["prompt"][-120:], sample["generated"])
        elif event["event"] == "save":
            logger.info("Saved step %d in %.2f s.", event["step"], event["save_time"])

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _show_step(self, event: dict[str, Any]) -> None:
        step, now = event["step"], time.monotonic()
        seconds_left = (now - self.started) / (step - self.first_step) * (self.total_steps - step)
        self.time_left = f"{tqdm.format_interval(seconds_left)} left"
        notes = [self.time_left]
        for name, value in event.items():
            if name == "reward" or (name.startswith("reward_") and name not in SAMPLING_LABELS):
                notes.append(f"{name.removeprefix('reward_')} {value:.3f}")
        if "train_loss_batch" in event:
            notes.append(f"loss {event['train_loss_batch']:.4f}, {event['tokens'] / event['step_time']:,.0f} tokens/s")
        if self.bar is not None:
            self.bar.set_postfix_str(", ".join(notes), refresh=False)
            self.bar.update()
        elif now - self.last_line >= SECONDS_BETWEEN_LINES or step == self.total_steps:
            self.last_line = now
            elapsed = tqdm.format_interval(now - self.started)
            logger.info("step %d/%d [%s, %s]", step, self.total_steps, elapsed, ", ".join(notes))


def log_summary(summary: dict[str, Any], further_sections: dict[str, dict[str, Any]]) -> None:
    for title, values in further_sections.items():
        logger.info("%s: %s.", title, _numbers(values, without=()))
    if general := summary.get("general_text"):
        before, after = general["loss_before"], general["loss_after"]
        logger.info("The loss on general text went from %.3f to %.3f.", before, after)
    ending = f"{summary['status'].replace('_', ' ').capitalize()} after {summary['steps']} updates"
    if "train_time" not in summary:  # its task records no measurements
        logger.info("%s.", ending)
        return
    seconds = {label: summary[name] for name, label in (SAMPLING_LABELS | TIME_LABELS).items() if name in summary}
    total = sum(seconds.values()) or 1.0
    shares = ", ".join(f"{label} {spent:.1f} s ({spent / total:.0%})" for label, spent in seconds.items())
    logger.info("Time: %s.", shares)
    for operator in summary.get("costliest_operators", []):
        logger.info("%5.1f%% %8.3f s  %s", 100 * operator["share"], operator["seconds"], operator["name"])
    logger.info(
        "%s, at %s tokens/s and a peak of %.2f GB.",
        ending,
        f"{summary['tokens_per_second']:,.0f}",
        summary["peak_memory_bytes"] / 1e9,
    )


def _numbers(event: dict[str, Any], without: tuple[str, ...]) -> str:
    shown = {name: value for name, value in event.items() if isinstance(value, int | float) and name not in without}
    return ", ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.5g}" for name, value in shown.items()
    )
