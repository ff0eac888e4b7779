"""What a run folder says of itself. `files` writes safely; the rest only reads."""
