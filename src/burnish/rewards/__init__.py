"""Scoring answers: rules, users' functions and weighted sums."""
