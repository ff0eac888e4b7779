"""One model under any parallel layout: its forward and backward passes, and its optimizers."""
