"""A pretrained model that turns each text into one vector, and the files that make it one of sentence-transformers."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as QUERY_AND_VALUE
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.config.tasks.embedding import EncoderSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Tokens
from trainloop.data.text.tokens import check_characters
from trainloop.errors import BadRow, UsageError, reading
from trainloop.models.causality import is_decoder
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import open_source
from trainloop.models.loading import Source
from trainloop.models.lora.saved import model_folder
from trainloop.models.memory.dry_run import DryRun
from trainloop.models.model import Model

_POOLING_MODES = {"cls": "cls_token", "mean": "mean_tokens", "last": "lasttoken"}
LONGEST_DEFAULT = 2**20  # a tokenizer without a limit gives 1e30
# What sentence-transformers takes for these settings of its transformer, if they are left out.
_TEXT_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "do_lower_case": False,
}
# Training follows the lengths, and the last changes no vector.
_TEXT_SETTINGS = ("max_seq_length", "query_length", "document_length", "unpad_inputs")

Role = Literal["query", "document"]
ROLES: tuple[Role, ...] = ("query", "document")


@dataclass
class SentenceConfig:
    """What sentence-transformers stores about a model, besides its transformer."""

    pooling: str
    similarity: str
    max_length: int | None  # None leaves it to the tokenizer
    normalises: bool = False
    unsupported: str = ""  # what else it does to a text or an embedding
    # The settings in its three files. The export gets them all, whether or not training reads them.
    of_model: dict[str, Any] = field(default_factory=dict)
    of_text: dict[str, Any] = field(default_factory=dict)
    of_pooling: dict[str, Any] = field(default_factory=dict)

    @property
    def prompts(self) -> dict[str, str]:
        return self.of_model.get("prompts") or {}

    @property
    def has_default_prompt(self) -> bool:
        return bool(self.prompts.get(self.of_model.get("default_prompt_name", "")))

    @property
    def is_cross_encoder(self) -> bool:
        return self.of_model.get("model_type") == "CrossEncoder"

    def prompt(self, role: Role) -> str:
        """`encode_query` and `encode_document` fall back on no other prompt, not even the default one."""
        return self.prompts.get(role) or ""

    def length(self, role: Role | None) -> int | None:
        return self.of_text.get(f"{role}_length") or self.max_length

    def with_prompts(self, prompts: dict[str, str]) -> Self:
        return replace(self, of_model=self.of_model | {"prompts": self.prompts | prompts}) if prompts else self

    def with_pooling_checked(self) -> Self:
        """Training pools all tokens, so it depends on the prompts whether it can follow `include_prompt`."""
        if self.unsupported or self.of_pooling.get("include_prompt", True) or not any(map(self.prompt, ROLES)):
            return self
        return replace(self, unsupported="pooling that leaves out the prompt")

    def with_one_length(self, length: int) -> Self:
        others = {name: value for name, value in self.of_text.items() if not name.endswith("_length")}
        return replace(self, max_length=length, of_text=others)

    def transformer_alone(self) -> "SentenceConfig":
        """Its other settings belong to the parts that are left out."""
        alone = SentenceConfig(self.pooling, self.similarity, self.max_length, self.normalises)
        return alone.with_prompts({role: self.prompt(role) for role in ROLES if self.prompt(role)})


class TextEncoder(Model):
    def __init__(self, config: Config, source: Source, chosen: SentenceConfig, lora_dropout: float = 0.0) -> None:
        """`chosen` is from `choose_sentence_config`. `lora_dropout` is for the default LoRA config."""
        lora_config = config.model.lora_config
        if config.model.lora and lora_config is None and not config.model.init_adapter:
            lora_config = _default_lora(source.config.model_type, lora_dropout)
        derived: dict[str, Any] = {
            "pooling": chosen.pooling,
            "similarity": chosen.similarity,
            "lora_config": lora_config,
        }
        max_length = min(chosen.max_length or source.tokenizer().model_max_length or 1, LONGEST_DEFAULT)
        chosen = replace(chosen, max_length=source.context_length(None, max_length))
        longest = max(chosen.length(role) or 1 for role in (None, *ROLES))
        super().__init__(config, source, default_ctx_len=longest, **derived)
        self.pooling = chosen.pooling
        # By value, since a stored run has the default as its --ctx-len.
        self.sentence_config = chosen if self.ctx_len == longest else chosen.with_one_length(self.ctx_len)

    def tokenise(self, text: str, role: Role | None = None) -> Tokens:
        """`text` begins with any prompt."""
        check_characters(text)
        ids = self.tokenizer.encode(text, truncation=True, max_length=self.sentence_config.length(role))
        if not ids:
            raise BadRow("a text gives no tokens. Fill it in or remove the row.")
        return Tokens(ids, [False] * len(ids))

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"lengths": [self.sentence_config.length(role) for role in (None, *ROLES)]}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"truncation_of_vectors": self.sentence_config.of_model.get("truncate_dim")}

    def pad(self, texts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The ids and the attention mask."""
        width = max(map(len, texts))
        padding = self.tokenizer.pad_token_id or 0
        ids = torch.tensor([text + [padding] * (width - len(text)) for text in texts])
        mask = torch.tensor([[1] * len(text) + [0] * (width - len(text)) for text in texts])
        return ids, mask

    def embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        """(texts, tokens) to (texts, width), in fp32."""
        return self._embed(self.model, ids, mask)

    def _embed(self, model: Any, ids: Tensor, mask: Tensor) -> Tensor:
        no_cache = {"use_cache": False} if getattr(self.source.config, "use_cache", False) else {}
        hidden = model(input_ids=ids, attention_mask=mask, **no_cache).last_hidden_state
        return pool(hidden.float(), mask, self.pooling)[:, : self.sentence_config.of_model.get("truncate_dim")]

    def dry_run(self, setup: DeviceSetup, data: Data | None) -> DryRun:
        def objective(model: Any) -> Callable[[Sequence[Tokens]], Callable[[], Tensor]]:
            return lambda texts: lambda: self._embed(model, *self.pad([text.ids for text in texts])).sum()

        return DryRun(self, setup, objective, f"embeddings, {self.pooling}")

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        # sentence-transformers pads with the tokenizer, and would wrap each text in a chat template.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        self.tokenizer.chat_template = None
        super().export(weights, folder)
        _write_sentence_config(folder, self.source.config.get_text_config().hidden_size, self.sentence_config)


