"""Scoring completions: rules, users' functions and weighted sums."""
