"""The batch source of --streaming: each update is the next rows of the streams, and each rank tokenises its share."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trainloop.data.example import Example
from trainloop.data.streams.stream import Place
from trainloop.data.streams.streamed import Encoded, Streams
from trainloop.errors import UsageError
from trainloop.tasks.base import Update
from trainloop.training.batches import BadData, BatchSource
from trainloop.training.inference import EngineInference

logger = logging.getLogger(__name__)


@dataclass
class _Prepared:
    step: int
    encoded: Encoded = field(default_factory=Encoded)
    sources: list[str] = field(default_factory=list)  # of all ranks' rows
    faults: list[str] = field(default_factory=list)  # that stop the run


class StreamSource(BatchSource):
    """A row that is left out makes its update shorter, since the other ranks have not seen its tokens."""

    def __init__(self, data: Streams, total_steps: int, inference: EngineInference, saved: dict[str, Any]) -> None:
        """`saved` is an earlier `position`."""
        super().__init__(total_steps, inference)
        self.data = data
        self.config, self.world = inference.task.config, inference.world
        weights = np.array(self.config.data.train_weights or [1.0])
        self._shares = weights / weights.sum()
        self._said: set[str] = set()
        self._counts = {"bad_rows": 0, "dropped_rows": 0, "test_rows_left_out": 0} | saved.get("counts", {})
        for stream, place in zip(data.streams, saved.get("places", []), strict=False):
            if not stream.go_to(Place(**place)) and not self.config.run.allow_changes:
                raise UsageError(
                    f"{stream.reader.spec} has changed since the checkpoint. To go on, add --allow-changes."
                )
        self._places = [stream.place for stream in data.streams]

    def _update(self) -> Update:
        prepared = self._prepared
        step, encoded = prepared.step, prepared.encoded
        counts = {"bad_rows": len(encoded.faults), "dropped_rows": sum(encoded.statistics.dropped.values())}
        counts |= {"test_rows_left_out": encoded.test_rows, "faults": len(prepared.faults)}
        counts["examples"] = len(encoded.examples)
        counts |= {name: sum(getattr(each, name) for each in encoded.examples) for name in ("units", "tokens")}
        totals = {name: int(total) for name, total in self.world.sum(counts).items()}
        if totals["faults"]:
            raise BadData(self.world.gather_lists(prepared.faults)[0])
        if not totals["examples"]:
            raise BadData(
                f"Update {step} has no row to train on: {totals['bad_rows']} are bad, {totals['dropped_rows']} are "
                f"dropped, and {totals['test_rows_left_out']} are test rows. The first is {prepared.sources[0]}. "
                "Remove such rows or raise --global-batch-size, and resume with --allow-changes."
            )
        self._counts = {name: count + totals[name] for name, count in self._counts.items()}
        self._places = [stream.place for stream in self.data.streams]
        if step == self.total_steps and any(self._counts.values()):
            summary = "%d bad rows were skipped, %d rows dropped, and %d left out as test rows."
            logger.warning(f"In the streams, {summary}", *self._counts.values())
        return Update(
            step=step,
            local_examples=encoded.examples,
            global_num_rows=len(prepared.sources),
            global_num_targets=totals["units"],
            global_num_tokens=totals["tokens"],
            row_sources=prepared.sources.copy,
            measurements={name: count for name, count in self._counts.items() if count},
        )

    def _read(self, step: int) -> list[Example]:
        self._prepared = prepared = _Prepared(step)
        size, streams = self.config.batch.global_batch_size, self.data.streams
        drawn = np.random.RandomState([self.config.optim.seed, step]).choice(len(streams), size, p=self._shares)
        try:
            rows = [
                (number, streams[index], streams[index].take()) for number, index in enumerate(drawn, (step - 1) * size)
            ]
        except UsageError as error:  # the update before this one is still under way
            prepared.faults.append(str(error))
            return []
        prepared.sources = [stream.source(row) for _, stream, row in rows]
        prepared.encoded = self.data.encode_rows(rows[self.world.replica :: self.world.num_replicas])
        for stream, row, fault in prepared.encoded.faults:
            if not self.config.data.skip_bad_rows:
                advice = "Resume with --skip-bad-rows or, once the row is corrected, with --allow-changes."
                prepared.faults.append(f"{stream.source(row, with_line=True)}: {fault}\n{advice}")
        self._mention_once(prepared.encoded)
        return prepared.encoded.examples

    def _mention_once(self, encoded: Encoded) -> None:
        sentences = [f"Some streamed rows {note}." for note in encoded.statistics.notes]
        sentences += [f"A streamed row is dropped because {reason}." for reason in encoded.statistics.dropped]
        if encoded.test_rows:
            sentences.append("Some streamed rows are also test rows, and are left out of training.")
        for sentence in sentences:
            if sentence not in self._said and len(self._said) < 100:
                self._said.add(sentence)
                logger.warning("%s", sentence)

    def position(self) -> dict[str, Any]:
        return {"places": list(map(asdict, self._places)), "counts": self._counts}
