"""Disturbs a process's first call in the given way while it imports each of the given modules."""

import os
import signal
import sys
import threading

import torch

import ridgeline as rl


def call():
    ones, lse = torch.ones(1, 1, 16), torch.zeros(1, 1)
    assert rl.merge_attention(ones, lse, 3 * ones, lse)[0].mean() == 2


def on_import(modules, disturb):
    def hook(event, arguments):
        if event == "import" and modules and arguments[0] == modules[0]:
            del modules[0]
            disturb()

    sys.addaudithook(hook)


def interrupt(modules):
    handled = threading.Semaphore(0)

    def handle(*_):
        handled.release()
        raise KeyboardInterrupt

    def send():
        # Repeated, since a signal that arrives just before a thread blocks doesn't wake it.
        while signal.pthread_kill(threading.main_thread().ident, signal.SIGINT) or not handled.acquire(
            timeout=5
        ):
            pass

    signal.signal(signal.SIGINT, handle)
    count = len(modules)
    on_import(modules, send)
    for _ in range(count):
        try:
            call()
        except KeyboardInterrupt:
            continue
        raise AssertionError(f"{modules} were not imported")
    call()


def fork(modules):
    reached, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)
    on_import(modules, lambda: reached.set() or forking.wait())
    threading.Thread(target=call).start()
    assert reached.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    {"interrupt": interrupt, "fork": fork}[sys.argv[1]](sys.argv[2:])
