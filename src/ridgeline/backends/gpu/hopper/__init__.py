"""Kernels for sm_90 in Gluon, Triton's explicit dialect, where plain Triton measurably falls short.

Gluon is experimental, so it is imported only when one of these kernels is about to be used.
"""

from functools import cache
from types import SimpleNamespace

from ...._eager import resolve_imports


@cache
def kernels() -> SimpleNamespace:
    from . import mla, prefill, projection

    resolve_imports(__name__)
    return SimpleNamespace(mla=mla, prefill=prefill, projection=projection)


@cache
def is_importable() -> bool:
    """Whether this release of Triton still has every name that the kernels import."""
    try:
        kernels()
    except (ImportError, AttributeError):
        return False
    return True
