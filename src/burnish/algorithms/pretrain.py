"""Pretraining is SFT on every token of plain text."""

from burnish.algorithms.sft import Sft

Pretrain = Sft
