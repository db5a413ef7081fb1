"""The error for code that this machine can neither run nor emulate."""


class NeedsError(Exception):
    """Names what this machine lacks."""
