"""Notes, logs, progress and traces."""
