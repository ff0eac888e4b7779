"""A GPU's memory running out in a micro-batch, in a form that a pass can be tried again after."""

import torch


class MicroBatchTooLarge(torch.OutOfMemoryError):
    """Raised on all ranks together. The gradients hold an unknown part of the pass."""

    def __init__(self, tokens: int, sequences: int) -> None:
        super().__init__(f"A micro-batch of {tokens:,} tokens does not fit.")
        self.tokens, self.sequences = tokens, sequences
