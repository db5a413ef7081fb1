"""SOL-ExecBench's definition, workload, solution and config files."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, model_validator

from . import expressions

MAX_FILE_BYTES = 64 << 20
MAX_CALLS = 1_000_000
COMPILED_LANGUAGES = frozenset({"cuda_cpp", "cutlass", "cudnn", "cublas"})

Name = Annotated[str, Field(min_length=1)]
Size = Annotated[int, Field(ge=0, lt=2**63)]
Path = tuple[str | int, ...]
Dtype = Literal[
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1",
    "float4_e2m1fn_x2",
    "int64",
    "int32",
    "int16",
    "int8",
    "bool",
]
Language = Literal[
    "pytorch", "triton", "cute_dsl", "cutile", "cudnn_frontend", "cuda_cpp", "cutlass", "cudnn", "cublas"
]


class FieldError(ValueError):
    """A fault that involves more than one field, with the path of the one to mend."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class Model(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, str_max_length=MAX_FILE_BYTES)


class ConstAxis(Model):
    type: Literal["const"]
    value: Size
    description: str | None = None


class VarAxis(Model):
    type: Literal["var"]
    description: str | None = None


class ExprAxis(Model):
    type: Literal["expr"]
    expression: Name
    description: str | None = None


class TensorSpec(Model):
    shape: list[Name] | None  # None for a Python scalar
    dtype: Dtype
    description: str | None = None

    def sizes(self, axes: Mapping[str, int]) -> list[int]:
        return [int(size) if size.isdecimal() else axes[size] for size in self.shape or ()]


class Definition(Model):
    name: Name
    op_type: str | None = None
    description: str | None = None
    hf_id: str | None = None
    axes: dict[Name, Annotated[ConstAxis | VarAxis | ExprAxis, Field(discriminator="type")]]
    inputs: dict[Name, TensorSpec]
    outputs: Annotated[dict[Name, TensorSpec], Field(min_length=1)]
    reference: Name
    custom_inputs_entrypoint: str | None = None

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        known = {name for name, axis in self.axes.items() if not isinstance(axis, ExprAxis)}
        for name, axis in self.axes.items():
            if isinstance(axis, ExprAxis):
                try:
                    if unknown := set(expressions.names(axis.expression)) - known:
                        raise ValueError(f"{min(unknown)!r} is not an axis defined before this one")
                except ValueError as error:
                    raise FieldError(("axes", name, "expression"), str(error)) from None
                known.add(name)
        for side, tensors in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, tensor in tensors.items():
                for size in tensor.shape or ():
                    if size not in known and not (size.isdecimal() and len(size) < 19):
                        raise FieldError((side, name, "shape"), f"expected an axis or a number, got {size!r}")
        for name in self.inputs:
            if name in self.axes or name in self.outputs:
                raise FieldError(("inputs", name), "an axis or an output has the same name")
        return self

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        try:
            body = ast.parse(self.reference).body
        except SyntaxError as error:
            raise FieldError(("reference",), f"{error.msg} (line {error.lineno} of the source)") from None
        functions = {node.name: node.args for node in body if isinstance(node, ast.FunctionDef)}
        if "run" not in functions:
            raise FieldError(("reference",), "expected a top-level function named run")
        taken = [argument.arg for argument in (*functions["run"].posonlyargs, *functions["run"].args)]
        if taken != list(self.inputs):
            expected = f"run({', '.join(self.inputs)})"
            raise FieldError(("reference",), f"expected {expected}, got run({', '.join(taken)})")
        if self.custom_inputs_entrypoint and self.custom_inputs_entrypoint not in functions:
            message = f"the reference has no top-level function {self.custom_inputs_entrypoint!r}"
            raise FieldError(("custom_inputs_entrypoint",), message)
        return self

    def resolve(self, given: Mapping[str, int]) -> dict[str, int]:
        """The axes' values. As in SOL-ExecBench, a workload outranks a constant but not an expression."""
        values = {name: axis.value for name, axis in self.axes.items() if isinstance(axis, ConstAxis)}
        values |= given
        tensors = (*self.inputs.values(), *self.outputs.values())
        sizes = [size for tensor in tensors for size in tensor.shape or () if not size.isdecimal()]
        for name, axis in self.axes.items():
            if isinstance(axis, ExprAxis):
                _require(expressions.names(axis.expression), values)
                try:
                    values[name] = expressions.resolve(axis.expression, values)
                except ValueError as error:
                    raise FieldError(("axes", name), str(error)) from None
        _require(sizes, values)
        for name in sizes:
            if values[name] < 0:
                raise FieldError(("axes", name), f"expected a size from 0 up, got {values[name]}")
        return values


