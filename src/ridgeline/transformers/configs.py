"""Keeps the choice of our attention with the one model that made it, in this process and the next."""

import copy
import pkgutil
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from . import attention

FIELD = "_attn_implementation_internal"


def unshare(model: nn.Module) -> None:
    """Gives the model copies of its configurations, since other models may be built on the same objects."""
    copies: dict[int, Any] = {}  # modules that shared an object share its copy
    for module in model.modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, copies) for name, config in held.items()})


class _ImportingName(str):
    """Our attention's name. Unpickling it imports this package, which registers the name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{attention.__name__}:NAME",)


def import_on_unpickling() -> None:
    """A pickled model may hold nothing of ours but that name, which Transformers sets with no hook."""
    stock: Any = PreTrainedConfig.__getstate__

    def get_state(config: PreTrainedConfig) -> Any:
        state = stock(config)
        is_ours = vars(config).get(FIELD) == attention.NAME
        return state | {FIELD: _ImportingName(attention.NAME)} if is_ours else state

    PreTrainedConfig.__getstate__ = get_state  # type: ignore[assignment, method-assign]
