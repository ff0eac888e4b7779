"""The logger, step logs, progress and traces."""
