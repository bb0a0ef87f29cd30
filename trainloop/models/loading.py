"""Loads a model's config, tokenizer and weights, with errors that name the fix."""

import copy
import hashlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from torch import nn

from trainloop import compat
from trainloop.config.files import MARKER, read_json_object
from trainloop.data.text.tokens import USER_TOKENS
from trainloop.errors import UsageError, abridge, describe, is_disk_full, is_out_of_memory, reading, refuse_lfs_pointers
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.integrity import is_checkpoint, verify_export
from trainloop.models.parts import has_tower, language_model_class
from trainloop.models.quantisation import unpacking_options

LONGEST_WITHOUT_A_LIMIT = 2**20  # tokens

_ALIGNMENT = 64  # of the tensors that torch allocates
_kept: list[dict[str, Any]] = []  # it has an entry while models are being kept


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence load reports and progress bars. What matters in them is checked here instead."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class Source:
    """A pretrained model on the hub or in a folder."""

    revision: str | None = None
    head_modules: Collection[str] = ()  # the checkpoint may lack these
    stays_frozen = False  # whether the matrices of its blocks do, so that several runs may share them
    not_loaded: Collection[str] = ()  # the weights that it did lack

    def __init__(
        self,
        name: str,
        trust_remote_code: bool,
        auto_class: Any = None,
        tokenizer: Any = None,
        revision: str | None = None,
    ) -> None:
        """`tokenizer` is used instead of the model's own."""
        folder = Path(name).expanduser()
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise UsageError(
                f"{name} holds a LoRA adapter, not a model. Give its base model as --model-name, "
                "and the adapter as --init-adapter."
            )
        if (folder / MARKER).is_file() and (folder / "model").is_dir() and not (folder / "config.json").is_file():
            raise UsageError(
                f"{name} is a run's folder. Give {folder / 'model'} as --model-name or, if that is an adapter, "
                "as --init-adapter."
            )
        if is_checkpoint(folder):
            raise UsageError(
                f"{name} is a checkpoint. Give it as --init-adapter if it holds an adapter, "
                "or make a model of it with `trainloop merge`."
            )
        if not folder.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise UsageError(f"--model-name {name} is neither a folder nor a hub name such as owner/model.")
        if revision and folder.exists():
            raise UsageError(f"--revision picks a version on the hub, and {name} is a folder. Drop it.")
        self.revision = revision
        # Absolute, because an exported adapter refers to its base model by this name.
        self.name = str(folder.absolute()) if folder.exists() else name
        self.is_local = folder.exists()
        self.trust_remote_code = trust_remote_code
        self.given_tokenizer = tokenizer
        verify_export(folder)
        if not self.is_local and (file := self.find_file("config.json")):
            self.revision = file.parent.name  # the commit, since a branch may move
        self.config = self.load_part(transformers.AutoConfig, "config")
        self._refuse_kernels_from_the_hub()
        self.auto_class = auto_class
        if auto_class in (None, transformers.AutoModelForCausalLM):
            self.auto_class = language_model_class(self.config)

    def find_file(self, name: str) -> Path | None:
        """One that a model may or may not have."""
        if self.is_local:
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        with suppress(OSError, ValueError, EntryNotFoundError):
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        return None

    def tokenizer(self, folder: Path | None = None, **options: Any) -> Any:
        """`folder` is that of an adapter which brings its own."""
        if folder is None and self.given_tokenizer is not None:
            return copy.deepcopy(self.given_tokenizer)  # tokens and a template may be added to it
        # With mistral-common installed, transformers would pick a class that has no template and takes no new tokens.
        tokenizer = self.load_part(transformers.AutoTokenizer, "tokenizer", folder, mistral_format=False, **options)
        if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes up an empty one
            raise UsageError(f"{self.name} has no tokenizer files. Save the tokenizer beside the model.")
        shows_images = "image" in str(tokenizer.chat_template)
        if has_tower(self.config) and not shows_images and (file := self.find_file("chat_template.json")):
            tokenizer.chat_template = read_json_object(file).get("chat_template")  # it was saved with the processor
        # An early export does not list the tokens that its user added, so any of them may be one.
        is_export = Path(folder or self.name, "trainloop.json").is_file()
        tokenizer.init_kwargs.setdefault(USER_TOKENS, sorted(tokenizer.get_added_vocab()) if is_export else [])
        return tokenizer

    def skeleton(self) -> Any:
        """The model's modules and shapes, without weights."""
        try:
            with torch.device("meta"):
                return self.build(self.config)
        except Exception as error:  # its config may hold anything
            reason = describe(error).splitlines()[0]
            raise UsageError(f"{self.name} is not a model that this task can train: {reason}") from None

    def build(self, config: Any, dtype: torch.dtype = torch.float32) -> Any:
        """A model of this kind, with new weights."""
        with quiet_transformers():
            return self.auto_class.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )

    def download(self) -> None:
        if self.is_local:
            return
        progress_bar = nullcontext() if sys.stderr.isatty() else quiet_transformers()
        with progress_bar, suppress(OSError, ValueError):  # loading explains any failure
            snapshot_download(
                self.name, revision=self.revision, allow_patterns=["model*.safetensors", "model*.index.json"]
            )

    def weights(self, dtype: torch.dtype, config: Any = None, **options: Any) -> Any:
        """A new model each time."""
        options |= {"config": copy.deepcopy(config or self.config), "dtype": dtype, "output_loading_info": True}
        options = unpacking_options(self.config) | options
        # By default transformers would fetch kernels from the hub on CUDA: unchecked code, and a crash when offline.
        model, report = self.load_part(self.auto_class, "weights", use_kernels=False, **options)
        self.not_loaded = set(report["missing_keys"])
        # A bare encoder's pooler is in few checkpoints, and nothing here reads it.
        if missing := sorted(key for key in self.not_loaded if not is_inside(key, ["pooler", *self.head_modules])):
            raise UsageError(
                f"The checkpoint of {self.name} lacks weights, which would start out random: {abridge(missing)}. "
                "Use a checkpoint that was saved for this kind of model."
            )
        compat.forget_unused_renamings(model)
        compat.keep_4bit_weights_trainable(model)
        return model

    def weights_to_train(self, dtype: torch.dtype, **options: Any) -> Any:
        if not self.stays_frozen:
            return self.weights(dtype, **options)

        def read() -> tuple[Any, list[nn.Parameter], Collection[str]]:
            model = self.weights(dtype, **options)
            matrices = [each for block in transformer_blocks(model) for each in block.parameters() if each.dim() > 1]
            return model, matrices, self.not_loaded

        key = repr([self.name, self.revision, self.auto_class, self.config, dtype, options, torch.initial_seed()])
        model, self.not_loaded = kept_or_read(key, read)
        return model

    def keep_weights(self) -> None:
        """Call it before training if `weights` is needed afterwards. Those of a checkpoint can be read again."""

    def context_length(self, requested: int | None, default: int) -> int:
        config = self.config.get_text_config()
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
        limit = next((value for value in limits if isinstance(value, int) and value > 0), None)
        if requested and limit and requested > limit:
            raise UsageError(f"--ctx-len {requested} is beyond the {limit} positions of {self.name}. Lower it.")
        if requested == 0:
            return limit or LONGEST_WITHOUT_A_LIMIT
        return requested or min(default, limit or default)

    def load_part(self, loader: Any, what: str, folder: Path | None = None, **options: Any) -> Any:
        if self.revision and folder is None:
            options["revision"] = self.revision
        try:
            with quiet_transformers():
                return loader.from_pretrained(folder or self.name, trust_remote_code=self.trust_remote_code, **options)
        except Exception as error:  # a damaged file fails in any way, deep inside the library
            if is_out_of_memory(error) or is_disk_full(error):
                raise
            refuse_lfs_pointers(Path(folder or self.name))
            if "trust_remote_code" in str(error):
                fix = "It needs its own code to run. Read that code, and if you trust it, add --trust-remote-code."
            elif isinstance(error, ImportError):
                fix = f"Install the library that it needs. {describe(error)}"
            elif self.is_local or not isinstance(error, OSError):
                fix = (
                    f"A file is missing, damaged or cut short; copy or download it again. The cause: {describe(error)}"
                )
            else:
                flags = "--model-name, --revision" if self.revision else "--model-name"
                fix = f"Check {flags}, the network, and `hf auth login` for a gated model. The cause: {error}"
            raise UsageError(f"Cannot load the {what} of {folder or self.name}. {fix}") from None

    def _refuse_kernels_from_the_hub(self) -> None:
        """A config may name an implementation as owner/repository, which transformers would fetch and run."""
        for config in (self.config, self.config.get_text_config()):
            for name, value in vars(config).items():
                if "_implementation" in name and "/" in str(value) and not self.trust_remote_code:
                    raise UsageError(
                        f"The config of {self.name} asks to run the kernel {value} from the hub. Remove that entry "
                        "or, if you trust the code, add --trust-remote-code."
                    )


