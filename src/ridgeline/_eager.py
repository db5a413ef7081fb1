"""Undoes Python's lazy imports, which compilers can't see through.

Numba, Triton and `torch.compile` read a function's globals from their dict, where a lazy import is a mere
placeholder. Ops and routines also register themselves as their modules run.
"""

import sys


def resolve_imports(*packages: str) -> None:
    """Makes every import that the loaded modules of these packages have put off, and so on from there."""
    done: set[str] = set()
    while pending := [name for name in list(sys.modules) if name.startswith(packages) and name not in done]:
        for module in filter(None, map(sys.modules.get, pending)):
            for attribute in list(vars(module)):
                getattr(module, attribute)  # replaces a placeholder with the real thing
        done.update(pending)
