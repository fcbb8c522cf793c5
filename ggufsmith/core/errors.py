"""The one kind of error that is the input's fault and not a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message is one line that names the file and the cause."""


class Unsupported(InputError):
    """A model whose config rules it out."""


class Gated(InputError):
    """A hub model that this user may not download."""


class Missing(InputError):
    """A model that is neither here nor on the hub."""


# What a value of the wrong kind, deep in a user's JSON, comes out as.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError)


@contextmanager
def blame(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """Report exceptions of these kinds, such as a library's parse errors, as faults of `source`."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if isinstance(error, KeyError):
            cause = f"{cause} is missing"
        raise InputError(f"{source}: {' '.join(cause.split())}") from error
