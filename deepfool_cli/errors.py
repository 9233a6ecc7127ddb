"""The failures that users are expected to meet. Each carries its exit code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DeepFoolError(Exception):
    exit_code = 1


class UsageError(DeepFoolError, ValueError):
    """The work cannot start as it was asked for."""

    exit_code = 2


class AdviceError(UsageError):
    """Its message goes on, over several lines, with text for the user to copy."""


class WriteError(DeepFoolError):
    exit_code = 74


class BusyError(DeepFoolError):
    """Another run holds the output folder."""

    exit_code = 75


class ImageError(DeepFoolError, ValueError):
    """One image cannot be used. It gets an `error` row and the others go on."""


class UnseenMaskError(ImageError):
    """Whether a mask reaches the model's crop depends on the image's size."""


def reason(error: BaseException) -> str:
    """The first line of a library's exception, for use inside our own one-line message."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return "KeyError: " * isinstance(error, KeyError) + text.splitlines()[0]  # whose text is only the key


@contextmanager
def failing_as(
    ours: type[DeepFoolError], what: str, caught: type[Exception] | tuple[type[Exception], ...] = Exception
) -> Iterator[None]:
    """Reports a failure as "what: reason". Decoders and the user's code can raise anything, so the default is wide."""
    try:
        yield
    except ours:
        raise
    except caught as error:
        raise ours(f"{what}: {reason(error)}") from error


def some_of(items: Iterable[str], most: int = 4) -> str:
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def did_you_mean(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), n=3)
    return f" (did you mean {', '.join(near)}?)" if near else ""
