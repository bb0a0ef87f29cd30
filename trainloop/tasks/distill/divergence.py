"""The loss between two output heads, in chunks of labels, so that neither's logits are ever whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainloop.config.tasks.language import DistillationSettings
from trainloop.models.fast.head import HeadGradients, HeadOptions, LogitTransform, as_matrix, pick_logprobs
from trainloop.models.fast.linear import compute_dtype, product

TENSORS_PER_CHUNK = 4  # as many times the memory that cross-entropy needs for one, so chunks are that much smaller


@dataclass
class TeacherLogits:
    """What the teacher's head would make of its hidden states, one for each label."""

    hidden: Tensor
    weight: Tensor | None  # None if `hidden` holds the logits already
    bias: Tensor | None
    transform: LogitTransform
    onednn: bool

    def __getitem__(self, labels: slice) -> Tensor:
        if self.weight is None:
            return self.transform(self.hidden[labels])
        return self.transform(product(self.hidden[labels], self.weight.T, self.onednn, self.bias))


@dataclass
class Divergence:
    """Takes the place of the student's head. It returns the summed loss, and each label's KL and cross-entropy."""

    settings: DistillationSettings
    teacher: TeacherLogits
    targets: Tensor

    def __call__(
        self, head: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor, options: HeadOptions
    ) -> tuple[Tensor, ...]:
        options = replace(options, logits_per_chunk=options.logits_per_chunk // TENSORS_PER_CHUNK)
        matrix = as_matrix(head)
        if matrix and compute_dtype(hidden, matrix[0]) != torch.float16:  # whose gradients must wait for the loss scale
            hidden = hidden.to(compute_dtype(hidden, matrix[0]))
            with torch.autocast(hidden.device.type, enabled=False):
                return _ChunkedDivergence.apply(hidden, *matrix, self, options, torch.is_grad_enabled())

        def through_module(chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
            return self.terms(options.transform(forward(hidden[chunk])), chunk)

        if options.sharded:  # each call gathers the head, and the ranks' chunk counts would differ
            return through_module(slice(None))
        chunks = _chunks(len(hidden), options.rows_per_chunk(len(hidden), self.teacher[:1].shape[1]))
        losses, kl, nll = zip(
            *(checkpoint(through_module, chunk, use_reentrant=False) for chunk in chunks), strict=True
        )
        return torch.stack(losses).sum(), torch.cat(kl), torch.cat(nll)

    def terms(self, logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        settings, teacher_logits = self.settings, self.teacher[chunk]
        shared = min(logits.shape[1], teacher_logits.shape[1])  # rows beyond it are padding, and belong to no token
        soften = LogitTransform().at(settings.distill_temperature)
        student = soften(logits if logits.shape[1] == shared else logits[:, :shared]).log_softmax(1)
        teacher = soften(teacher_logits[:, :shared]).log_softmax(1)
        first, second = (student, teacher) if settings.reverse_kl else (teacher, student)
        kl = (first.exp() * (first - second)).sum(1)

        loss = (1 - settings.label_weight) * settings.distill_temperature**2 * kl.sum()
        if student.shape == logits.shape and settings.distill_temperature == 1:
            nll = -student.gather(1, self.targets[chunk, None])[:, 0]
        else:
            nll = -pick_logprobs(logits, self.targets[chunk])
        if settings.label_weight:
            loss = loss + settings.label_weight * nll.sum()
        return loss, kl.detach(), nll.detach()


def _chunks(labels: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, labels, size)]


class _ChunkedDivergence(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist. The backward pass then only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        divergence: Divergence,
        options: HeadOptions,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        wanted = [differentiate and needed for needed in ctx.needs_input_grad[:3]]
        gradients = HeadGradients(hidden, weight, wanted, options.onednn)

        results = []
        for chunk in _chunks(len(hidden), options.rows_per_chunk(len(hidden), len(weight))):
            logits = product(hidden[chunk], weight.T, options.onednn, bias).requires_grad_(differentiate)
            with torch.set_grad_enabled(differentiate):
                loss, kl, nll = divergence.terms(options.transform(logits), chunk)
            results.append((loss.detach(), kl, nll))
            if differentiate:
                gradients.add(chunk, *torch.autograd.grad(loss, logits))

        ctx.gradients = gradients.result()
        losses, kls, nlls = zip(*results, strict=True)
        measured = torch.cat(kls), torch.cat(nlls)
        ctx.mark_non_differentiable(*measured)
        return torch.stack(losses).sum(), *measured

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(by_loss) for gradient in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None, None
