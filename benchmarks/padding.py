"""Counts the sizes of pack in a compiled epoch, and their padding: `python -m benchmarks.padding FLAGS`."""

import sys

from trainloop.config.flags import parse_config
from trainloop.data.example import sequences_of
from trainloop.data.packing import pack
from trainloop.models.fast.batch import packed_batch, padded_to_size
from trainloop.models.memory.model import DEVICE_KINDS
from trainloop.training.plan import make_plan

if __name__ == "__main__":
    plan = make_plan(parse_config([*sys.argv[1:], "--output-dir", "unused"]))
    task, data, schedule = plan.task, plan.data, plan.schedule
    max_rows = plan.config.batch.batch_size_per_device
    shares_prefixes = task.language_model.row_shape(data).shared_prefix > 0
    sizes, real, padded = set(), 0, 0
    for step in range(1, schedule.total_steps + 1):
        for examples in pack(data.train.fetch(schedule.rows(step)), DEVICE_KINDS["cuda"].largest_budget, max_rows):
            inputs = packed_batch(sequences_of(examples), shares_prefixes, trim=True).inputs
            fixed = padded_to_size(inputs, shares_prefixes)
            sizes.add(tuple(each.shape for each in [fixed["input_ids"], *fixed["row_bounds"]] if each is not None))
            real += inputs["input_ids"].numel()
            padded += fixed["input_ids"].numel()
    print(f"{schedule.total_steps} updates, {len(sizes)} sizes, {1 - real / padded:.1%} padding.")