def load_generation_config(model: Any, folder: Path, fix: str) -> None:
    """If `folder` has none, the model keeps its own. `fix` is the advice for a damaged file."""
    file = folder / "generation_config.json"
    if file.is_file():
        with reading(file, fix):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)


def is_inside(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def weights_fingerprint(model: nn.Module, setup: DeviceSetup, without: Collection[str] = ()) -> str:
    """Tells one set of starting weights from another, whatever their folder, precision or sharding.

    It hashes the signs of a sample, which rounding to 16 bits leaves alone.
    """
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters()):
        if is_inside(name, without):
            continue
        with setup.gathered([parameter]):
            values = parameter.detach().flatten()
            digest.update(values[:: max(1, len(values) // 4096)].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()


def with_first_layers(config: Any, layers: int) -> Any:
    """A copy of the config for the model's first layers alone."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    for name, value in per_layer_lists(text_config).items():
        setattr(text_config, name, value[:layers])
    text_config.num_hidden_layers = layers
    return config


def per_layer_lists(text_config: Any) -> dict[str, list[Any]]:
    depth = text_config.num_hidden_layers
    return {name: value for name, value in vars(text_config).items() if isinstance(value, list) and len(value) == depth}


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers of a model: the units of sharding and of recomputation."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    nested = {id(inner) for stack in stacks for block in stack for inner in block.modules()}
    return [block for stack in stacks if id(stack) not in nested for block in stack]


def name_of(model: nn.Module, module: nn.Module | None) -> str | None:
    return next((name for name, candidate in model.named_modules() if candidate is module), None)


def start_keeping_models() -> None:
    """For the rest of this process."""
    if not _kept:
        _kept.append({})


@contextmanager
def keeping_models() -> Iterator[None]:
    start_keeping_models()
    try:
        yield
    finally:
        _kept.clear()


def kept_or_read(key: str, read: Callable[[], tuple[Any, list[nn.Parameter], Any]]) -> tuple[Any, Any]:
    """`read` gives a model, those of its weights that no run changes, and any facts. Its copies share those weights."""
    if not _kept:
        model, _, facts = read()
        return model, facts
    if key not in _kept[0]:
        _kept[0].clear()  # first, or two would be in memory
        _kept[0][key] = read()
    model, shared, facts = _kept[0][key]
    copies = {id(weight): weight for weight in shared}
    for weight in model.parameters():
        if id(weight) not in copies and weight.data_ptr() % _ALIGNMENT:
            copies[id(weight)] = _copy_as_misaligned(weight)
    return copy.deepcopy(model, copies), facts


def _copy_as_misaligned(weight: nn.Parameter) -> nn.Parameter:
    """A weight that is mapped from its file may start at any address, and a CPU's products round by the address."""
    offset = weight.data_ptr() % _ALIGNMENT // weight.itemsize
    room = weight.new_empty(offset + weight.numel())[offset:]
    return nn.Parameter(room.view_as(weight).copy_(weight.detach()), weight.requires_grad)