def pool(hidden: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """(texts, tokens, width) to (texts, width). `mask` marks the real tokens, on whichever side the padding is."""
    if pooling == "mean":
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    position = mask.argmax(1) if pooling == "cls" else mask.cumsum(1).argmax(1)
    return hidden[torch.arange(len(hidden), device=hidden.device), position]


def open_encoder(config: Config) -> tuple[Source, SentenceConfig | None]:
    """With its own config, if it is a sentence-transformers model."""
    source = open_source(config, transformers.AutoModel)
    if source.config.is_encoder_decoder:
        raise UsageError(f"{source.name} has an encoder and a decoder. Use a model that is one or the other.")
    return source, own_sentence_config(source, config.model.init_adapter)


def choose_sentence_config(
    config: Config, source: Source, own: SentenceConfig | None, default: SentenceConfig
) -> SentenceConfig:
    """The flags beat the model's `own`. The task's `default` is for a plain transformers model."""
    flags, is_causal = config.own(EncoderSettings), is_decoder(source.skeleton())
    if flags.pooling == "auto" and own and own.unsupported:
        raise UsageError(
            f"{source.name} has {own.unsupported}, which trainloop cannot train. To train its transformer alone, "
            "whose embeddings will be others, choose a --pooling."
        )
    if flags.pooling == "cls" and is_causal:
        raise UsageError("In a decoder the first token sees no other, so --pooling cls ignores the text. Use last.")
    if is_causal:
        default = replace(default, pooling="last")
    found = own or default
    if found.unsupported or found.is_cross_encoder:
        found = found.transformer_alone()
    pooling = found.pooling if flags.pooling == "auto" else flags.pooling
    similarity = found.similarity if flags.similarity == "auto" else flags.similarity
    # On unit vectors, a model's own similarity may have another name than cosine.
    stored = found.of_model.get("similarity_fn_name") if similarity == found.similarity else None
    return replace(
        found,
        pooling=pooling,
        similarity=similarity,
        normalises=found.normalises and similarity == "cosine",
        of_model=found.of_model | {"similarity_fn_name": stored or similarity},
    )


def own_sentence_config(source: Source, adapter: str | None = None) -> SentenceConfig | None:
    """An adapter's comes before that of its base model."""

    def in_adapter(name: str) -> Path | None:
        file = model_folder(adapter) / name if adapter else None
        return file if file and file.is_file() else None

    return _read_sentence_config(in_adapter) or _read_sentence_config(source.find_file)


def _default_lora(model_type: str, dropout: float) -> dict[str, Any]:
    usual = ["q_lin", "v_lin"] if model_type == "distilbert" else ["q_proj", "v_proj"]
    targets = list(QUERY_AND_VALUE.get(model_type, usual))
    return {"r": 8, "lora_alpha": 16, "lora_dropout": dropout, "target_modules": targets}


# The files of sentence-transformers


def _read_sentence_config(find_file: Callable[[str], Path | None]) -> SentenceConfig | None:
    """None for a plain transformers model."""
    listing = find_file("modules.json")
    if listing is None:
        return None

    def settings_in(name: str) -> dict[str, Any]:
        file = find_file(name)
        return read_json_object(file) if file else {}

    with reading(listing, "Copy or download it again."):
        paths = {_kind_of(module["type"]): module["path"] for module in json.loads(listing.read_bytes())}
    of_model = settings_in("config_sentence_transformers.json")
    of_text = _without_defaults(settings_in("sentence_bert_config.json"))
    of_pooling = settings_in(f"{paths.get('Pooling', '1_Pooling')}/config.json")
    pooling = _pooling_in(of_pooling)
    normalises, similarity = "Normalize" in paths, of_model.get("similarity_fn_name") or "cosine"

    unsupported = [f"a {kind} module" for kind in paths if kind not in ("Transformer", "Pooling", "Normalize")]
    if pooling not in _POOLING_MODES:
        unsupported.append(f"{pooling or 'no'} pooling")
    if normalises and similarity != "cosine" and of_model.get("truncate_dim"):
        unsupported.append(f"{similarity} similarity of vectors that are normalised and then truncated")
    if not normalises and similarity not in ("cosine", "dot"):
        unsupported.append(f"{similarity} similarity")
    if "message" in of_text.get("modality_config", {}):
        unsupported.append("a chat template around every text")
    elif others := [name for name in of_text if name not in _TEXT_SETTINGS]:
        unsupported.append(f"{' and '.join(others)} in its sentence_bert_config.json")
    return SentenceConfig(
        pooling,
        "dot" if similarity == "dot" and not normalises else "cosine",
        of_text.get("max_seq_length"),
        normalises,
        " and ".join(unsupported),
        of_model,
        of_text,
        # The export names the mode and the width in its own layout.
        {name: value for name, value in of_pooling.items() if not re.search("pooling_mode|embedding_dimension", name)},
    ).with_pooling_checked()


def _kind_of(module_class: str) -> str:
    """The library's own classes have moved between versions. Another's may do anything, whatever its name."""
    return module_class.rpartition(".")[2] if module_class.startswith("sentence_transformers.") else module_class


def _without_defaults(of_text: dict[str, Any]) -> dict[str, Any]:
    """The library's earlier versions fail at a name that they do not know."""
    return {name: value for name, value in of_text.items() if value not in (None, {}, _TEXT_DEFAULTS.get(name))}


def _pooling_in(settings: dict[str, Any]) -> str:
    modes = settings.get("pooling_mode") or [
        name.removeprefix("pooling_mode_") for name, is_on in settings.items() if "pooling_mode_" in name and is_on
    ]
    ours = {mode: name for name, mode in _POOLING_MODES.items()}
    return " + ".join(ours.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes))


def _write_sentence_config(folder: Path, width: int, config: SentenceConfig) -> None:
    """In the layout that all versions of the library read."""
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling")]
    if config.normalises:
        kinds.append(("2_Normalize", "Normalize"))
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds)
        ],
        "sentence_bert_config.json": config.of_text | {"max_seq_length": config.max_length, "do_lower_case": False},
        "config_sentence_transformers.json": config.of_model,
        "1_Pooling/config.json": config.of_pooling
        | {"word_embedding_dimension": width}
        | {f"pooling_mode_{mode}": name == config.pooling for name, mode in _POOLING_MODES.items()},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
