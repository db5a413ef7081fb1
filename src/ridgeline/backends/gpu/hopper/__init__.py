"""What the sm_90 kernels in Gluon, Triton's explicit dialect, share.

Gluon is experimental, so a kernel written in it is imported only when it is about to be used.
"""

from functools import cache
from importlib import import_module

# Launch options for a producer and two consumers. These three warpgroups start with equal shares of the
# 65,536 registers, and the producer then gives up most of its own.
THREE_WARPGROUPS = {"num_warps": 4, "maxnreg": 168}


@cache
def is_importable() -> bool:
    """Whether this release of Triton still has every name that those kernels use."""
    try:
        import_module(".common", __name__)
    except (ImportError, AttributeError):
        return False
    return True
