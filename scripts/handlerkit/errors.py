"""Failures that the command line shows as a message, without a traceback."""


class Failure(Exception):
    """A failed request, check or push. The message names the cause and the fix."""

    exit_code = 1


class UsageError(Failure):
    """The command line itself is wrong."""

    exit_code = 2
