"""Timers, progress and metrics."""
