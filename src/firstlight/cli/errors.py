"""The error that a command reports in one line."""


class UsageError(Exception):
    """The command cannot be done as it was asked."""
