"""Fast LLM inference ops for PyTorch, on NVIDIA GPUs and on CPUs."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ._shield import shielded

if TYPE_CHECKING:
    from . import reference as reference
    from .ops import *  # noqa: F403
else:

    def _load(part: str) -> object:
        import_module("torch")  # here, since it sets up the thread that imports it
        return shielded(lambda: import_module(f".{part}", __name__))

    def __getattr__(name: str) -> object:
        # Lazy, so that commands which need no tensors don't wait for torch. `from ridgeline import index`
        # asks here first, and tools probe for private names.
        if name == "__all__":
            value = [*_load("ops").__all__, "reference"]
        elif name == "reference":
            value = _load(name)
        elif _may_be_op(name) and name in (ops := _load("ops")).__all__:
            value = getattr(ops, name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def _may_be_op(name: str) -> bool:
        return name.isidentifier() and not name.startswith("_") and not find_spec(f".{name}", __name__)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
