"""Failures that the command line shows as a message, without a traceback."""

from .common.errors import Explained


class Failure(Explained):
    """A failed request, check or push."""

    exit_code = 1


class UsageError(Failure):
    """The command line itself is wrong."""

    kind = "usage"
    exit_code = 2


class RequestFailed(Failure):
    """The platform answers 400, with this message as the `error`."""

    kind = "request-failed"
