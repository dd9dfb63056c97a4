"""What a command raises to end with one line for the user."""


class UsageError(Exception):
    """The command cannot be done as it was asked."""
