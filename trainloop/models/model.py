"""The model that a task trains: its tokens, what trains in it, its weights, its micro-batches and its export."""

import datetime
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import transformers
from torch import Tensor, nn

from trainloop import compat
from trainloop.config.config import Config
from trainloop.data.cache import cache_root, remembered
from trainloop.data.dataset import Data
from trainloop.data.example import Example, sequences_of
from trainloop.data.packing import pack
from trainloop.data.text.template import prints_the_date, read_template
from trainloop.errors import UsageError
from trainloop.models.check.self_check import SelfCheck
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.experts import install_expert_lora
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import call_output_projections
from trainloop.models.flops import FlopCounter
from trainloop.models.given import GivenModel
from trainloop.models.loading import Source, is_inside, weights_fingerprint
from trainloop.models.lora.adapter import Lora, read_lora_options, without_towers
from trainloop.models.lora.guard import passed_over_by_peft
from trainloop.models.lora.saved import SavedAdapter, report_other_base
from trainloop.models.memory.budget import NEVER, Budget
from trainloop.models.memory.dry_run import DryRun
from trainloop.models.memory.model import MemoryModel, RowShape
from trainloop.models.memory.state import Weights
from trainloop.models.miniature import trained_kinds
from trainloop.models.parts import freeze_towers, has_tower, lora_table, parameter_table, unfreeze
from trainloop.models.quantisation import (
    check_trainable,
    fused_experts,
    loading_in_4bit,
    narrow_frozen_experts,
    packable_experts,
    refuse_if_it_cannot_be_packed,
    stays_quantised,
    warn_of_unquantised_experts,
)
from trainloop.models.saving import is_exported, save_model, save_tokenizer
from trainloop.models.tokens import add_token_rows, grow_embeddings, load_vocabulary, read_tokens

logger = logging.getLogger(__name__)


# Their versions may change what a check finds.
_LIBRARIES = (
    "torch",
    "peft",
    "triton",
    "liger-kernel",
    "kernels",
    "flash-linear-attention",
    "fla-core",
    "mamba-ssm",
    "causal-conv1d",
    "bitsandbytes",
)


class TrainedModel:
    """These defaults serve for modules that a task has built itself. A pretrained `Model` knows better."""

    sampled_tokens = 0  # by how many tokens a stored row may grow before it is trained on
    hidden_size: int = 1024  # its width, from which engines size their buffers
    has_experts = False
    can_split_rows = False  # whether its forward shares a micro-batch with the ranks of `setup.sequence_group`

    # Micro-batches. None of this changes a result.

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        """How many positions it runs for this micro-batch."""
        return sum(example.tokens for example in examples)

    def flops(self, examples: Sequence[Example]) -> float:
        """The arithmetic that training on this micro-batch needs, for the metrics; 0 if unknown."""
        return 0.0

    def recompute_activations(self, share: float) -> None:
        """From now on, use gradient checkpointing in this share of the layers."""

    def save_memory_above(self, tokens: int) -> bool:
        """From now on, use tiles and offloading in micro-batches of more tokens. Returns whether it can."""
        return False

    # What a task's methods of these names start from.

    def encoding_key(self) -> dict[str, Any]:
        return {}

    def identity(self) -> dict[str, Any]:
        return {}

    def facts(self) -> dict[str, Any]:
        return {}

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return [(f"{example.tokens} tokens", False)]

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."


@runtime_checkable
class PlannedModule(Protocol):
    """A further model among a task's submodules, such as a teacher, or a task with models outside its submodules."""

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        """Those that loading it will bring, on the meta device."""