def _require(axes: list[str], values: Mapping[str, int]) -> None:
    for name in axes:
        if name not in values:
            raise FieldError(("axes", name), "missing")


class RandomInput(Model):
    type: Literal["random"]


class CustomInput(Model):
    type: Literal["custom"]


class ScalarInput(Model):
    type: Literal["scalar"]
    value: int | float | bool


class SafetensorsInput(Model):
    type: Literal["safetensors"]
    path: Name
    tensor_key: Name


class Tolerance(Model):
    max_atol: NonNegativeFloat = 0.01
    max_rtol: NonNegativeFloat = 0.01
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_error_cap: NonNegativeFloat | None = None
    allow_negative_inf: bool = False


class Workload(Model):
    uuid: Name
    axes: dict[Name, Size]
    inputs: dict[
        Name,
        Annotated[RandomInput | CustomInput | ScalarInput | SafetensorsInput, Field(discriminator="type")],
    ]
    tolerance: Tolerance = Field(default_factory=Tolerance)

    def check_against(self, definition: Definition) -> None:
        definition.resolve(self.axes)
        has_custom = any(isinstance(source, CustomInput) for source in self.inputs.values())
        for name, source in self.inputs.items():
            if name not in definition.inputs:
                continue
            if has_custom and not isinstance(source, CustomInput):
                raise FieldError(("inputs", name), f"a {source.type} input can't be mixed with custom ones")
            if has_custom and not definition.custom_inputs_entrypoint:
                raise FieldError(("inputs", name), "the definition has no custom_inputs_entrypoint")
            if isinstance(source, ScalarInput) and definition.inputs[name].shape:
                raise FieldError(("inputs", name), "the definition makes it a tensor, not a scalar")


class Source(Model):
    path: Name
    content: str | None = None  # until it is read from beside solution.json

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        path = PurePosixPath(self.path)
        if path.is_absolute() or ".." in path.parts or not path.parts or not self.path.isprintable():
            raise FieldError(("path",), f"expected a relative path without '..', got {self.path!r}")
        return self


class CompileOptions(Model):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class Spec(Model):
    languages: Annotated[list[Language], Field(min_length=1)]
    target_hardware: Annotated[list[Name], Field(min_length=1)]
    entry_point: Name
    destination_passing_style: bool | None = True  # None: the function's signature decides
    dependencies: list[str] = []
    binding: Literal["torch"] | None = None
    compile_options: CompileOptions | None = None

    @property
    def is_compiled(self) -> bool:
        return not COMPILED_LANGUAGES.isdisjoint(self.languages)


class Solution(Model):
    name: Name
    definition: Name
    author: str
    description: str | None = None
    spec: Spec
    sources: Annotated[list[Source], Field(min_length=1)]

    @property
    def uses_triton(self) -> bool:
        imported = (module for source in self.sources for module in imported_modules(source.content or ""))
        return not self.spec.is_compiled and "triton" in imported

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.spec.is_compiled and not COMPILED_LANGUAGES.issuperset(self.spec.languages):
            raise FieldError(("spec", "languages"), "Python and C++ languages can't be mixed")
        paths = [PurePosixPath(source.path) for source in self.sources]
        taken = {folder for path in paths for folder in path.parents}
        for index, path in enumerate(paths):
            if path in taken:
                raise FieldError(("sources", index, "path"), f"'{path}' is also another source or its folder")
            taken.add(path)
        file, separator, function = self.spec.entry_point.partition("::")
        if not (separator and function.isidentifier()):
            raise FieldError(
                ("spec", "entry_point"), f"expected file::function, got {self.spec.entry_point!r}"
            )
        if PurePosixPath(file) not in paths:
            raise FieldError(("spec", "entry_point"), f"{file!r} is not among the sources")
        if file.endswith(".py") == self.spec.is_compiled:
            raise FieldError(("spec", "entry_point"), f"{file!r} is not a {self.spec.languages[0]} file")
        return self


class Config(Model):
    warmup_runs: Annotated[int, Field(ge=0, le=MAX_CALLS)] = 10
    iterations: Annotated[int, Field(ge=1, le=MAX_CALLS)] = 50
    lock_clocks: bool = False
    benchmark_reference: bool = True
    seed: Size = 200


def imported_modules(source: str) -> Iterator[str]:
    """The top-level names that Python source imports. Source that doesn't parse fails later, when it runs."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
