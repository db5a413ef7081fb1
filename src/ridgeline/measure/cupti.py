"""Records a GPU's kernels and copies through CUPTI."""

import time
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from .timeline import Event

# The profiler drops events that clock skew puts outside its window, so work keeps this far from the edges.
CLOCK_SKEW_S = 0.003


class Tracer:
    def __init__(self, device: torch.device | str) -> None:
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._flush = torch.empty(2 * l2_bytes // 16, dtype=torch.complex128, device=device)
        self._session: Any = None

    @property
    def is_running(self) -> bool:
        return self._session is not None

    def start(self) -> None:
        self.stop()
        self._session = profile(use_device="cuda", use_cpu=False, use_kineto=True).__enter__()
        time.sleep(CLOCK_SKEW_S)

    def flush_l2(self) -> None:
        """Shows in the trace as `timeline.FLUSH`."""
        self._flush.fill_(0)

    def stop(self) -> list[Event]:
        """What ran since `start`."""
        session, self._session = self._session, None
        if session is None:
            return []
        try:
            torch.cuda.synchronize()
            time.sleep(CLOCK_SKEW_S)
        finally:
            session.__exit__(None, None, None)
        return [
            Event(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in session.kineto_results.events()
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        ]
