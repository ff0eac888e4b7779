"""What can be wrong with one row."""


class RowError(ValueError):
    """Something is wrong with one row. Whoever knows where the row came from adds that."""


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped, and counted under this reason."""
