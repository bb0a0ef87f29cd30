"""Writes llama.cpp's format: a model's sizes and weights, its tokenizer, its chat template and its stop tokens."""

import copy
import dataclasses
import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trainloop.checkpoint.atomic import ASIDE
from trainloop.errors import TrainingError, UsageError
from trainloop.exports.exported import Export
from trainloop.exports.merging import Standalone
from trainloop.exports.serving.known_tools import known_tools_in_jinja
from trainloop.exports.serving.prompting import Prompting
from trainloop.models.loading import Source

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,  # SmolLM and SmolLM2 too
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
# There llama.cpp rotates neighbouring dimensions of a head. transformers pairs its two halves.
_ROTATE_NEIGHBOURS = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.SMOLLM3)
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# The file holds these, or its tensors or its context length follow from them.
_WRITTEN = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act", "tie_word_embeddings"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "rope_parameters"),
)
_ONLY_FOR_LLAMA = ("attention_bias", "mlp_bias")
_CHANGE_NO_ANSWER = ("initializer_range", "attention_dropout", "use_cache", "pretraining_tp")
_WRITTEN_OF_ROPE = (
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
)

Rules = dict[str, Any]  # the content of tokenizer.json

# llama.cpp reads no rules for splitting text into words. It has its own, by name. These parts of a pattern tell which.
_SPLITTERS = {
    "tekken": (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*", r"|\p{N}|"),
    "llama-bpe": (r"(?i:'s|'t|'re", r"]?\p{L}+|\p{N}{1,3}|"),
    "qwen2": (r"(?i:'s|'t|'re", r"]?\p{L}+|\p{N}|"),
}

SENTENCEPIECE = "tokenizer.model"
_WRITTEN_ANEW = ("GGUF.", gguf.Keys.General.ARCHITECTURE, gguf.Keys.Tokenizer.CHAT_TEMPLATE)


def unsupported_model(config: Any) -> str | None:
    """What about this model cannot be converted here."""
    if config.model_type not in ARCHITECTURES:
        return f"models of the type {config.model_type}"
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act}"
    if config.rope_parameters["rope_type"] not in _ROPE_TYPES:
        return f"{config.rope_parameters['rope_type']} rotary embeddings"
    return None


def write_gguf(model: Any, prompting: Prompting, name: str, path: Path) -> None:
    """Matrices are rounded to fp16."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=False)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _write_sizes(writer, config)
    _write_rope(writer, model)
    _write_vocabulary(writer, prompting, config.vocab_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for own_name, parameter in model.named_parameters():  # a tied head is left out, and llama.cpp then ties it
        tensor, layer = parameter.detach(), own_name.split(".")[-2]
        if architecture in _ROTATE_NEIGHBOURS and layer in heads:
            tensor = _with_halves_interleaved(tensor, heads[layer])
        if tensor.dim() > 1 and tensor.abs().max() < torch.finfo(torch.float16).max:
            tensor = tensor.half()
        writer.add_tensor(names.get_name(own_name, try_suffixes=(".weight", ".bias")) or own_name, tensor.numpy())

    _finish(writer)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unsupported_window(config: Any) -> int | None:
    """For these families llama.cpp has no sliding window, so it is exact only within one."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if config.model_type not in ARCHITECTURES or "sliding_attention" not in layer_types:
        return None
    window = getattr(config, "sliding_window", None)
    return window if window and window < config.max_position_embeddings else None


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _write_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(unsupported_window(config) or config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _write_rope(writer: gguf.GGUFWriter, model: Any) -> None:
    rope, size = model.config.rope_parameters, _head_size(model.config)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":  # llama.cpp takes what each frequency is divided by
        unscaled = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).float().numpy())
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        stretch = rope["factor"] or model.config.max_position_embeddings / rope["original_max_position_embeddings"]
        writer.add_rope_scaling_factor(stretch)
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _with_halves_interleaved(tensor: Tensor, heads: int) -> Tensor:
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def dropped_keys(config: Any) -> list[str]:
    """What the config says and the file cannot: the keys that differ once it is built again from what is written."""
    written = [*_WRITTEN, *(_ONLY_FOR_LLAMA if config.model_type == "llama" else ())]
    names = {field.name for field in dataclasses.fields(config)}
    rebuilt = type(config)(**{name: copy.deepcopy(getattr(config, name)) for name in names.intersection(written)})

    of_any_model = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    of_the_family = [name for name in names - of_any_model - set(_CHANGE_NO_ANSWER) if not name.endswith("_token_id")]
    dropped = sorted(name for name in of_the_family if getattr(config, name) != getattr(rebuilt, name))
    return dropped + _dropped_rope_keys(config)


def _dropped_rope_keys(config: Any) -> list[str]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return []
    rebuilt = copy.deepcopy(config)
    rebuilt.rope_parameters = {name: value for name, value in rope.items() if name in _WRITTEN_OF_ROPE}
    rebuilt.partial_rotary_factor = None
    compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    (frequencies, scale), (written_frequencies, written_scale) = compute(config), compute(rebuilt)
    if torch.equal(frequencies, written_frequencies) and math.isclose(scale, written_scale, rel_tol=1e-4):
        return []
    return sorted(rope.keys() - set(_WRITTEN_OF_ROPE))


