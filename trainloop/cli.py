"""The `trainloop` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from trainloop import __version__
from trainloop.errors import UsageError, report, suggest
from trainloop.monitor.progress import configure_logging
from trainloop.parallel.environment import spin_briefly_if_busy

COMMANDS = {
    "check": ("trainloop.commands.check", "Show what a run would train on and need, without training."),
    "prepare": ("trainloop.commands.prepare", "Tokenise the data ahead of a run."),
    "finetune": ("trainloop.finetune", "Fine-tune a model."),
    "sweep": ("trainloop.commands.sweep", "Train several settings, and find the best."),
    "report": ("trainloop.commands.report", "Rebuild a run's report, or draw several runs' curves together."),
    "evaluate": ("trainloop.commands.evaluate", "Score a model on test rows."),
    "compare": ("trainloop.commands.compare", "Tell whether a run is better than its base model."),
    "generate": ("trainloop.commands.generate", "Answer a prompt or a file, or chat."),
    "predict": ("trainloop.commands.predict", "Label the rows of a file with a classifier."),
    "merge": ("trainloop.commands.merge", "Fold an adapter into a standalone model."),
    "export": ("trainloop.commands.export", "Ship a model to llama.cpp, Ollama or the hub."),
    "adapt": ("trainloop.commands.adapt", "Turn a document into an adapter, with a trained hypernetwork."),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(*(sys.argv[1:] if argv is None else argv))
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


def _dispatch(name: str = "--help", *flags: str) -> int:
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:10}{purpose}" for command, (_, purpose) in COMMANDS.items())
        print(f"usage: trainloop COMMAND [flags]\n\n{listing}\n\n`trainloop COMMAND --help` lists a command's flags.")
        return 0
    if name == "--version":
        print(f"trainloop {__version__}")
        return 0
    if name not in COMMANDS:
        raise UsageError(f"Unknown command {name}.{suggest(name, COMMANDS)} See trainloop --help.")
    spin_briefly_if_busy()
    configure_logging(is_main=True)  # ranks set it anew once they have joined
    return import_module(COMMANDS[name][0]).main(flags)


def run() -> None:
    try:
        status = main()
    except SystemExit as after_help:
        status = int(after_help.code or 0)
    import_module("trainloop.finetune").exit_with(status)
