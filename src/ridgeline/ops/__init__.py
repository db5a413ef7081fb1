"""The ops. Each folder has the public functions, a reference, and a module per back end.

The names in a folder's `__all__` are exported from here and from `ridgeline`. For each function, its namesake
in the folder's `reference.py` is exported from `ridgeline.reference`.
"""

# ruff: noqa: F403, F405

import importlib
import pkgutil
import typing

from .. import _eager

if typing.TYPE_CHECKING:  # which can't look into the folders
    from .fp8 import *
    from .merge import *
    from .mla import *
    from .prefill import *
    from .qkv import *
    from .routing import *
else:
    _folders = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    _packages = [importlib.import_module(f".{name}", __name__) for name in _folders]
    _exports = {name: getattr(package, name) for package in _packages for name in package.__all__}
    globals().update(_exports)
    __all__ = list(_exports)

_eager.resolve_imports(__name__)  # a compiler may be the first to call an op
