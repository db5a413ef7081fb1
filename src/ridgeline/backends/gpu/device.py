"""The facts about a GPU that launch configurations depend on."""

import threading
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    shared_memory: int  # bytes that one block may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def rounds_fp8_twice(self) -> bool:
        """Whether Triton may convert fp32 to FP8 by way of fp16."""
        return self.capability == 89

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether products are summed in tensor memory (tcgen05), as on a Blackwell data-centre chip."""
        return 100 <= self.capability < 120

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the one it depends on ends (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def runs_hopper_kernels(self) -> bool:
        """They are written in Gluon, which Triton's interpreter can't run."""
        return self.capability == 90 and not triton.knobs.runtime.interpret

    @property
    def is_large(self) -> bool:
        """Whether a block gets the 227 KB of shared memory of a Hopper or Blackwell data-centre chip."""
        return self.shared_memory >= 227 * 1024

    def fit_stages(self, stage_bytes: int, most: int, other_bytes: int = 0) -> int:
        """How many stages of a pipeline fit in shared memory."""
        return max(1, min(most, (self.shared_memory - other_bytes - 4096) // stage_bytes))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.gpus: dict[torch.device, Gpu] = {}


_thread = _Thread()


def describe(device: torch.device) -> Gpu:
    """Takes the current device, and readies this thread for launches on it."""
    gpu = _thread.gpus.get(device)
    if gpu is None:
        # A new thread has no CUDA context until it calls the runtime, and Triton encodes TMA descriptors,
        # which need one, before it checks. This call is allowed during a graph's capture.
        torch.cuda.is_current_stream_capturing()
        gpu = _thread.gpus[device] = _read_properties(device)
    return gpu


def _read_properties(device: torch.device) -> Gpu:
    facts = torch.cuda.get_device_properties(device)
    capability = facts.major * 10 + facts.minor
    if capability < 80:
        raise ValueError(
            f"expected a GPU of compute capability 8.0 or later, got {facts.name} (sm_{capability})"
        )
    shared_memory = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(facts.name, capability, facts.multi_processor_count, shared_memory)
