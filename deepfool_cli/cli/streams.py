"""stdout carries only the data that was asked for. Everything else goes to stderr."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from ..disk import write_whole
from ..errors import DeepFoolError, WriteError, failing_as, reason


class ClosedPipeError(DeepFoolError):
    exit_code = 141


def one_line(text: str) -> str:
    """File and class names, made safe for a terminal or a log."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def fill_closed_streams() -> None:
    """Or the next file to be opened would take that stream's place. Writing to a closed stdout still fails."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        if descriptor == 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.close(descriptor)
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def is_stdout(path: str) -> bool:
    """Ask before `console` moves it."""
    with suppress(OSError):
        return path == "-" or os.path.samestat(os.stat(path), os.fstat(1))
    return False


def write_through(path: str, data: bytes) -> None:
    """A file is replaced whole. A link or a device stays what it is."""
    with failing_as(WriteError, f"cannot write {path}", OSError):
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)
        else:
            write_whole(os.path.realpath(path), data)


class Console(logging.Handler):
    """Our own way to the real stdout and stderr."""

    def __init__(self, stdout: int, stderr: TextIO, quiet: bool) -> None:
        super().__init__()
        self._stdout, self._stderr = stdout, stderr
        self.stdout_is_terminal = os.isatty(stdout)
        self.shows_progress = not quiet and stderr.isatty()
        self._bar: Any = None

    def write(self, data: bytes | str) -> None:
        view = memoryview(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
        try:
            with self._without_bar():
                while view:
                    view = view[os.write(self._stdout, view) :]
        except BrokenPipeError:
            raise ClosedPipeError from None
        except OSError as error:
            raise WriteError(f"cannot write to standard output: {reason(error)}") from error

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError), self._without_bar():  # a closed log is no reason to stop the work
            self._stderr.write(one_line(record.getMessage()) + "\n")

    def start_progress(self, total: int | None) -> None:
        if self.shows_progress:
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit=" images", file=self._stderr, leave=False, dynamic_ncols=True)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _without_bar(self) -> AbstractContextManager[object]:
        return nullcontext() if self._bar is None else self._bar.external_write_mode(self._stderr)


@contextmanager
def console(quiet: bool = False, verbose: bool = False) -> Iterator[Console]:
    """What libraries and the user's model print goes to stderr, or with `quiet` nowhere.

    That is done to the file descriptors, to catch C code too. stdout is never given back, since their
    threads and exit handlers can outlast the command.
    """
    stdout, stderr = os.dup(1), os.dup(2)
    chatter = os.open(os.devnull, os.O_WRONLY) if quiet else stderr
    os.dup2(chatter, 1)
    os.dup2(chatter, 2)
    if not verbose:
        warnings.simplefilter("ignore")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")

    own = Console(stdout, open(stderr, "w", buffering=1, errors="backslashreplace", closefd=False), quiet)  # noqa: SIM115
    if not own.shows_progress:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("deepfool_cli")
    log.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)
    log.handlers, log.propagate = [own], False
    try:
        yield own
    except BaseException:
        sys.stderr.flush()
        os.dup2(stderr, 2)  # for the error message
        raise
    finally:
        own.end_progress()
