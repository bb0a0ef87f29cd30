"""`trainloop merge`."""

import shutil
from collections.abc import Sequence

from trainloop.commands.folders import unused_folder
from trainloop.config.parser import Parser
from trainloop.errors import UsageError


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop merge", "Fold a LoRA adapter into its base model, to get a standalone one.")
    parser.add_argument("model", metavar="ADAPTER", help="A run's output folder, a checkpoint or an adapter.")
    parser.add_argument("--output-dir", required=True, help="A new or empty folder.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Of the result.")
    parser.add_argument("--model-name", help="The base model, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    options = vars(parser.get_defaults()) | parser.parse(argv)
    target = unused_folder(options["output_dir"])
    from trainloop.checkpoint.atomic import publishing
    from trainloop.export.merging import merge
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks.snapshots import open_model

    configure_logging(is_main=True)
    export = open_model(options["model"], options["model_name"], options["trust_remote_code"])
    if export.is_classifier and export.checkpoint:  # opening it has made a whole model already
        with publishing(target, then="run again") as draft:
            shutil.copytree(export.folder, draft, dirs_exist_ok=True)
        print(f"Wrote {target}.")
        return 0
    export.require_language_model("merge")
    if export.adapter is None and export.checkpoint is None:
        raise UsageError(f"{export.folder} holds no adapter, so there is nothing to merge.")
    merged = merge(export, options["dtype"])
    with publishing(target, then="run again") as draft:
        merged.save(draft)
    changes = ", ".join(f"{size:.2g} in {name}" for name, size in merged.drift.items())
    print(f"Wrote {target}. Largest change in a logit: {changes}.")
    if export.settings.get("load_in_4bit"):
        print("The adapter was trained on a 4-bit base and merged into the unquantised one. Evaluate the result.")
    return 0
