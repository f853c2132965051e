"""CUDA graphs, by recording the stand-in kernels with the addresses that they worked on.

A replay runs no Python of the model's, and memory comes from torch's own private pools. So whatever a real graph would
freeze is frozen here, and a tensor that was freed too early is overwritten.
"""

import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
capturing = []  # the graph that is being captured, if any


def waits_for_the_card(op, args, kwargs):
    tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, torch.Tensor)]
    if op is torch.ops.aten.copy_.default:
        return not all(tensor.is_cuda for tensor in tensors)
    if op is torch.ops.aten.index.Tensor:
        return any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return bool(WAITS & set(getattr(op, "tags", ())))


class Graph:
    def __init__(self):
        self.calls = []  # each a function, and its place in the random stream
        self._before = []

    def capture_begin(self, pool=None, **_):
        self._device = torch.cuda.current_device()
        self._pool = pool or torch.cuda.graph_pool_handle()
        self._generator = torch.cuda.default_generators[self._device]
        self._offset = self._generator.get_offset()
        self._generator.set_offset(0)
        torch._C._cuda_beginAllocateToPool(self._device, self._pool)
        weakref.finalize(self, torch._C._cuda_releasePool, self._device, self._pool).atexit = False
        capturing.append(self)

    def record(self, call, offset):
        self.calls.append((call, offset))

    def will_write(self, tensor):
        """A real capture computes nothing, so sums such as gradients are put back at its end."""
        self._before.append((tensor, tensor.clone()))

    def capture_end(self):
        capturing.clear()
        torch._C._cuda_endAllocateToPool(self._device, self._pool)
        self._drawn = self._generator.get_offset()
        self._generator.set_offset(self._offset)
        pool = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == tuple(self._pool)]
        with _disable_current_modes():
            for tensor, values in reversed(self._before):
                is_in_pool = any(0 <= tensor.data_ptr() - part["address"] < part["total_size"] for part in pool)
                if tensor.is_floating_point() or not is_in_pool:  # the next capture may index with the pool's integers
                    tensor.copy_(values)
        self._before.clear()

    def replay(self):
        start = self._generator.get_offset()
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for call, offset in self.calls:
                self._generator.set_offset(start + offset)
                call()
        self._generator.set_offset(start + self._drawn)