def unsupported_tokenizer(tokenizer: Any) -> str | None:
    """What about this tokenizer cannot be converted here."""
    rules = _rules(tokenizer) if tokenizer.is_fast else None
    if rules and rules["model"]["type"] == "BPE" and (rules["model"].get("byte_fallback") or _splitter(rules)):
        return None
    return "this kind of tokenizer"


def _write_vocabulary(writer: gguf.GGUFWriter, prompting: Prompting, size: int) -> None:
    """`size` counts the embedding's rows, of which the last may belong to no token."""
    tokenizer, rules = prompting.tokenizer, _rules(prompting.tokenizer)
    known = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    tokens = [known.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    kinds = [gguf.TokenType.NORMAL if token_id in known else gguf.TokenType.UNUSED for token_id in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in rules["model"]["merges"]]

    if rules["model"].get("byte_fallback"):
        _write_sentencepiece(writer, prompting, tokens, merges)
        for token_id, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                kinds[token_id] = gguf.TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(_splitter(rules)))
        writer.add_token_merges([" ".join(merge) for merge in merges])

    _write_prompting(writer, prompting, tokens, kinds)


def _write_prompting(writer: gguf.GGUFWriter, prompting: Prompting, tokens: list[str], kinds: list[Any]) -> None:
    """The tokens with those that were added, the stops and the template: all that a run may have changed."""
    for token_id, token in prompting.tokenizer.added_tokens_decoder.items():
        if token_id < len(tokens):
            is_control = token_id in prompting.control_ids
            tokens[token_id] = token.content
            kinds[token_id] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _write_special_tokens(writer, prompting)
    if prompting.chat:
        template = prompting.chat.template.standalone(prompting.system_prompt)
        writer.add_chat_template(known_tools_in_jinja(prompting.tools) + template)


def _write_sentencepiece(
    writer: gguf.GGUFWriter, prompting: Prompting, tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp merges whichever pair gives the token with the highest score, so earlier merges get higher ones."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge), rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])

    # It starts a word either at every start and after every control token, or never. A chat starts with such a token.
    tokenizer = prompting.tokenizer
    sample = f"{tokenizer.eos_token}a" if prompting.chat else "a"
    writer.add_add_space_prefix("\N{LOWER ONE EIGHTH BLOCK}" in "".join(tokenizer.tokenize(sample)))


def _write_special_tokens(writer: gguf.GGUFWriter, prompting: Prompting) -> None:
    tokenizer, stop_ids = prompting.tokenizer, prompting.stop_ids
    writer.add_bos_token_id(stop_ids[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(prompting.adds_bos)
    writer.add_add_eos_token(False)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    # llama.cpp stops at these three, and Ollama at all of the list.
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(slots, stop_ids, strict=False):
        add(token_id)
    writer.add_array("tokenizer.ggml.eos_token_ids", stop_ids)


def _rules(tokenizer: Any) -> Rules:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _splitter(rules: Rules) -> str | None:
    pre_tokenizer = rules["pre_tokenizer"] or {"type": None}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    if any(step.get("add_prefix_space") for step in steps):
        return None
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        return next((name for name, parts in _SPLITTERS.items() if all(part in pattern for part in parts)), None)
    return None


def write_with_script(script: Path, merged: Standalone, prompting: Prompting, name: str, path: Path) -> None:
    """Convert any family with llama.cpp's own script, and give the result the run's template, tokens and stops."""
    with TemporaryDirectory(dir=path.parent.parent, prefix=f"{ASIDE}converter-") as scratch:
        model, converted = Path(scratch, "model"), Path(scratch, "converted.gguf")
        model.mkdir()
        merged.save(model)
        (model / "README.md").unlink(missing_ok=True)  # the script would copy the card's fields
        if file := _sentencepiece_file(merged.export):
            shutil.copyfile(file, model / SENTENCEPIECE)

        flags = ["--outfile", str(converted), "--outtype", "f16", "--model-name", name]
        words = [sys.executable, str(script), str(model), *flags]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode or not converted.is_file():
            last_lines = "\n".join(done.stderr.strip().splitlines()[-3:])
            raise TrainingError(
                f"{script} has failed, so nothing was written:\n{last_lines}\n"
                "Install what it lacks into this Python, or update llama.cpp if it does not know the model."
            )
        shutil.rmtree(model)
        _copy_with_prompting(converted, path, prompting, unsupported_window(merged.model.config))


def _sentencepiece_file(export: Export) -> Path | None:
    """The script needs it for some families, and transformers no longer saves it."""
    with suppress(UsageError):
        return export.source.find_file(SENTENCEPIECE) or Source(
            export.started_from(), export.trust_remote_code, revision=export.revision
        ).find_file(SENTENCEPIECE)
    return None


def _copy_with_prompting(source: Path, target: Path, prompting: Prompting, context: int | None) -> None:
    reader = gguf.GGUFReader(source)
    fields = reader.fields
    architecture = fields[gguf.Keys.General.ARCHITECTURE].contents()
    writer = gguf.GGUFWriter(target, architecture)
    tokens, kinds = (fields[key].contents() for key in (gguf.Keys.Tokenizer.LIST, gguf.Keys.Tokenizer.TOKEN_TYPE))
    _write_prompting(writer, prompting, tokens, kinds)
    if context:
        writer.add_context_length(context)

    for name, field in fields.items():
        if not (name in writer.kv_data[0] or name.startswith(_WRITTEN_ANEW)):
            item_type = field.types[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=item_type)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer)
