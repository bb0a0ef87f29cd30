"""`trainloop merge`."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop.checkpoint.atomic import explaining_write_errors
from trainloop.commands.folders import ResultFolder, add_folder_flags, result_folder
from trainloop.config.parser import Parser
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.export.exported import Export


def add_base_flags(parser: Parser) -> None:
    parser.add_argument("--model-name", help="The base model, if it has moved.")
    parser.add_argument(
        "--allow-other-base", action="store_true", help="Go on if it has other weights than in training."
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop merge", "Fold a LoRA adapter into its base model, to get a standalone one.")
    parser.add_argument("model", metavar="ADAPTER", help="A run's output folder, a checkpoint or an adapter.")
    add_folder_flags(parser, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Of the result.")
    add_base_flags(parser)
    options = vars(parser.get_defaults()) | parser.parse(argv)
    with result_folder(options["output_dir"], "merge", options["overwrite"]) as target:
        _merge(target, options)
    return 0


def _merge(target: ResultFolder, options: dict[str, Any]) -> None:
    from trainloop.export.merging import merge
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks.snapshots import open_model

    configure_logging(is_main=True)
    target.refuse_to_replace(["config.json", "model.safetensors", "tokenizer_config.json", "README.md"])
    export = open_model(
        options["model"], options["model_name"], options["trust_remote_code"], any_base=options["allow_other_base"]
    )
    target.refuse_as_input(export.folder, export.base_name, options["model_name"] or export.base_name)
    if export.is_classifier and export.checkpoint:  # opening it has made a whole model already
        _publish(target, export, partial(shutil.copytree, export.folder, dirs_exist_ok=True))
        print(f"Wrote {target.path}.")
        return
    export.require_language_model("merge")
    if export.adapter is None and export.checkpoint is None:
        raise UsageError(f"{export.folder} holds no adapter, so there is nothing to merge.")
    merged = merge(export, options["dtype"])
    _publish(target, export, merged.save)
    changes = ", ".join(f"{size:.2g} in {name}" for name, size in merged.drift.items())
    print(f"Wrote {target.path}. Largest change in a logit: {changes}.")
    if export.settings.get("load_in_4bit"):
        print("The adapter was trained on a 4-bit base and merged into the unquantised one. Evaluate the result.")


def _publish(target: ResultFolder, export: "Export", write: Callable[[Path], object]) -> None:
    from trainloop.export.history import forget_history, write_history

    with target.publishing() as draft:
        write(draft)
        forget_history(target.path)  # that of an earlier result
    if export.record:
        with explaining_write_errors(target.path, then="run again"):
            write_history(export.history, export.start_paths, target.path)
