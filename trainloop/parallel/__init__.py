"""Several processes: starting them, talking between them, and the engines. Importing it imports no torch."""
