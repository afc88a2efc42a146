"""The errors that a user can act on. Their text is shown as it is, with no traceback."""


class AfterpodError(Exception):
    """Something outside afterpod is wrong. The message names it, and says how to fix it."""


class UsageError(AfterpodError):
    """The settings contradict each other or cannot be read."""


class WaitTimeoutError(AfterpodError):
    """The target had not ended when the timeout passed."""
