"""`trainloop generate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainloop.config.config import check_encoding
from trainloop.config.parser import Parser
from trainloop.config.setting import flag
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.commands.prompter import Prompter

TRANSLATION_FORMATS = ("smugri_mt", "smugri_lid", "alpaca")


def make_parser() -> Parser:
    parser = Parser(
        "trainloop generate", "Answer a prompt, a file of them, or what you type, in the model's own format."
    )
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, a checkpoint, an adapter, or any model.")
    parser.add_argument("--prompt", help="One prompt. With neither this nor --file, an interactive session starts.")
    parser.add_argument("--image", nargs="+", type=str, help="Image files to show with the prompt, or the first one.")
    parser.add_argument("--file", help="Prompts, in any file that training reads. Answers are printed as JSON Lines.")
    parser.add_argument("--prompt-field", help="The file's column of prompts. Default: as in training.")
    parser.add_argument("--prompt-template", help="Build the prompt from columns. Default: as in training.")
    parser.add_argument("--sheet", help="The sheet of an .xlsx file.")
    parser.add_argument("--encoding", help="The encoding of a CSV, TSV or plain text file, such as cp1252.")
    parser.add_argument("--system", help="A system message, for a chat model. Default: training's --system-prompt.")
    parser.add_argument("--tools", nargs="+", type=str, help="Functions to show and to run, as file.py:function.")
    parser.add_argument("--environment", nargs="+", type=str, help="Play --row or --file in this file.py:Class.")
    parser.add_argument("--row", type=dict[str, Any], help="The columns for an environment's reset, as JSON.")
    parser.add_argument("--max-turns", type=int, default=10, help="The most answers to one prompt, with --tools.")
    parser.add_argument("--tool-timeout", type=float, default=60.0, help="Seconds after which a call counts as failed.")
    parser.add_argument("--chat-template-kwargs", type=dict[str, Any], help="Default: as in training.")
    parser.add_argument("--format", choices=["chat", "text"], help="Default: what the model was trained on.")
    parser.add_argument("--max-new-tokens", type=int, default=256, help="The longest answer.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token.")
    parser.add_argument("--num-beams", type=int, help="Default: as in a translation model's training, else 1.")
    parser.add_argument("--prompt-format", choices=TRANSLATION_FORMATS, help="Default: a translation model's own.")
    parser.add_argument("--src-lang", help="Translate from this language. Default: the row's, or the model's guess.")
    parser.add_argument("--tgt-lang", help="Translate into this language. Default: the row's.")
    parser.add_argument("--batch-size", type=int, default=8, help="Prompts answered at once.")
    parser.add_argument("--seed", type=int, default=42, help="For sampling, and for an environment's reset.")
    parser.add_argument("--model-name", help="An adapter's base model, if it has moved.")
    parser.add_argument("--load-in-4bit", type=bool | None, nargs="?", const=True, help="Default: as in training.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    return parser


def main(argv: Sequence[str]) -> int:
    options = make_parser().parse(argv)
    check_options(options)
    prompter: Any = open_prompter(options)
    if options["environment"]:
        prompter.play_rows()
    elif options["file"]:
        prompter.answer_file(options["file"])
    elif options["prompt"] is not None:
        prompter.answer_aloud(prompter.fill_template(options["prompt"]), [])
    else:
        prompter.converse()
    return 0


def check_options(options: dict[str, Any]) -> None:
    for first, second in [("prompt", "file"), ("image", "file"), ("prompt_field", "prompt_template"), ("row", "file")]:
        if options[first] is not None and options[second]:
            raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one of them.")
    if options["row"] is not None and not options["environment"]:
        raise UsageError("--row is for an --environment. Add one, or give a --prompt.")
    if options["encoding"]:
        check_encoding(options["encoding"])
    for name in ("max_new_tokens", "batch_size", "max_turns", "tool_timeout", "num_beams"):
        if options[name] is not None and not options[name] > 0:
            raise UsageError(f"{flag(name)} must be above 0.")
    if options["temperature"] != 0 and not options["temperature"] >= 1e-6:
        raise UsageError("--temperature must be 0 or at least 1e-6.")
    if abs(options["seed"]) >= 2**63:
        raise UsageError("--seed must be below 2**63.")


def open_prompter(options: dict[str, Any], any_base: bool = True) -> "Prompter":
    from trainloop.commands.agent import Agent, Player
    from trainloop.commands.prompter import Prompter
    from trainloop.commands.translator import Translator
    from trainloop.tasks.snapshots import open_model

    export = open_model(options["model"], options["model_name"], options["trust_remote_code"], any_base=any_base)
    export.require_language_model("generate")
    options["prompt_format"] = options["prompt_format"] or export.settings.get("prompt_format")
    if options["src_lang"] or options["tgt_lang"]:
        if options["prompt_format"] not in ("smugri_mt", "smugri_lid"):
            raise UsageError("--src-lang and --tgt-lang need a model from --task translation, with the marker format.")
        options["prompt_format"] = "smugri_mt"
    if options["environment"]:
        return Player(export, options)
    if options["tools"] or (export.record.get("uses_tools") and options["format"] != "text"):
        return Agent(export, options)
    if options["prompt_format"] in TRANSLATION_FORMATS:
        return Translator(export, options)
    return Prompter(export, options)
