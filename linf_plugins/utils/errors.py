"""A user's mistake, told apart from a bug of ours."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class UsageError(ValueError):
    """A mistake in an argument, a flag or a file. The message names the cause.

    The `linf` command prints it as one line. An exception of another type is a bug, and keeps its traceback.

    Example:
        >>> try:
        ...     linf_plugins.train("linf_dist_tiny", eps=8)
        ... except linf_plugins.UsageError as error:
        ...     assert "8/255" in str(error)
    """


def _is_ours(error: BaseException) -> bool:
    """Whether the library that we called had called back into this package, and was not itself the one to object."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    called = files[2:]  # the first two frames are `as_usage_error` and the function that uses it
    return any(file.is_relative_to(_PACKAGE) for file in called) and "timm" not in files[-1].parts


@contextmanager
def as_usage_error(what: str, *also: type[Exception]) -> Iterator[None]:
    """Around a library call that takes the user's values. timm and torch refuse them with exceptions of many types."""
    refusals: tuple[type[Exception], ...] = (AssertionError, RuntimeError, TypeError, ValueError, *also)
    try:
        yield
    except UsageError:
        raise
    except refusals as error:
        if _is_ours(error):
            raise
        raise UsageError(f"{what}: {error}") from error
