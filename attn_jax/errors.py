"""The error that users see."""


class UserError(ValueError):
    """A mistake in the input, with its place and remedy. The command line prints it without a traceback."""


class DivergedError(UserError):
    """Training has stopped, because its loss is no longer finite."""
