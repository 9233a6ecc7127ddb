"""SIGINT, SIGTERM and SIGHUP become an exception."""

import signal


class Interrupted(BaseException):
    """Not KeyboardInterrupt, which Click would turn into exit code 1."""


received: list[int] = []


def raise_on_signals() -> None:
    def handle(number: int, frame: object) -> None:
        received.append(number)
        raise Interrupted

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle)


def die_by_any_received() -> None:
    """A shell ends its loop only if the command died of the signal, and not if it exited with 130."""
    if received:
        signal.signal(received[0], signal.SIG_DFL)
        signal.raise_signal(received[0])
