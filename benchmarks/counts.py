"""What carries over from a CPU to a GPU: FLOPs, peak tensor bytes and operator calls in one step.

python benchmarks/counts.py [FILE ...]

ftnb is counted with the kernels that it would use on a GPU. TRL is credited with skipping unlabelled positions in its
loss, as it does on CUDA. Matrix products are counted but not carried out, since no count depends on their values.
"""

import argparse
import gc
from pathlib import Path
from unittest.mock import patch

import torch
from contenders import Contender, Course, train, warm_up_rows
from workloads import MODEL, WORKLOADS, rows_of

from ftnb.planner._memory_tracker import MemoryTracker
from ftnb.scoring._kernels import KernelConfig
from ftnb.training import _setup

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


class Counter(MemoryTracker):
    def __init__(self) -> None:
        super().__init__(
            thing
            for thing in gc.get_objects()
            if type(thing) in (torch.Tensor, torch.nn.Parameter) and not thing.is_meta
        )
        self.flops = self.calls = self.positions = 0
        self.resting = self.live  # weights, the adapter and its optimiser state

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += not func.is_view
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind is aten.embedding:
            self.positions = max(self.positions, args[1].numel())
        if kind in (aten.mm, aten.bmm, aten.addmm, aten.addmm_):
            left, right = args[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
            if kind is aten.addmm_ or "out" in kwargs:
                return kwargs["out"].zero_() if "out" in kwargs else args[0]
            result = left.new_zeros(*left.shape[:-1], right.shape[-1])
        elif kind in (ATTENTION, ATTENTION_BACKWARD):
            backward = kind is ATTENTION_BACKWARD
            query, key, value = args[backward : backward + 3]
            causal = args[7] if backward else len(args) > 4 and args[4]
            # Two products forward and five back; a causal kernel skips half of each.
            self.flops += (10 if backward else 4) * query.numel() * key.shape[2] / (2 if causal else 1)
            like = (query, key, value) if backward else (query, query[..., 0].float())
            result = tuple(torch.zeros_like(tensor) for tensor in like)
        else:
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.add(result if isinstance(result, tuple) else [result])
        return result


class Counted(BaseException):
    """Ends training after the counted step."""


def count(contender: Contender, rows: list[dict], gpu: bool = True) -> Counter:
    counters = []

    def after_step(_loss: float) -> None:
        if counters:
            counters[0].__exit__(None, None, None)
            raise Counted
        gc.collect()
        counters.append(Counter().__enter__())

    try:
        with (
            patch("trl.trainer.utils._use_triton", lambda device: True),
            patch.object(_setup, "best_kernels", lambda *_: KernelConfig(gpu=gpu)),
        ):
            train(contender, Course(MODEL, warm_up_rows(rows) + rows, len(rows), "none", "fp32"), after_step)
    except Counted:
        return counters[0]
    raise RuntimeError(f"{contender} took no step")


def compare(rows: list[dict]) -> None:
    roomy = Contender("ftnb", 4096, recompute=False)
    defaults, ours = count(Contender("TRL"), rows), count(roomy, rows)
    flops = f"TRL's defaults {defaults.flops / 1e12:.2f}, ftnb {ours.flops / 1e12:.2f}"
    print(f"  TFLOP: {flops}: {defaults.flops / ours.flops:.1f}× fewer")
    longest = max(len(row["input_ids"]) for row in rows)
    size = next((size for size in (8, 4, 2) if size * longest <= 4096), 1)
    for recompute in (False, True):
        theirs = count(Contender("TRL", size, padding_free=size > 1, recompute=recompute), rows)
        same = count(Contender("ftnb", theirs.positions, recompute=recompute, fit={"share_prefix": False}), rows)
        peaks = ", ".join(
            f"{name} {each.peak / 2**20:,.0f} ({each.resting / 2**20:,.0f} at rest) at {each.positions:,} tokens"
            for name, each in (("TRL", theirs), ("ftnb", same))
        )
        print(f"  peak MiB, recomputing {'all' if recompute else 'nothing'}: {peaks}: {same.peak / theirs.peak:.0%}")
    peer, on_cpu = count(Contender("transformers + peft", size, recompute=False), rows), count(roomy, rows, gpu=False)
    alone = count(Contender("transformers + peft", 1, recompute=False), rows)
    print(f"  TFLOP: transformers + peft, unpadded, {alone.flops / 1e12:.2f}: {alone.flops / ours.flops:.2f}× ftnb's")
    calls = f"ftnb {ours.calls:,} ({on_cpu.calls:,} with its CPU kernels)"
    print(f"  operator calls: transformers + peft at micro-batch {size} {peer.calls:,}, {calls}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=WORKLOADS)
    if torch.cuda.is_available():
        parser.error('it counts on a CPU: set CUDA_VISIBLE_DEVICES=""')
    for path in parser.parse_args().files:
        print(path.name, flush=True)
        compare(rows_of(path, 8))
