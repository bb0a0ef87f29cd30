"""`trainloop adapt`."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainloop.commands.folders import ResultFolder, add_folder_flags, result_folder
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import CHAT_SETTINGS
from trainloop.config.parser import Parser
from trainloop.errors import UsageError


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop adapt", "Have a trained hypernetwork turn a document into an ordinary peft adapter.")
    parser.add_argument("model", metavar="HYPERNETWORK", help="The output folder of a --task context-to-lora run.")
    parser.add_argument("--document", required=True, help="A text file.")
    add_folder_flags(parser, required=True)
    parser.add_argument("--model-name", help="The base model, if it has moved.")
    parser.add_argument("--encoder-model", help="A separate encoder, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the models.")
    options = parser.parse(argv)
    with result_folder(options["output_dir"], "adapt", options["overwrite"]) as target:
        _adapt(_read_document(options["document"]), target, options)
    print(f"Wrote {target.path}. Ask it with: trainloop generate {target.path} --prompt QUESTION")
    return 0


def _adapt(document: str, target: ResultFolder, options: dict[str, Any]) -> None:
    import peft
    import torch
    from safetensors.torch import save_file

    from trainloop.exports.exported import Export
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.models.loading import Source
    from trainloop.models.lora.saved import WEIGHTS
    from trainloop.models.saving import save_tokenizer
    from trainloop.tasks.context.generator import AdapterGenerator, SavedHypernetwork
    from trainloop.tasks.context.hypernetwork import lora_scale

    saved = SavedHypernetwork(options["model"])
    export = Export(options["model"], options["model_name"], False)
    source = Source(saved.base_model(options["model_name"]), options["trust_remote_code"], revision=export.revision)
    settings = {name: options[name] for name in ("encoder_model", "trust_remote_code")}
    settings |= {"task": "context-to-lora", "model_name": source.name, "init_hypernetwork": saved.folder}
    config = config_from_dict(settings | {"revision": source.revision}, required=())
    generator = AdapterGenerator(config, source.skeleton())
    ids = generator.encoder.tokenise(document)
    limit = min(generator.encoder.max_tokens, export.settings.get("ctx_len") or generator.encoder.max_tokens)
    if len(ids) > limit:
        raise UsageError(
            f"The document has {len(ids)} tokens, and this hypernetwork reads at most {limit}. Shorten it."
        )
    generator.load(DeviceSetup())
    targets = generator.targets
    with torch.no_grad():
        factors = targets.by_module(generator.eval().network.with_shared(generator([ids])))

    weights = {}
    for name, (a, b) in factors.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = a.clone()
        weights[f"base_model.model.{name}.lora_B.weight"] = b.T.contiguous()
    rank = 2 * targets.rank  # the generated and the shared adapter, stacked; peft divides alpha by it
    lora = {
        "r": rank,
        "lora_alpha": lora_scale(targets.rank) * rank,
        "target_modules": targets.options["target_modules"],
    }
    with target.publishing() as draft:
        save_tokenizer(source.tokenizer(saved.folder), draft)
        shutil.copy(saved.folder / "generation_config.json", draft)
        save_file(weights, draft / WEIGHTS)
        peft.LoraConfig(
            **lora,
            fan_in_fan_out=targets.transposed,
            task_type="CAUSAL_LM",
            base_model_name_or_path=source.name,
            revision=source.revision,
        ).save_pretrained(draft)
        chat_settings = {name: export.settings.get(name) for name in (*CHAT_SETTINGS, "chat_date")}
        changes = {"settings": {"lora_config": lora} | chat_settings, "results": {}}
        export.describe_derived(draft, changes | {"base_fingerprint": saved.fingerprints["base model"]})


def _read_document(name: str) -> str:
    from trainloop.data.io.files import read_lines
    from trainloop.data.rows import MAX_ROW_CHARACTERS, too_long

    path, text = Path(name).expanduser(), ""
    try:
        for line in read_lines(path):
            text += line
            if len(text) > MAX_ROW_CHARACTERS:
                raise too_long(path, 1)
    except OSError as error:
        raise UsageError(f"Cannot read --document {name}: {error}") from None
    if not text.strip():
        raise UsageError(f"--document {name} is empty.")
    return text
