"""Triton's interpreter, corrected where it differs from a GPU.

`TRITON_INTERPRET=1` must be set before Triton is first imported.
"""

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from . import libdevice, numerics, programs


def install(supervise: programs.Supervisor | None = None) -> None:
    """Patch the interpreter for the rest of the process."""
    if not isinstance(tl.sigmoid, InterpretedFunction):
        raise RuntimeError("Triton was imported before TRITON_INTERPRET=1 was set")
    programs.install(supervise)
    numerics.install()
    libdevice.install()
