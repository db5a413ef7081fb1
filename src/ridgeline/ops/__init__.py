"""The ops. Each folder has the public functions, a reference, and a module per back end.

A folder's line below exports the names in its `__all__`: from here, from `ridgeline`, and for each function
its namesake in the folder's `reference.py` from `ridgeline.reference`.
"""

# ruff: noqa: F403

import typing

from .. import _eager
from .fp8 import *
from .merge import *
from .mla import *
from .prefill import *
from .qkv import *
from .routing import *

_eager.resolve_imports(__name__)  # a compiler may be the first to call an op

if not typing.TYPE_CHECKING:  # which would export nothing for a computed list
    __all__ = [name for name, value in sorted(globals().items()) if callable(value) and name[0] != "_"]
