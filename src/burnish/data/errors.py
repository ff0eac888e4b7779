"""What can be wrong with one row."""

REPEATED_PROMPT = "a repeated prompt"  # the one reason for dropping a row that deserves no warning


class RowError(ValueError):
    """Something is wrong with one row. Whoever knows where the row came from adds that."""


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""
