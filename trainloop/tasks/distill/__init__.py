"""Distillation: a student learns a teacher's probabilities for each next token."""
