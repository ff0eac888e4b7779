"""The loop, the optimizer, schedules and checkpoints."""
