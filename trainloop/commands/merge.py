"""`trainloop merge`."""

from collections.abc import Sequence
from typing import Any

from trainloop.commands.folders import unused_folder
from trainloop.config.parser import Parser
from trainloop.errors import TrainingError, UsageError

PROBE = "The quick brown fox jumps over the lazy dog. What is 12 times 7? It is 84."
MAX_FP32_DRIFT = 1e-3  # relative to the largest logit


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop merge", "Fold a LoRA adapter into its base model, to get a standalone one.")
    parser.add_argument("model", metavar="ADAPTER", help="A run's output folder, or an adapter.")
    parser.add_argument("--output-dir", required=True, help="A new or empty folder.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="Of the result.")
    parser.add_argument("--model-name", help="The base model, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    options = vars(parser.get_defaults()) | parser.parse(argv)
    target = unused_folder(options["output_dir"])
    import torch

    from trainloop.checkpoint.atomic import publishing
    from trainloop.compat import without_importing_deepspeed
    from trainloop.export.exported import Export
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.models.loading import quiet_transformers
    from trainloop.models.quantisation import stays_quantised
    from trainloop.monitor.progress import configure_logging

    configure_logging(is_main=True)
    export = Export(options["model"], options["model_name"], options["trust_remote_code"])
    export.require_language_model("merge")
    if export.adapter is None:
        raise UsageError(f"{export.folder} holds no adapter, so there is nothing to merge.")
    if stays_quantised(export.source.config):
        raise UsageError(
            f"{export.base_name} is quantised, and would round the adapter away. "
            "Give the unquantised model as --model-name."
        )
    adapted, tokenizer = export.load(DeviceSetup())
    ids = torch.tensor([tokenizer.encode(PROBE) + sorted(tokenizer.added_tokens_decoder)[-4:]])
    ids = ids.clamp(max=adapted.config.get_text_config().vocab_size - 1)

    @torch.no_grad()
    def logits(model: Any) -> Any:
        return model(input_ids=ids).logits.float()

    before = logits(adapted)
    merged = _merged(adapted)
    drift = {"float32": float((logits(merged) - before).abs().max())}
    if not drift["float32"] <= MAX_FP32_DRIFT * max(float(before.abs().max()), 1):
        raise TrainingError(
            f"Merging changes the logits by {drift['float32']:.3g}, so nothing was written. Use the adapter as it is."
        )
    for parameter in merged.parameters():  # added in fp32 and cast once; buffers keep their precision
        parameter.data = parameter.data.to(getattr(torch, options["dtype"]))
    drift[options["dtype"]] = float((logits(merged) - before).abs().max())

    with publishing(target, then="run again") as draft, quiet_transformers(), without_importing_deepspeed():
        merged.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        export.describe_derived(draft, {"merge_drift": drift})
    changes = ", ".join(f"{size:.2g} in {name}" for name, size in drift.items())
    print(f"Wrote {target}. Largest change in a logit: {changes}.")
    if export.settings.get("load_in_4bit"):
        print("The adapter was trained on a 4-bit base and merged into the unquantised one. Evaluate the result.")
    return 0


def _merged(adapted: Any) -> Any:
    """A tied embedding and head come apart wherever the adapter changes them differently."""
    import torch
    from peft.tuners.lora import LoraLayer

    embedding, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer):
        plain_head = head.get_base_layer() if isinstance(head, LoraLayer) else head
        plain_head.weight = torch.nn.Parameter(plain_head.weight.detach().clone())
    merged = adapted.merge_and_unload()
    if not torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight):
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged
