"""Link prediction with edge-level differential privacy. An edge's negatives are drawn from public nodes."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainloop.config.config import Config
from trainloop.config.tasks.embedding import PrivacySettings
from trainloop.data.cache import cache_root
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.links import ranking
from trainloop.tasks.links.accounting import Accountant, PoissonSchedule
from trainloop.tasks.links.contrastive import stored_nodes
from trainloop.tasks.links.corpus import Corpus
from trainloop.tasks.links.private_gradient import PrivateGradient
from trainloop.tasks.links.secure_random import SecureRandom
from trainloop.tasks.links.task import LinkPrediction


class PrivateLinkPrediction(LinkPrediction):
    default_lora_dropout = 0.0

    def __init__(self, config: Config) -> None:
        if find_spec("opacus") is None:
            raise UsageError("--private needs Opacus's accountant. Install it with: pip install opacus")
        super().__init__(config)
        self.privacy = config.own(PrivacySettings)
        self.corpus = Corpus(str(self.privacy.corpus_path), cache_root(config.data.cache_dir))
        self.random = SecureRandom()

    def records_measurements(self) -> bool:
        return False

    def arrange_data(self, data: Data) -> Data:
        _refuse_repeated_edges(data.train)
        return super().arrange_data(data)

    def make_schedule(self, data: Data) -> Schedule:
        return PoissonSchedule(super().make_schedule(data), self.random)

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if placement.world_size > 1:
            raise UsageError("--private runs on one process, so that sampling and noise have one source. Start one.")
        self.accountant = Accountant(self.config, len(data.train))
        return super().load(placement, data)

    # One update

    def make_examples(self, update: Update, inference: Inference) -> Update:
        self.accountant.spend()
        return update

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.gradient = PrivateGradient(trained, self.privacy.clip)
        tuples = [self._with_negatives(edge) for edge in update.local_examples]
        # Each edge's gradient is clipped as it is. Only the noisy sum is divided, and by a public number.
        return replace(update, local_examples=tuples, global_num_targets=1)

    def _with_negatives(self, edge: Example) -> Example:
        nodes = self.random.integers(len(self.corpus), size=self.privacy.negatives)
        negatives = [self.encoder.tokenise(self.corpus[node]) for node in nodes]
        return replace(edge, sequences=[*edge.sequences, *negatives])

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return [[edge] for edge in examples]

    def forward(self, batch: dict[str, Any]) -> Sums:
        # From one known stream, each edge would shift the dropout masks of all that follow it.
        torch.manual_seed(self.random.integers(2**63, size=1)[0])
        embeddings = self.encoder.embed(batch["ids"], batch["mask"])
        with torch.autocast(embeddings.device.type, enabled=False):
            return {"loss": ranking.tuple_loss(embeddings, self.similarity)}

    def after_backward(self) -> None:
        self.gradient.take_row()

    def after_micro_batches(self) -> None:
        self.gradient.release(self.accountant.sigma, self.config.batch.global_batch_size, self.random)

    # What has been spent

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        return super().corpus_metrics(tests, inference) | self.accountant.report()

    def checkpoint_state(self) -> dict[str, Any]:
        return {"history": self.accountant.history} | self.accountant.report()

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        if saved is not None and "history" not in saved:
            raise UsageError(
                "This checkpoint was trained without --private, so no epsilon can hold for it. Start anew."
            )
        self.accountant.resume(saved["history"] if saved else [], steps_left)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"corpus": self.corpus.fingerprint}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"privacy": self.accountant.report()}

    def card_sections(self) -> dict[str, dict[str, Any]]:
        return {"Differential privacy of the training edges": self.accountant.report()}

    def how_to_load(self, folder: Path) -> str:
        return f"{super().how_to_load(folder)} Only that folder is safe to publish."


def _refuse_repeated_edges(edges: Examples) -> None:
    nodes = map(sorted, stored_nodes(edges))
    pairs = np.fromiter(nodes, dtype=(np.int64, 2), count=len(edges))
    _, first_rows, kinds = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    first_row_of_each = first_rows[kinds.ravel()]
    repeats = np.flatnonzero(first_row_of_each != np.arange(len(edges)))
    if len(repeats):
        later, earlier = edges.fetch([repeats[0], first_row_of_each[repeats[0]]])
        raise UsageError(
            f"{later.source}: this edge repeats {earlier.source}, in one direction or the other, and would get "
            "less protection than stated. Keep each edge once."
        )
