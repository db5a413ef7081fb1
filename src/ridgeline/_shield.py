"""Runs imports and compilations to their end. One that is cut short leaves its libraries unusable."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

# Hooks run in reverse, so ours waits for the work before `logging`, which `Future` imports, locks itself.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _reset_lock = _lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset_lock)


def shielded[Result](work: Callable[[], Result]) -> Result:
    """Does the work, one piece at a time, where neither a signal nor a fork can interrupt it.

    Signal handlers raise in the main thread, so the work has its own: Ctrl-C ends only the wait for it.
    A fork waits for it. The work must not call this function.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with _lock:
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="ridgeline-loader", daemon=False)
    thread.start()
    thread.join()
    return outcome.result()
