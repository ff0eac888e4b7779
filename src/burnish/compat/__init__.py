"""Other tools' configs, flags, data and checkpoints, translated to ours."""
