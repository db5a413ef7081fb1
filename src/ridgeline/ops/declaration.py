"""Derives from an op's Python signature everything else that would list its arguments.

Inside the package, and in PyTorch's schema, the arguments are flat: the tensors in the signature's order,
then the options. A parameter's annotation says what it becomes:

    Tensor                          a tensor
    Written                         a tensor that the op writes to
    Tensor | a named tuple of them  a tensor for each field, such as `q_weight`, then `q_scale` or None
    bool, int, float, str, dtype    an option

Each may also allow None. A parameter named `out` is none of these: it receives the first output.
"""

import functools
import inspect
import linecache
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import torch
from torch import Tensor

Written = Annotated[Tensor, "written"]
Arguments = Any  # a named tuple of an op's flat arguments, then `out`

_OPTION_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}


class _Flat(NamedTuple):
    name: str
    kind: Any
    is_optional: bool


class Declaration:
    """An op's annotated function, and what follows from it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        self._parameters = {name: _members(p.annotation) for name, p in self._signature.parameters.items()}
        self._has_out = self._parameters.pop("out", None) is not None
        flat = [item for name, kinds in self._parameters.items() for item in _flatten(name, kinds)]
        self._tensors = [item for item in flat if item.kind not in _OPTION_TYPES]
        self._options = [item for item in flat if item.kind in _OPTION_TYPES]
        self._numbers = [
            (at, item.kind) for at, item in enumerate(self._options) if item.kind in (int, float)
        ]

        self.package = function.__module__
        self.tensor_names = [item.name for item in self._tensors]
        self.written = [place for place, item in enumerate(self._tensors) if item.kind == Written]
        names = [*self.tensor_names, *(item.name for item in self._options), "out"]
        self.arguments: Callable[..., Arguments] = namedtuple("Arguments", names, defaults=[None])  # type: ignore[misc]
        self._places = [(name, names.index(name)) for name in self._signature.parameters]

    def schema(self) -> str:
        def describe(item: _Flat) -> str:
            kind = f"Tensor({item.name}!)" if item.kind == Written else _OPTION_TYPES.get(item.kind, "Tensor")
            return f"{kind}{'?' * item.is_optional} {item.name}"

        # torch.compile can't handle a list of outputs from an op that writes to an input.
        results = f"({', '.join(['Tensor'] * self._count_outputs())})" if self.written else "Tensor[]"
        arguments = ", ".join(map(describe, self._tensors + self._options))
        return f"{self._function.__name__}({arguments}) -> {results}"

    def _count_outputs(self) -> int:
        result = self._signature.return_annotation
        if result is None or result is Tensor:
            return int(result is Tensor)
        if len(_members(result)) > 1:
            raise TypeError(f"expected an op that writes to an input to have fixed outputs, got {result}")
        return len(get_args(result) or result._fields)

    def convert(self, options: Sequence[Any]) -> tuple[Any, ...]:
        """Turns checked options into the schema's types: a NumPy scalar, say, or an int given for a float."""
        converted = list(options)
        for place, kind in self._numbers:
            if (value := options[place]) is not None and type(value) is not kind:
                converted[place] = kind(value)
        return tuple(converted)

    def allocate(self, arguments: Arguments) -> list[Tensor]:
        """Runs the function's own body."""
        return as_outputs(self._function(**{name: arguments[place] for name, place in self._places}))

    def forward_to(self, run: Callable[..., list[Tensor]]) -> Any:
        """Makes a function with the declared signature that returns `run(tensors, options, out)`'s outputs.

        It is compiled from text, as a dataclass's methods are: sorting `*args` would outlast a small kernel.
        """
        function, tensors, tuples = self._function, [], {}
        for name, kinds in self._parameters.items():
            if fields := _find_tuple(kinds):
                tuples[f"{name}_type"], bare = fields, f"({name}{', None' * (len(fields._fields) - 1)},)"
                tensors.append(f"*({name} if isinstance({name}, {name}_type) else {bare})")
            elif name in self.tensor_names:
                tensors.append(name)
        options, out = "".join(f"{item.name}, " for item in self._options), "out" if self._has_out else None
        parameters = [inspect.Parameter(p.name, p.kind) for p in self._signature.parameters.values()]
        source = f"""
def enclose(_run, _finish, {", ".join(tuples)}):
    def {function.__name__}{inspect.Signature(parameters)}:
        return _finish(_run(({", ".join(tensors)},), ({options}), {out}))
    return {function.__name__}
"""
        defined: dict[str, Any] = {}
        filename = f"<{self.package}.{function.__name__}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)  # for `inspect`
        exec(compile(source, filename, "exec"), function.__globals__, defined)
        result = _find_tuple([self._signature.return_annotation])
        finish = as_result if result is None else lambda outputs: result(*outputs)
        public: Any = functools.update_wrapper(defined["enclose"](run, finish, **tuples), function)
        public.__defaults__, public.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        del public.__wrapped__  # unwrapping would give a function that only allocates
        return public


def as_result(outputs: Sequence[Tensor]) -> Any:
    """None, a tensor or a tuple, as a function returns them."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


def as_outputs(result: Any) -> list[Tensor]:
    return [] if result is None else [result] if isinstance(result, Tensor) else list(result)


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _find_tuple(kinds: Sequence[Any]) -> Any:
    return next((kind for kind in kinds if hasattr(kind, "_fields")), None)


def _flatten(name: str, kinds: tuple[Any, ...]) -> Iterator[_Flat]:
    fields = _find_tuple(kinds)
    plain = [kind for kind in kinds if kind is not NoneType and kind is not fields]
    if len(plain) != 1 or plain[0] not in ((Tensor,) if fields else (Tensor, Written, *_OPTION_TYPES)):
        raise TypeError(f"{name}: expected the annotation of a tensor or of an option, got {kinds}")
    yield _Flat(name, plain[0], NoneType in kinds)
    if fields:
        prefix = name[: name.rfind("_") + 1]
        yield from (_Flat(prefix + field, Tensor, True) for field in fields._fields[1:])
