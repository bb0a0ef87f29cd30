"""Objectives on several answers to one prompt: grouped preference optimisation, and DPO."""
