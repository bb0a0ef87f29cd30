"""Every Python that a test starts imports this first. Collecting garbage rarely takes seconds off its start."""

import gc

gc.set_threshold(500_000)
