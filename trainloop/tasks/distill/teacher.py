"""The frozen model that a student learns from."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop.config.groups import ModelSettings
from trainloop.config.setting import names_in
from trainloop.config.tasks import SETTINGS
from trainloop.data.dataset import Data
from trainloop.errors import UsageError, abridge
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.head import HeadOptions, as_matrix
from trainloop.models.fast.linear import compute_dtype
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.dry_run import fake_model
from trainloop.tasks.distill.divergence import TeacherLogits

_PROBE = "Zoë's 12,345 tokens:\n\n  don't split alike!"


class Teacher(LanguageModel):
    """It may be of another family than the student, so it has a start-up check and a fast path of its own."""

    def __init__(self, name: str, student: LanguageModel) -> None:
        settings = student.config.model
        export = Export(name, None, settings.trust_remote_code)
        if export.adapter:
            raise UsageError(f"--teacher {name} is an adapter. Make a model of it first, with `trainloop merge`.")
        kept = {"model_name": export.base_name, "task": settings.task, "trust_remote_code": settings.trust_remote_code}
        as_a_bare_model = {name: SETTINGS[name].default for name in names_in(ModelSettings)} | kept
        config = student.config.replace(**as_a_bare_model | {"router_aux_loss_coef": 0.0})
        super().__init__(config, export.source, frozen=True)
        self.sampled_tokens = student.sampled_tokens

        ours, theirs = student.tokenizer.get_vocab(), self.tokenizer.get_vocab()
        differing = sorted({token for token, _ in ours.items() ^ theirs.items()})
        encodings = [model.tokenizer.encode(_PROBE, add_special_tokens=False) for model in (student, self)]
        if differing or encodings[0] != encodings[1]:
            raise UsageError(
                f"The tokenizers of --teacher {name} and of the student differ, in "
                f"{abridge(map(repr, differing), 4) or 'how they split text'}, so their probabilities cannot be "
                "compared. Choose a teacher of the student's family, and add no tokens."
            )

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        self.plan_fast_path(setup, data)  # the plan's micro-batches must suit it too
        return list(self.source.skeleton().to(setup.weight_dtype(frozen=True)).requires_grad_(False).parameters())

    def load_fake_beside(self, model: Any, setup: DeviceSetup) -> None:
        self.load_fake(fake_model(self, setup), setup)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def logits(self, batches: list[TokenBatch]) -> TeacherLogits:
        """For all labels of these batches, in order. They are computed only when a chunk of them is asked for."""
        parts: list[TeacherLogits] = []

        def keep(
            head: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor, options: HeadOptions
        ) -> tuple[Tensor]:
            weight = bias = None
            if matrix := as_matrix(head):
                dtype = compute_dtype(hidden, matrix[0])
                copy = options.sharded  # the engine may free the head's weights as soon as this returns
                weight, bias = (None if part is None else part.detach().to(dtype, copy=copy) for part in matrix)
                hidden = hidden.to(dtype)
            else:
                hidden = forward(hidden)
            parts.append(TeacherLogits(hidden, weight, bias, options.transform, options.onednn))
            return (hidden,)

        for batch in batches:
            self.score.with_head(batch, keep)
        parts[0].hidden = torch.cat([part.hidden for part in parts])
        return parts[0]
