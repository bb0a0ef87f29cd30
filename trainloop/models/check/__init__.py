"""The start-up checks. Begin with self_check.py, which runs the others."""