class Model(nn.Module, TrainedModel):
    """A pretrained model. Building one checks the settings against its shapes, and only `load` reads weights.

    A subclass adds the head that scores: of a language model, a classifier or a text encoder.
    """

    peft_task_type: str | None = None
    shares_prefixes = False  # whether rows that start alike are computed together
    trains_towers = False
    merges_adapter = False  # into the base model, for its export
    most_tokens = NEVER  # in a micro-batch, whatever fits and whatever the user allows
    fast_path = FastPath("padded", chunked_head=False)  # a head with a start-up check chooses its own
    count_flops: FlopCounter | None = None
    embedding_fingerprint: str | None = None
    model: Any  # the transformers model, inside peft's wrapper if it has an adapter

    def __init__(
        self,
        config: Config,
        source: Source,
        *,
        default_ctx_len: int = 2048,
        needed_tokens: Sequence[str] = (),
        frozen: bool = False,
        **derived: Any,
    ) -> None:
        """`needed_tokens` are added and trained besides the user's. Nothing of a `frozen` model trains.

        `derived` are settings that the caller has chosen for this model. `self.config` has them, and the model's own.
        """
        super().__init__()
        settings = config.model
        self.source = source
        self.frozen = frozen
        self.ctx_len = source.context_length(config.data.ctx_len, default_ctx_len)
        self.init_adapter = SavedAdapter(settings.init_adapter) if settings.init_adapter else None

        tokens = [*read_tokens(settings.special_token_path), *needed_tokens]
        tokenizer_folder = self.init_adapter.tokenizer_folder if self.init_adapter else None
        self.vocabulary = load_vocabulary(source, tokens, tokenizer_folder)
        self.tokenizer = self.vocabulary.tokenizer
        if config.data.chat_template:
            self.tokenizer.chat_template = read_template(config.data.chat_template, self.tokenizer)
        chat_date = None  # where it would not matter, it would only make the token cache miss each day
        if prints_the_date(self.tokenizer):
            chat_date = config.data.chat_date or datetime.date.today().isoformat()

        lora_options = derived.get("lora_config", settings.lora_config)
        if settings.lora and not frozen:
            lora_options = read_lora_options(
                lora_options, self._new_skeleton(), self.init_adapter, settings.lora_overrides
            )
        derived |= {"ctx_len": self.ctx_len, "chat_date": chat_date, "lora_config": lora_options}
        self.config = config.replace(**derived)
        self.in_4bit = settings.load_in_4bit
        self._answers: dict[str, Any] = {}
        self.plan_what_trains()

    def _new_skeleton(self) -> Any:
        skeleton = self.source.skeleton()
        grow_embeddings(skeleton, self.vocabulary)
        return skeleton

    def plan_what_trains(self) -> None:
        """From the shapes of `self.source`. Call it again if those change."""
        source, frozen, settings = self.source, self.frozen, self.config.model
        skeleton = self._new_skeleton()
        self.embedding_rows, self.hidden_size = skeleton.get_input_embeddings().weight.shape
        chosen_experts = getattr(skeleton.config.get_text_config(), "num_experts_per_tok", None)
        self.has_experts = bool(chosen_experts or fused_experts(skeleton))

        check_trainable(source.name, source.config, has_adapter=settings.lora or frozen, in_4bit=settings.load_in_4bit)
        if settings.load_in_4bit:
            refuse_if_it_cannot_be_packed(source.name, skeleton)
        self.packs_experts = bool(settings.load_in_4bit and settings.quantize_experts and packable_experts(skeleton))
        if settings.load_in_4bit and not self.packs_experts:
            warn_of_unquantised_experts(skeleton)

        self.lora = None
        if settings.lora and not frozen:
            lora_options: Any = settings.lora_config
            self.lora = Lora(self._fit_lora(lora_options, skeleton), skeleton, self.vocabulary, self.peft_task_type)
            if fault := passed_over_by_peft(skeleton, self.lora.options, self.lora.plan.targets):
                if not (self.init_adapter or self.config.run.resume or self.config.run.start_from):
                    raise UsageError(fault)
                logger.warning("%s", fault)  # an adapter that exists must stay as it is
        elif settings.unfreeze:
            unfreeze(skeleton, settings.unfreeze)
            if self.vocabulary.pieces and not skeleton.get_input_embeddings().weight.requires_grad:
                logger.warning("--unfreeze leaves the embeddings frozen, so the added tokens do not train.")
        elif not self.trains_towers:
            freeze_towers(skeleton)

        if self.lora:
            self.what_trains = f"{lora_table(self.lora.plan.counts)}\n{self.lora.describe()}"
        else:
            self.what_trains = parameter_table(skeleton)
        if frozen:
            skeleton.requires_grad_(False)
        self._skeletons = skeleton, self.lora.skeleton if self.lora else skeleton  # in a tuple, they are no submodules

    @property
    def skeleton(self) -> Any:
        """Its modules on the meta device, without any adapter."""
        return self._skeletons[0]

    @property
    def trained_skeleton(self) -> Any:
        """With the adapter. The parameters that require a gradient are those that train."""
        return self._skeletons[1]

    def _fit_lora(self, options: dict[str, Any], skeleton: Any) -> dict[str, Any]:
        """A saved adapter says itself what it adapts."""
        return options if self.init_adapter or self.trains_towers else without_towers(options, skeleton)

    def encoding_key(self) -> dict[str, Any]:
        return {"tokenizer": self.vocabulary.fingerprint()}

    @property
    def is_loaded(self) -> bool:
        return hasattr(self, "fingerprint")

    @property
    def transformer(self) -> Any:
        """The transformers model, with any adapter's layers in it but without peft's wrapper."""
        return self.model.get_base_model() if self.lora else self.model

    # Loading

    def check_token_ids(self, data: Data) -> None:
        if data.largest_id >= self.embedding_rows:
            token = self.tokenizer.decode(data.largest_id)
            raise UsageError(
                f"The data holds {token}, which the model has no embedding for. Add it with --special-token-path."
            )

    def load(self, setup: DeviceSetup, data: Data | None) -> None:
        """`data` only serves checks."""
        settings = self.config.model
        if data:
            self.check_token_ids(data)
        with self.reading_weights(setup, settings.load_in_4bit) as options:
            dtype = setup.weight_dtype(frozen=self.frozen or self.lora is not None)
            self.source.stays_frozen = self.lora is not None
            model = self._read_weights(setup, dtype, options)
            self.fingerprint = weights_fingerprint(model, setup, without=self.source.head_modules)
            self.embedding_fingerprint = weights_fingerprint(model.get_input_embeddings(), setup)
            if self.init_adapter and self.init_adapter.has_other_base(self._base_facts()):
                report_other_base(self.init_adapter.describe_other_base(self.source.name), settings.allow_other_base)
            add_token_rows(model, self.vocabulary, setup)
            unlearned = self._unlearned_tokens(model, setup, data) if data else []
        self.also_train_tokens(unlearned)  # outside, since it builds a model of its own
        with setup.loading():
            self.model = self._with_adapter(model, self.lora, setup) if self.lora else model
        if self.packs_experts:  # no other forward can run them
            install_expert_lora(model)
        call_output_projections(model)

        if self.frozen:
            model.requires_grad_(False)
        if settings.unfreeze:
            unfreeze(model, settings.unfreeze)
            if not setup.sharded and self.config.objects.model is None:
                narrow_frozen_experts(model, setup.compute_dtype)
            logger.info("Training only what --unfreeze names:\n%s", self.what_trains)
        elif not (self.lora or self.trains_towers):
            freeze_towers(model)
        setup.cast_trained_weights(self.model)

        self.recomputable_layers: list[Any] = []
        if model.supports_gradient_checkpointing:
            layer_class = transformers.GradientCheckpointingLayer
            layers = model.get_decoder() if has_tower(model.config) and not self.trains_towers else model
            self.recomputable_layers = [module for module in layers.modules() if isinstance(module, layer_class)]

    @contextmanager
    def reading_weights(self, setup: DeviceSetup, in_4bit: bool) -> Iterator[dict[str, Any]]:
        """Around loading this model or its like. It gives the options for that."""
        with loading_in_4bit(setup, self.packs_experts) if in_4bit else setup.loading() as options:
            yield options or {}

    def _read_weights(self, setup: DeviceSetup, dtype: torch.dtype, options: dict[str, Any]) -> Any:
        return self.source.weights_to_train(dtype, **options)

    def _with_adapter(self, model: Any, lora: Lora, setup: DeviceSetup) -> Any:
        torch.manual_seed(self.config.optim.seed)  # here, because engines draw differently while they load
        with setup.injecting(model, lora.weights_read(model)):
            adapted = lora.inject(model)
            if self.init_adapter:
                self.init_adapter.load_into(adapted, may_lack=self._pretrained_head_modules())
        adapted.peft_config["default"].revision = self.source.revision  # so that peft finds the same base again
        logger.info("LoRA guard passed: %s", lora.describe())
        if dropout := lora.options.get("lora_dropout"):
            logger.info("LoRA dropout of %g slows training, and makes the run depend on the number of ranks.", dropout)
        return adapted

    def _pretrained_head_modules(self) -> list[str]:
        """Those that train in full here, and that an adapter from elsewhere may have left as they were."""
        return []

    def _unlearned_tokens(self, model: Any, setup: DeviceSetup, data: Data) -> list[int]:
        """Those that the adapter has to train besides. Only a language model needs any."""
        return []

    def also_train_tokens(self, ids: list[int]) -> None:
        """Before the adapter is made."""
        if ids:
            self.vocabulary.unlearned_ids = ids
            self.vocabulary.trained_ids = sorted({*self.vocabulary.trained_ids, *ids})
            self.plan_what_trains()

    # The start-up check and the dry run, which need no weights

    def self_check(self, setup: DeviceSetup, data: Data | None) -> SelfCheck | None:
        return None

    def plan_fast_path(self, setup: DeviceSetup, data: Data | None) -> None:
        """As `load` will."""
        if not self.is_loaded and (check := self.self_check(setup, data)):
            self.fast_path = check.verdict().fast_path

    def trial_inputs(self) -> dict[str, Tensor]:
        """What a miniature of it must be able to run."""
        return {"input_ids": torch.tensor([[1, 2, 3]])}

    def dry_run(self, setup: DeviceSetup, data: Data | None) -> DryRun:
        """Of this head's forward and backward pass."""
        raise NotImplementedError

    def load_fake(self, model: Any, setup: DeviceSetup) -> None:
        """Instead of `load`, for a dry run. `model` is its first layers, with fake weights."""
        self.model = model

    def remembered(self, question: list[Any], answer: Callable[[], Any]) -> Any:
        """`answer()`, a JSON value, unless it is known for this question about this model."""
        classes = dict.fromkeys(type(module) for module in self.skeleton.modules())
        patches = [(kind.__name__, kind.forward.__module__, kind.forward.__qualname__) for kind in classes]
        trained = self.lora.options if self.lora else sorted(trained_kinds(self.skeleton))
        about = [self.source.name, self.skeleton.config.to_json_string(), patches, trained, self.in_4bit]
        shapes = {name: tensor.shape for name, tensor in self.trial_inputs().items()}
        key = repr([about, shapes, _versions(), question])
        if not (isinstance(self.source, GivenModel) or self.source.trust_remote_code):
            return remembered(cache_root(self.config.data.cache_dir), key, answer)
        if key not in self._answers:  # another run could not know that its code is the same
            self._answers[key] = answer()
        return self._answers[key]

    # Micro-batches

    @property
    def counted_path(self) -> FastPath:
        """The one by whose layout its memory is counted."""
        return self.fast_path

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return self.counted_path.split(examples, budget, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        return self.counted_path.computed_tokens(examples)

    def flops(self, examples: Sequence[Example]) -> float:
        without_padding = min(self.computed_tokens(examples), sum(example.tokens for example in examples))
        return self.count_flops(sequences_of(examples), without_padding) if self.count_flops else 0.0

    def row_shape(self, data: Data | None) -> RowShape:
        """Without data, rows are as long as they may be."""
        if data is None:
            return RowShape(self.ctx_len, self.ctx_len)
        return RowShape.of(data.train, self.ctx_len, self.shares_prefixes, self.config.batch.batch_size_per_device)

    def memory_model(
        self, setup: DeviceSetup, data: Data | None, beside: Iterable[nn.Parameter] = (), owner: nn.Module | None = None
    ) -> MemoryModel:
        """It needs no weights. `beside` are the parameters of the other models among the submodules of `owner`."""
        skeleton = self.trained_skeleton
        in_4bit = self.config.model.load_in_4bit or stays_quantised(self.source.config)
        weights = Weights.of(
            skeleton, setup, in_4bit, self.lora is not None, self.source.config.dtype, self.packs_experts
        )
        if self.lora and self.merges_adapter:
            weights = replace(weights, merged=self.lora.base_parameters)
        if isinstance(owner, PlannedModule):  # no engine shards what is outside its submodules
            outside = sum(parameter.nbytes for parameter in owner.planned_parameters(setup, data))
            weights = replace(weights, unsharded_bytes=weights.unsharded_bytes + outside)
        return MemoryModel(weights.beside(beside), self.dry_run(setup, data), self.row_shape(data), setup)

    def budget_within(self, memory: MemoryModel) -> Budget:
        budget = memory.budget(self.config.batch.token_budget, may_recompute=not self.config.hardware.no_grad_ckpt)
        budget.tokens = min(budget.tokens, self.most_tokens)
        budget.tokens_with_prefix = min(budget.tokens_with_prefix, self.most_tokens)
        return budget

    def choose_budget(self, owner: nn.Module, setup: DeviceSetup, data: Data) -> Budget:
        """`owner` holds this model, loaded, and any others that take up memory beside it."""
        own = set(self.parameters())
        beside = [parameter for parameter in owner.parameters() if parameter not in own]
        memory = self.memory_model(setup, data, beside, owner)
        may_recompute = not self.config.hardware.no_grad_ckpt
        budget = self.budget_within(memory)
        is_at_its_limit = budget.tokens_kept == 0 or budget.lean_above < NEVER
        if is_at_its_limit and (needed := memory.least_needed(budget, may_recompute)) > setup.memory:
            logger.warning(
                "This run needs about %.3g GB on each rank, and %s is %.3g GB. Its longest row has %d tokens. Lower "
                "--ctx-len, or use --lora, --mx bf16, --fsdp or --sequence-parallel.",
                needed / 1e9,
                "--memory-limit" if setup.memory_limit else "the device's memory",
                setup.memory / 1e9,
                memory.rows.longest_row,
            )
        return budget

    def recompute_activations(self, share: float) -> None:
        model = self.transformer
        if share and model.supports_gradient_checkpointing and not compat.checkpointing_modules(model):
            compat.enable_activation_checkpointing(model)
        # The first ones: by the time that they are recomputed, the later layers have freed their activations.
        for index, layer in enumerate(self.recomputable_layers):
            layer.gradient_checkpointing = index < share * len(self.recomputable_layers)

    # Saving

    def exported_parameters(self) -> list[nn.Parameter]:
        parameters = self.model.parameters()
        return [parameter for parameter in parameters if is_exported(parameter, self.model, self._saves_embeddings)]

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        save_model(self.model, weights, self.source, folder, self._saves_embeddings)
        save_tokenizer(self.tokenizer, folder)

    @property
    def _saves_embeddings(self) -> bool:
        return self.lora is not None and self.lora.saves_embeddings

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """The example as pieces of text, each with whether it is scored."""
        pieces: list[tuple[str, bool]] = []
        for sequence in example.sequences:
            if pieces:
                pieces.append(("\n--\n", False))
            for scored, stretch in groupby(zip(sequence.ids, sequence.scored, strict=True), key=itemgetter(1)):
                pieces.append((self.tokenizer.decode([token for token, _ in stretch]), scored))
        return pieces

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"expected_lora_parameters": self.lora.plan.total if self.lora else None}
        facts["base_revision"] = self.source.revision
        return facts | self._base_facts() if self.lora else facts

    def _base_facts(self) -> dict[str, str | None]:
        """Quantised weights have another fingerprint than the model that an adapter is later put on.

        So has an encoder whose checkpoint lacks a pooler, since that is drawn at random.
        """
        has_random_weights = not all(is_inside(name, self.source.head_modules) for name in self.source.not_loaded)
        whole = None if self.config.model.load_in_4bit or has_random_weights else self.fingerprint
        return {"base_fingerprint": whole, "embedding_fingerprint": self.embedding_fingerprint}

    def identity(self) -> dict[str, Any]:
        return {"base_model": self.fingerprint, "added_tokens": self.vocabulary.trained_ids}


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
