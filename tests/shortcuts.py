"""Spares a tiny run what costs more than its training. A test that looks at one of these is marked `no_shortcuts`."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from trainloop.models.language_model import LanguageModel

_verdicts = {}
_self_check = LanguageModel._self_check


def _remembered_self_check(self, setup, longest, techniques):
    """The real check, once for each model, adapter and set of techniques."""
    lora = self.lora.options if self.lora else None
    model = [self.source.name, self.source.config.to_json_string(), self.vocabulary.trained_ids, lora]
    key = repr([*model, setup.device, longest, sorted(techniques), self.config.model.router_aux_loss_coef])
    if self.config.objects.model is not None or key not in _verdicts:
        _verdicts[key] = _self_check(self, setup, longest, techniques), torch.get_rng_state()
    verdict, random_state = _verdicts[key]
    torch.set_rng_state(random_state)
    return verdict


@contextmanager
def shortcuts():
    with ExitStack() as stack:
        stack.enter_context(patch("os.fsync", lambda descriptor: None))
        stack.enter_context(patch("trainloop.training.outputs.render_report", lambda folders: ""))
        stack.enter_context(patch.object(LanguageModel, "_self_check", _remembered_self_check))
        for module in ("training.finish", "models.language_model"):
            stack.enter_context(patch(f"trainloop.{module}.release_memory", lambda: None))
        yield
