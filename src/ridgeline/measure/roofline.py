"""Measures a device's matrix rate and copy bandwidth, and from them the least time that work could take."""

from functools import partial
from typing import Protocol

import torch

from .figures import Limits
from .hardware import dtype_name, lacks_fp8, onednn_linear
from .timer import Call, Timer


class Counted(Protocol):
    """Work whose size is known. Its products have operands of `matrix_dtype`, its tensors `dtype`."""

    @property
    def flops(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def matrix_dtype(self) -> torch.dtype: ...


class Roofline:
    """The least time that a case could take. Each rate is measured when a case first needs it."""

    def __init__(self, device: torch.device, timer: Timer, *, brief: bool = False) -> None:
        """A `brief` one measures a CPU on smaller operands, in a fraction of a second."""
        self.device, self.timer = device, timer
        if device.type == "cuda":
            self._copy_elements, self._matrix_sizes = 2**28, [2048, 4096, 8192]
        elif brief:
            self._copy_elements, self._matrix_sizes = 2**24, [256, 768]
        else:
            self._copy_elements, self._matrix_sizes = 2**27, [256, 1024, 2048]
        self.limits = Limits()

    def memory_us(self, case: Counted) -> float:
        if not self.limits.bytes_per_s:
            source = torch.ones(self._copy_elements, device=self.device)
            target = torch.empty_like(source)
            copies: list[Call] = [partial(target.copy_, source), partial(torch.neg, source, out=target)]
            self.limits.bytes_per_s = 2 * source.nbytes / self._best_seconds(copies)
        return case.bytes / self.limits.bytes_per_s * 1e6

    def compute_us(self, case: Counted) -> float:
        dtypes = [case.matrix_dtype]
        if self.device.type == "cpu":
            # Narrow operands can always be widened, and FP8 values fit any 16-bit float.
            dtypes = [torch.float32, case.dtype, *[torch.bfloat16] * (case.matrix_dtype.itemsize == 1)]
        elif case.matrix_dtype.itemsize == 1 and lacks_fp8(self.device):
            dtypes = [case.dtype]
        return case.flops / max(map(self._matrix_rate, dtypes)) * 1e6

    def _matrix_rate(self, dtype: torch.dtype) -> float:
        rates, name = self.limits.flops_per_s, dtype_name(dtype)
        if name not in rates:
            for size in self._matrix_sizes:
                seconds = self._best_seconds(self._products(size, dtype))
                rates[name] = max(rates.get(name, 0), 2 * size**3 / seconds)
                if seconds > (0.002 if self.device.type == "cuda" else 0.05):
                    break  # the next size is 8 times slower or more, and no nearer the peak
        return rates[name]

    def _products(self, size: int, dtype: torch.dtype) -> list[Call]:
        generator = torch.Generator(self.device).manual_seed(0)
        # Random values, since a GPU multiplies zeros faster.
        a, b = torch.randn(2, size, size, device=self.device, generator=generator).to(dtype)
        if dtype.itemsize > 1:
            plain = partial(torch.mm, a, b.T, out=torch.empty_like(a))
            return [plain, partial(onednn_linear, a, b)] if a.is_cpu and dtype == torch.float32 else [plain]
        one = torch.ones((), device=self.device)
        return [partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)]

    def _best_seconds(self, calls: list[Call]) -> float:
        timings = self.timer.measure(dict(enumerate(calls)))
        samples = [sample for timing in timings.values() for sample in timing.samples_us]
        if not samples:
            raise RuntimeError(f"could not measure the device's limit: {timings[0].reason}")
        return min(samples) / 1e6
