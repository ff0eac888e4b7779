"""Typed settings, files and overrides. Nothing here imports torch."""
