"""Objectives on answers that are ranked or judged: DPO, KTO and grouped preference optimisation."""
