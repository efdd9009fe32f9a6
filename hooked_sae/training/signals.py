"""Deferral of SIGINT and SIGTERM until the training loop is between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def defer_signals(*signal_numbers: signal.Signals) -> Iterator[list[int]]:
    """Yield a list that collects the deferred signals. A second SIGINT interrupts immediately."""
    received: list[int] = []

    def record_signal(signal_number: int, _: Any) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    previous_handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                if signal.getsignal(signal_number) not in (None, signal.SIG_IGN):
                    previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
