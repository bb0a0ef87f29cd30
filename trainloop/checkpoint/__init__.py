"""Training state on disk: the output folder, checkpoints and their retention."""
