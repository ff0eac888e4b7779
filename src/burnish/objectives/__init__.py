"""Losses and advantages: tensors in, tensors out."""
