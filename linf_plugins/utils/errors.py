"""The exception for a user's mistake, as opposed to a bug in this package."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class UsageError(ValueError):
    """Raised for a mistake in an argument, a flag or a file. The message names the cause and the fix.

    The `linf` command prints it as one line, without a traceback.

    Examples:
        >>> try:
        ...     linf_plugins.train("linf_dist_tiny", eps=8)
        ... except linf_plugins.UsageError as error:
        ...     assert "8/255" in str(error)
    """


def _raised_by_this_package(error: BaseException) -> bool:
    """Return True if the library had called back into this package, and the error did not come from timm."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    called = files[2:]  # The first two frames are `as_usage_error` and the function that uses it.
    return any(file.is_relative_to(_PACKAGE) for file in called) and "timm" not in files[-1].parts


@contextmanager
def as_usage_error(what: str, *also: type[Exception]) -> Iterator[None]:
    """Convert the exceptions with which timm and torch reject a user's values into `UsageError`.

    Args:
        what: The start of the message, which says what failed.
        *also: Further exception types to convert.
    """
    converted: tuple[type[Exception], ...] = (AssertionError, RuntimeError, TypeError, ValueError, *also)
    try:
        yield
    except UsageError:
        raise
    except converted as error:
        if _raised_by_this_package(error):
            raise
        raise UsageError(f"{what}: {error}") from error
