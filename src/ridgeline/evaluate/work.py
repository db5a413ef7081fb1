"""Counts the work that a reference does, and finds the least time that it could take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..measure.figures import Limits
from ..measure.hardware import timer_for
from ..measure.roofline import Roofline
from ..measure.timer import CpuTimer

DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class ReferenceWork:
    flops: int
    bytes: int
    dtype: torch.dtype
    matrix_dtype: torch.dtype


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # late: it imports Triton, which must wait

        super().__init__()
        aten = torch.ops.aten
        attention = flop_registry[aten._scaled_dot_product_flash_attention]
        self._formulas = flop_registry | {aten._scaled_dot_product_flash_attention_for_cpu: attention}
        self.flops, self.depends_on_data = 0, False
        self.bytes_read: Counter[int] = Counter()  # by storage

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip Dynamo, PyTorch would import it, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.depends_on_data |= not DATA_DEPENDENT.isdisjoint(func.tags)
        if formula := self._formulas.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        if not func.is_view and not func.__name__.startswith("new_") and "_like" not in func.__name__:
            for argument in tree_leaves(args):
                if isinstance(argument, Tensor):
                    self.bytes_read[_storage(argument)] += argument.nbytes
        return result


def count(run: Callable[[], list[Tensor]], inputs: list[Any], device: torch.device) -> ReferenceWork | None:
    """The products' FLOPs, and the inputs read and outputs written once. None if the data decides them."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors):
        return None  # indices and lengths select an unknown part
    with _Counter() as counter:
        outputs = run()
    given = {_storage(tensor): tensor.nbytes for tensor in tensors}
    moved = sum(min(nbytes, counter.bytes_read[storage]) for storage, nbytes in given.items())
    moved += sum(
        min(out.nbytes, out.untyped_storage().nbytes()) for out in outputs if _storage(out) not in given
    )
    if counter.depends_on_data or not moved:
        return None
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    narrowest = min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
    if narrowest.itemsize == 1:
        return ReferenceWork(counter.flops, moved, torch.bfloat16, torch.float8_e4m3fn)
    # On a GPU, a solution may use the tensor cores whatever its inputs are.
    dtype = torch.bfloat16 if device.type == "cuda" else narrowest
    return ReferenceWork(counter.flops, moved, dtype, dtype)


def limit_us(work: ReferenceWork, device: torch.device, limits: Limits) -> float:
    """Rates that `limits` lacks are measured and added to it."""
    roofline = Roofline(device, timer_for(device) if device.type == "cuda" else CpuTimer(0.02), brief=True)
    roofline.limits = limits
    return max(roofline.memory_us(work), roofline.compute_us(work) if work.flops else 0.0)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
