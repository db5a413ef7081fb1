"""Turns source files into a function, and what it returns or raises into outputs or a log."""

import importlib
import importlib.util
import inspect
import os
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..measure import timer
from .emulate.needs import NeedsError
from .messages import Failure
from .sol_format import CompileOptions, Definition, Spec

EXTENSION_NAME = "benchmark_kernel"  # official solutions may spell it out in PYBIND11_MODULE
COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
CPU_LANGUAGES = ("pytorch", "triton", "cuda_cpp")
NO_GPU_WORDS = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "No CUDA GPUs",
    "dummy base class",
    "requires CUDA",
    "CUDA is not available",
    "CUDA is required",
)
MAX_LOG_CHARACTERS = 8000


def import_file(folder: Path, file: str) -> ModuleType:
    """Imports it by its dotted name if that is free, so that it can import its neighbours relatively."""
    sys.path.insert(0, str(folder))
    parts = Path(file).with_suffix("").parts
    if parts[0] not in sys.modules and not any("." in part for part in parts):
        return importlib.import_module(".".join(parts))
    spec = importlib.util.spec_from_file_location("_evaluated", folder / file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_entry_point(spec: Spec, folder: Path, device: torch.device) -> Callable[..., Any]:
    if device.type == "cpu" and (languages := [name for name in spec.languages if name not in CPU_LANGUAGES]):
        raise NeedsError(f"an NVIDIA GPU for {languages[0]}")
    file, _, name = spec.entry_point.partition("::")
    try:
        module = _build(spec, folder, device) if spec.is_compiled else import_file(folder, file)
    except SyntaxError as error:
        raise Failure("COMPILE_ERROR", describe(error)) from None
    function = getattr(module, name, None)
    if not callable(function):
        raise Failure("COMPILE_ERROR", f"{file} has no function named {name}")
    return function  # type: ignore[no-any-return]


def _build(spec: Spec, folder: Path, device: torch.device) -> Any:
    sources = sorted(path for path in folder.rglob("*") if path.suffix in COMPILED_SUFFIXES)
    options = spec.compile_options or CompileOptions()
    link_flags = options.ld_flags
    if device.type == "cpu":
        if any(path.suffix == ".cu" for path in sources):
            raise NeedsError("an NVIDIA GPU and nvcc for its CUDA sources")
        link_flags = [flag for flag in link_flags if flag != "-lcuda"]
    from torch.utils import cpp_extension

    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # ninja, if the environment isn't active
    for tool in ("ninja", cpp_extension.get_cxx_compiler()):
        if not shutil.which(tool):
            raise NeedsError(f"{tool} on the PATH")
    if device.type == "cuda":
        if cpp_extension.CUDA_HOME is None:
            raise NeedsError("the CUDA toolkit: put nvcc on the PATH or set CUDA_HOME")
        major, minor = torch.cuda.get_device_capability(device)
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}" + "a" * (major in (9, 10)))
        link_flags = [*link_flags, f"-L{cpp_extension.CUDA_HOME}/lib64/stubs"]
    cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
    if "cutlass" in spec.languages and not cutlass.is_dir():
        raise NeedsError("CUTLASS: set CUTLASS_DIR")
    build = folder.with_name("build")
    build.mkdir(exist_ok=True)
    try:
        return cpp_extension.load(
            EXTENSION_NAME,
            list(map(str, sources)),
            extra_cflags=options.cflags,
            extra_cuda_cflags=options.cuda_cflags,
            extra_ldflags=link_flags,
            extra_include_paths=list(map(str, (folder, cutlass / "include", cutlass / "tools/util/include"))),
            build_directory=str(build),
            with_cuda=device.type == "cuda",
        )
    except (RuntimeError, ImportError) as error:
        log = str(error).replace(f"{folder}/", "")
        complaints = [line for line in log.splitlines() if "error:" in line or "error #" in line]
        cause = (complaints or log.splitlines())[0]
        raise Failure("COMPILE_ERROR", f"{cause}\n{log[-MAX_LOG_CHARACTERS:]}") from None


def takes_destinations(function: Callable[..., Any], definition: Definition) -> bool:
    """Whether it can't be called with the inputs alone, but can with the outputs after them."""
    inputs, outputs = list(definition.inputs), list(definition.outputs)
    for names in (inputs, inputs + outputs):
        try:
            inspect.signature(function).bind(*names)
        except TypeError:
            continue
        except ValueError:  # a built-in without a signature
            pass
        return names is not inputs
    expected = f"run({', '.join(inputs)}) or run({', '.join(inputs + outputs)})"
    raise Failure("COMPILE_ERROR", f"expected {expected}, got run{inspect.signature(function)}")


def as_outputs(result: Any, dtypes: Mapping[str, torch.dtype], device: torch.device) -> list[Tensor]:
    """Takes a tensor or a scalar, a sequence of them, or a dict by output name."""
    values: list[Any]
    # A subclass's own methods could compute the outputs now, after the timer has stopped.
    if isinstance(result, dict):
        values = [dict.get(result, name) for name in dtypes]
    elif isinstance(result, tuple):
        values = list(tuple.__iter__(result))
    else:
        values = list.copy(result) if isinstance(result, list) else [result]
    if len(values) != len(dtypes):
        raise ValueError(f"expected {len(dtypes)} outputs ({', '.join(dtypes)}), got {len(values)}")
    for index, (name, dtype) in enumerate(dtypes.items()):
        if isinstance(values[index], int | float):
            values[index] = torch.tensor(values[index], dtype=dtype, device=device)
        elif not isinstance(values[index], Tensor):
            raise TypeError(f"expected a tensor for {name}, got {type(values[index]).__name__}")
    return values


def describe(error: BaseException) -> str:
    """The cause in one line, then the traceback without the evaluator's own frames."""
    message = str(error).strip()
    if isinstance(error, NeedsError):
        return f"needs {message}"
    if isinstance(error, ModuleNotFoundError) and error.name:
        cause = f"needs the Python module {error.name}"
    elif any(words in message for words in NO_GPU_WORDS):
        cause = f"needs an NVIDIA GPU ({message.splitlines()[0]})"
    else:
        cause = timer.one_line(error)
    try:
        report = traceback.TracebackException.from_exception(error)
    except ImportError:  # Python 3.15 imports a missing module's parent, to look for a hint
        return cause
    ours = (
        str(Path(__file__).parent),
        timer.__file__,
        str(Path(importlib.__file__).parent),
        "<frozen importlib",
    )
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    has_more = report.stack or "\n" in message or isinstance(error, SyntaxError)
    details = "".join(report.format())[-MAX_LOG_CHARACTERS:] if has_more else ""
    return f"{cause}\n{details}".strip().encode(errors="replace").decode()
