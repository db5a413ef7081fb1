"""Keeps the choice of our attention with the one model that made it, in this process and the next.

Transformers holds the choice in a configuration that other models may be built on. So the model gets a twin:
an object of the same class, with a choice of its own, that shares every other setting with the original.
"""

import copy
import gc
import weakref
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from .attention_function import NAME

# The choice, and the mark that `set_attn_implementation` leaves while it makes one.
UNSHARED = ("_attn_implementation_internal", "_attn_was_changed")

# Each configuration's twins and itself, by id: it has no hash, and its attributes would be saved.
_twins: dict[int, weakref.WeakValueDictionary[int, PreTrainedConfig]] = {}


def choose_attention(model: nn.Module, configs: Iterable[PreTrainedConfig]) -> None:
    """Puts twins that name our attention in place of the configurations, and of any that contain them."""
    twins = {key: _twin(config) for key, config in {id(config): config for config in configs}.items()}
    for twin in twins.values():
        twin._attn_implementation = {"": NAME}  # a bare name would switch the models inside too

    def replacements(holder: object) -> dict[str, PreTrainedConfig]:
        held = {name: value for name, value in vars(holder).items() if isinstance(value, PreTrainedConfig)}
        for config in held.values():
            if inner := replacements(config):
                if id(config) not in twins:
                    twins[id(config)] = _twin(config)
                vars(twins[id(config)]).update(inner)
        return {name: twins[id(config)] for name, config in held.items() if id(config) in twins}

    # An outer model builds masks for an inner one, as `generate` does for a static cache.
    changes = [(module, replacements(module)) for module in (*model.modules(), *_modules_around(model))]
    for module, held in changes:
        vars(module).update(held)


def _modules_around(module: nn.Module) -> list[nn.Module]:
    """A module has no link to its parents, so the garbage collector is asked for them."""
    found: dict[int, nn.Module] = {}
    level = [module]
    while tables := [table for table in gc.get_referrers(*level) if isinstance(table, dict)]:
        # A parent refers to its `_modules` directly, or through its `__dict__`.
        holders = gc.get_referrers(*tables)
        if states := [state for state in holders if isinstance(state, dict) and "_modules" in state]:
            holders += gc.get_referrers(*states)
        parents = {
            id(holder): holder
            for holder in holders
            if issubclass(type(holder), nn.Module)
            and id(holder) not in found
            and any(vars(holder).get("_modules") is table for table in tables)
        }
        if not parents:
            break
        found |= parents
        level = list(parents.values())
    return list(found.values())


def _twin(config: PreTrainedConfig) -> PreTrainedConfig:
    _share_writes(type(config))  # type: ignore[arg-type]  # a class is hashable
    twin = copy.copy(config)
    group = _twins.get(id(config), weakref.WeakValueDictionary())
    for member in (config, twin):
        if id(member) not in group:
            group[id(member)], _twins[id(member)] = member, group
            weakref.finalize(member, _twins.pop, id(member))
    return twin


@cache
def _share_writes(kind: Any) -> None:
    """Only writes are hooked, so a forward pass reads a twin as it would any configuration."""

    def shared(write: Callable[..., None]) -> Callable[..., None]:
        @wraps(write)
        def write_to_all(config: PreTrainedConfig, *args: Any) -> None:
            write(config, *args)
            if not torch.compiler.is_dynamo_compiling() and id(config) in _twins:
                _update_twins(config)

        return write_to_all

    kind.__setattr__, kind.__delattr__ = shared(kind.__setattr__), shared(kind.__delattr__)


def _update_twins(config: PreTrainedConfig) -> None:
    settings = vars(config)
    for theirs in [vars(twin) for twin in _twins[id(config)].values() if twin is not config]:
        for name in theirs.keys() - settings.keys() - {*UNSHARED}:
            del theirs[name]
        for name, value in settings.items():
            # An inner configuration that has a twin keeps it.
            if name not in UNSHARED and id(theirs.get(name)) not in _twins.get(id(value), ()):
                theirs[name] = value


def unpickled(state: dict[str, Any]) -> dict[str, Any]:
    """A pickle that names this function imports the package, which registers our attention."""
    return state


class _ImportingState(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (dict(self),)


def import_on_unpickling() -> None:
    """A pickled model may hold nothing of ours but the attention's name, which is set with no hook."""
    stock: Any = PreTrainedConfig.__getstate__

    def get_state(config: PreTrainedConfig) -> Any:
        state = stock(config)
        return _ImportingState(state) if getattr(config, "_attn_implementation", None) == NAME else state

    PreTrainedConfig.__getstate__ = get_state  # type: ignore[assignment, method-assign]
