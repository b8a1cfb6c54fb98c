"""SIGTERM and Ctrl-C, turned into an orderly stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

REPEAT_SECONDS = 1  # wrappers such as `timeout` deliver one signal twice


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work."""

    def __init__(self, number: int, message: str = "interrupted.") -> None:
        super().__init__(message)
        self.exit_code = 128 + number


class Saved(Interrupted):
    """A signal stopped training, on every host, after a checkpoint was saved."""


@contextmanager
def stop_signals(*, deferred: bool = False) -> Iterator[list[int]]:
    """Inside, either signal raises `Interrupted`, so that temporary files are removed.

    If `deferred`, it only joins the list, for the caller to act on; a second Ctrl-C still raises.
    """
    received: list[int] = []
    moments: list[float] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        moments.append(time.monotonic())
        insists = number == signal.SIGINT and moments[-1] - moments[0] > REPEAT_SECONDS
        if insists or (not deferred and len(received) == 1):
            raise Interrupted(number)

    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    except Exception:
        if received and not deferred:  # DuckDB reports a signal as an error of its own
            raise Interrupted(received[0]) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
