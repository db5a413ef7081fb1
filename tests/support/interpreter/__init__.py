"""The package's corrected Triton interpreter, made stricter than a GPU.

`TRITON_INTERPRET=1` must be set before Triton is first imported; `tests/conftest.py` does that.
"""

import functools

from ridgeline.evaluate.emulate import interpreter

from . import launch, memory


@functools.cache
def install():
    """Patch the interpreter for the rest of the process."""
    interpreter.install(launch.supervise)
    memory.install()
