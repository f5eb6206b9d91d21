"""The exceptions that gpulane raises."""

import builtins


class Error(Exception):
    """The base of the others."""


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting is wrong, or past a limit."""


class WrongTypeError(InvalidArgumentError, TypeError):
    """An object is not an array, a stream or an integer where one is needed."""


class RefusedError(Error):
    """An access lies outside its region or lacks the right, or the region is gone."""


class PeerError(Error, ConnectionError):
    """A peer or a rank cannot be reached, has left, or has failed."""


class TimeoutError(Error, builtins.TimeoutError):
    """A deadline has passed."""


class CancelledError(Error):
    """The request was cancelled."""


class CudaError(Error):
    """The CUDA driver is missing, or one of its calls has failed."""
