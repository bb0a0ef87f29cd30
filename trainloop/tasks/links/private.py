"""Link prediction with edge-level differential privacy. An edge's negatives are drawn from public nodes."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.tasks.embedding import PrivacySettings
from trainloop.data.cache import cache_root
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.io.files import read_lines
from trainloop.data.schedule import Schedule
from trainloop.errors import TrainingError, UsageError, is_disk_full
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.links.contrastive import plain_text, similarities, stored_nodes
from trainloop.tasks.links.dp_sgd import Accountant, PoissonSchedule, PrivateGradient, SecureRandom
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
            return {"loss": tuple_loss(embeddings, self.similarity)}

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


def tuple_loss(embeddings: Tensor, similarity: str) -> Tensor:
    """From (2 + negatives, width): the query, its key, and then its negatives."""
    (scores,) = similarities(embeddings[:1], embeddings[1:], similarity)
    return scores.logsumexp(0) - scores[0]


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


class Corpus:
    """The public nodes. Their texts stay on disk, and memory holds only where each one starts."""

    def __init__(self, name: str, scratch: Path) -> None:
        """The texts are copied into a nameless file in `scratch`, since the corpus may be compressed."""
        self._starts = array("q", [0])
        id_hashes = array("q")
        digest = hashlib.blake2b(digest_size=8)
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (it lives as long as the corpus)
            weakref.finalize(self, self._file.close)
            for _, node, text in _nodes(name):
                digest.update(b" " + plain_text(text) if id_hashes else plain_text(text))
                id_hashes.append(hash(node))
                self._starts.append(self._starts[-1] + self._file.write(text.encode()))
            self._file.flush()
        except OSError as error:
            if is_disk_full(error):
                raise TrainingError(
                    f"Cannot copy the corpus into {scratch}: {error}. Choose another --cache-dir."
                ) from None
            raise UsageError(f"Cannot read --corpus-path {name}: {error}") from None
        if not id_hashes:
            raise UsageError(f"--corpus-path {name} is empty. List every node as id<TAB>text.")
        _refuse_repeated_ids(name, id_hashes)
        self.fingerprint = int.from_bytes(digest.digest(), signed=True)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, node: int) -> str:
        start, end = self._starts[node], self._starts[node + 1]
        return os.pread(self._file.fileno(), end - start, start).decode()


def _nodes(name: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, id and text."""
    for number, line in enumerate(read_lines(Path(name).expanduser()), 1):
        node, _, text = (part.strip() for part in line.partition("\t"))
        is_header = number == 1 and (node.lower(), text.lower()) == ("id", "text")
        if is_header or not line.strip():
            continue
        if not text:
            raise UsageError(f"{name}:{number}: a line must be id<TAB>text. Correct it.")
        yield number, node, text


def _refuse_repeated_ids(name: str, id_hashes: array) -> None:
    ordered = np.sort(id_hashes)
    suspects = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    if not suspects:
        return
    seen = set()
    for number, node, _ in _nodes(name):
        if node in seen:
            raise UsageError(f"{name}:{number}: the id {node} occurs twice. Keep one.")
        if hash(node) in suspects:
            seen.add(node)
