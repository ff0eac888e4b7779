"""What a run folder says of itself. Nothing here writes to one."""
