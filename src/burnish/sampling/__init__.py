"""Drawing completions from a model."""
