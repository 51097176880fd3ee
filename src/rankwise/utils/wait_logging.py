"""Log messages that explain a long wait."""

import logging
import threading
import time

WAIT_LOG_INTERVAL_SECONDS = 30.0


class WaitLogger:
    """Logs `message` after WAIT_LOG_INTERVAL_SECONDS, and again each time the elapsed time doubles."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._start_time, self._next_log_seconds = time.monotonic(), WAIT_LOG_INTERVAL_SECONDS

    def log_if_due(self) -> float:
        """Log the message if it is due, and return the elapsed seconds. Call this periodically during the wait."""
        elapsed_seconds = time.monotonic() - self._start_time
        if elapsed_seconds >= self._next_log_seconds:
            self._next_log_seconds = 2 * elapsed_seconds
            logging.getLogger("rankwise").warning("rankwise, after %.0f s: %s", elapsed_seconds, self._message)
        return elapsed_seconds


class WaitLoggingLock:
    """A reentrant lock that logs `message` when acquiring it takes long."""

    def __init__(self, message: str) -> None:
        self._message, self._lock = message, threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            wait_logger = WaitLogger(self._message)
            while not self._lock.acquire(timeout=WAIT_LOG_INTERVAL_SECONDS / 10):
                wait_logger.log_if_due()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def release_for_other_threads(self) -> None:
        """Call this in a forked child."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
