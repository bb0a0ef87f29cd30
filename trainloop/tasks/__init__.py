"""Objectives. Each is a Task plugged into the one loop. Importing this package imports no torch."""
