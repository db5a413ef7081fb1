"""Draws a workload's inputs by SOL-ExecBench's rules."""

import math
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from ..measure.hardware import dtype_name
from .emulate.fp4 import FP4, pack_fp4
from .files import find_tensors
from .sol_format import CustomInput, Definition, SafetensorsInput, ScalarInput, TensorSpec, Workload

# A CPU takes seconds to draw a large tensor, so one of over 4 × PERIOD values repeats after PERIOD, a prime.
PERIOD = 1_048_573

GIT_LFS = b"version https://git-lfs"

UNIFORM_RANGES = {"A": (-1, -0.001), "A_log": (-5, -1), "g": (-5, 0), "A_cumsum": (-0.1, 0)}
BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
BINARY_WORDS = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
SOFTMAX_NAMES = ("attn_weights", "attention_weights", "routing_weights")


def torch_dtype(name: str) -> torch.dtype:
    return FP4 if name.startswith("float4") else getattr(torch, name)


def seed_everything(seed: int, device: torch.device) -> None:
    """Custom inputs may come from any of these generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class WorkloadInputs:
    def __init__(
        self,
        definition: Definition,
        workload: Workload,
        device: torch.device,
        folders: list[Path],
        custom: Callable[..., dict[str, Any]] | None,
    ) -> None:
        self._definition, self._workload, self._device = definition, workload, device
        self._axes = definition.resolve(workload.axes)
        sources = {name: workload.inputs.get(name) for name in definition.inputs}
        self._custom = custom if any(isinstance(source, CustomInput) for source in sources.values()) else None
        self._stored = {
            name: self._load(name, source, folders)
            for name, source in sources.items()
            if isinstance(source, SafetensorsInput)
        }
        self._draws = {
            name: _RandomInput(name, spec.sizes(self._axes), torch_dtype(spec.dtype), device)
            for name, spec in definition.inputs.items()
        }

    def draw(self) -> list[Any]:
        """New inputs, in the definition's order. They may overwrite those that it returned last time."""
        custom = self._custom(dict(self._axes), self._device) if self._custom else {}
        return [self._draw(name, spec, custom) for name, spec in self._definition.inputs.items()]

    def _draw(self, name: str, spec: TensorSpec, custom: dict[str, Any]) -> Any:
        match self._workload.inputs.get(name):
            case ScalarInput(value=value):
                return value
            case SafetensorsInput():
                return self._stored[name].item() if spec.shape is None else self._stored[name].clone()
            case CustomInput():
                if name not in custom:
                    raise ValueError(f"{self._definition.custom_inputs_entrypoint} returned no {name!r}")
                value = custom[name]
                if isinstance(value, Tensor):
                    return value.detach().to(self._device)
                if value is None or isinstance(value, int | float | np.generic):
                    return value.item() if isinstance(value, np.generic) else value
                raise TypeError(
                    f"custom input {name!r}: expected a tensor or a number, got {type(value).__name__}"
                )
        draw = self._draws[name]
        if spec.shape is None:
            return draw.plain().item()
        drawn = draw.by_name((spec.description or "").lower())
        return drawn.softmax(-1) if name == "probs" and self._definition.op_type == "sampling" else drawn

    def _load(self, name: str, source: SafetensorsInput, folders: list[Path]) -> Tensor:
        if not (path := find_tensors(source, folders)):
            where = ", ".join(map(str, folders))
            raise FileNotFoundError(f"no {source.path} under {where} or $FLASHINFER_TRACE_DIR")
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensor = file.get_tensor(source.tensor_key)
        except safetensors.SafetensorError as error:
            with path.open("rb") as start:
                is_pointer = start.read(len(GIT_LFS)) == GIT_LFS
            raise ValueError(
                f"{path}: {'a Git LFS pointer; run git lfs pull' if is_pointer else error}"
            ) from None
        spec = self._definition.inputs[name]
        expected = (dtype_name(torch_dtype(spec.dtype)), spec.sizes(self._axes))
        if (dtype_name(tensor.dtype), list(tensor.shape)) != expected:
            found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            raise ValueError(
                f"{path}: {source.tensor_key}: expected {expected[0]} {expected[1]}, got {found}"
            )
        return tensor.to(self._device)


class _RandomInput:
    def __init__(self, name: str, shape: list[int], dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.shape, self.dtype, self.device = name, shape, dtype, device
        self.like: dict[str, Any] = {"dtype": dtype, "device": device}
        self._periods: Tensor | None = None

    def normal(self, dtype: torch.dtype = torch.float32, divisor: float = 1) -> Tensor:
        count = math.prod(self.shape)
        if self.device.type == "cuda" or count <= 4 * PERIOD:
            values = torch.randn(self.shape, dtype=dtype, device=self.device)
            return values if divisor == 1 else values.div_(divisor)
        periods = self._periods
        if periods is None:
            periods = torch.empty(-(-count // PERIOD), PERIOD, dtype=dtype)
        if dtype == self.dtype:  # reused in the next draw, since new pages cost more than the filling
            self._periods = periods
        return periods.copy_(torch.randn(PERIOD).to(dtype).div_(divisor)).view(-1)[:count].view(self.shape)

    def plain(self) -> Tensor:
        if self.dtype == torch.float64:
            raise ValueError(f"{self.name}: SOL-ExecBench has no rule to draw a float64 input of this name")
        if self.dtype == FP4:
            return pack_fp4(self.normal())
        if self.dtype.is_floating_point:
            return (
                self.normal(self.dtype)
                if self.dtype.itemsize > 1
                else self.normal().clamp_(-2, 2).to(self.dtype)
            )
        low, high = {torch.bool: (0, 2), torch.int8: (-128, 128)}.get(self.dtype, (-1024, 1024))
        return torch.randint(low, high, self.shape, **self.like)

    def by_name(self, description: str) -> Tensor:
        """Values that suit the input's name and description, by the first of the rules that matches."""
        name, shape = self.name, self.shape
        if not self.dtype.is_floating_point or self.dtype.itemsize == 1:
            return self.plain()
        if re.search(r"norm\d*_(weight|bias)$", name):
            return torch.full(shape, name.endswith("weight"), **self.like)
        is_causal = "attention mask" in description and "causal" in description
        if (
            len(shape) > 1
            and shape[-1] == shape[-2]
            and (name in ("attention_mask", "causal_mask") or is_causal)
        ):
            return torch.full(shape, torch.finfo(self.dtype).min, **self.like).triu_(1)
        if name in BINARY_MASKS or (name.endswith("_mask") and any(w in description for w in BINARY_WORDS)):
            return torch.randint(2, shape, **self.like)
        if name in ("cos", "sin", "cos_cached", "sin_cached", "rope_cos", "rope_sin"):
            angles = self.normal().clamp_(-math.pi, math.pi)
            return (angles.cos_() if "cos" in name else angles.sin_()).to(self.dtype)
        if re.search(r"(^|_)(rstd|std|var)\d*$|^variance\d*$|_variance$", name):
            return self.normal(self.dtype).abs_().add_(0.1)
        if name in UNIFORM_RANGES:
            values = torch.empty(shape, **self.like).uniform_(*UNIFORM_RANGES[name])
            return values.cumsum(-1) if name == "A_cumsum" else values
        if name in SOFTMAX_NAMES or ("softmax" in description and "output" in description):
            return self.normal().softmax(-1).to(self.dtype)
        if len(shape) > 1 and re.search(r"(^weight|_weights?|_projs?|_weight_matrix)\d*$", name):
            return self.normal(self.dtype, math.sqrt(shape[-1]))
        return self.plain()
