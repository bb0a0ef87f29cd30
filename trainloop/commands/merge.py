"""`trainloop merge`."""

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainloop.commands.folders import ResultFolder, add_folder_flags, result_folder
from trainloop.config.parser import Parser
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.exports.exported import Export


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
    options = parser.parse(argv)
    with result_folder(options["output_dir"], "merge", options["overwrite"]) as target:
        _merge(target, options)
    return 0


def open_export(options: dict[str, Any]) -> "Export":
    """The command's model, on the base that `add_base_flags` describes."""
    from trainloop.tasks.snapshots import open_model

    return open_model(
        options["model"], options["model_name"], options["trust_remote_code"], any_base=options["allow_other_base"]
    )


def _merge(target: ResultFolder, options: dict[str, Any]) -> None:
    from trainloop.exports.merging import merge

    target.refuse_to_replace(["config.json", "model.safetensors", "tokenizer_config.json", "README.md"])
    export = open_export(options)
    for model in (export.folder, export.base_name, options["model_name"] or export.base_name):
        target.refuse_as_input("its own input,", model)
    if export.is_classifier and export.checkpoint:  # opening it has made a whole model already
        with target.publishing() as draft:
            shutil.copytree(export.folder, draft, dirs_exist_ok=True)
            export.copy_history(draft)
        print(f"Wrote {target.path}.")
        return
    export.require_language_model("merge")
    if export.adapter is None and export.checkpoint is None:
        raise UsageError(f"{export.folder} holds no adapter, so there is nothing to merge.")
    merged = merge(export, options["dtype"])
    with target.publishing() as draft:
        merged.save(draft)
        export.copy_history(draft)
    changes = ", ".join(f"{size:.2g} in {name}" for name, size in merged.drift.items())
    print(f"Wrote {target.path}. Largest change in a logit: {changes}.")
    if export.settings.get("load_in_4bit"):
        print("The adapter was trained on a 4-bit base and merged into the unquantised one. Evaluate the result.")
