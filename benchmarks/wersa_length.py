"""Time and memory of one WERSA attention layer against SDPA of the same width, as the text doubles in length.

    python benchmarks/wersa_length.py [--longest 32768] [--hidden 128] [--heads 2] [--features 256]

Each figure is a forward and a backward pass over one row, in fp32 on a CPU and under autocast on a GPU. The time is
the best of a few. The memory is the peak of live tensors, counted in a pass of its own. Exits with 1 if WERSA's time
or memory grows by more than 2.3 times at any doubling.
"""

import argparse
import platform
import sys
import time
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from ftnb import WersaConfig
from ftnb.models.wersa._layer import WersaAttention
from ftnb.planner._memory_tracker import MemoryTracker

GPU = torch.cuda.is_available()
MOST_GROWTH = 2.3
clock = time.perf_counter if GPU else time.process_time  # on one thread, and so blind to other work on the machine


class Softmax(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return (self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)),)


def one_pass(layer, x):
    began = clock()
    with torch.autocast("cuda", torch.float16, enabled=GPU):
        output = layer(x)[0]
    torch.autograd.grad(output.sum(), [x, *layer.parameters()])
    if GPU:
        torch.cuda.synchronize()
    return clock() - began


def peak_mib(layer, x):
    with MemoryTracker([x, *layer.parameters(), *layer.buffers()]) as tracker:
        before = tracker.live
        one_pass(layer, x)
    return (tracker.peak - before) / 2**20


def measure(layer, inputs, rounds):
    """Seconds and MiB by length. The lengths take turns, so that a busy moment doesn't fall on one of them alone."""
    memory = [peak_mib(layer, x) for x in inputs]  # also warms up
    times = [[one_pass(layer, x) for x in inputs] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)], memory


def with_growth(values, spelling):
    growth = ["", *(f" ({later / earlier:.2f}×)" for earlier, later in pairwise(values))]
    return [f"{value:{spelling}}{ratio}" for value, ratio in zip(values, growth, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"shortest": 2048, "longest": 32768, "hidden": 128, "heads": 2, "features": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = "cuda" if GPU else "cpu"
    lengths = [options.shortest << n for n in range((options.longest // options.shortest).bit_length())]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    inputs = [torch.randn(1, length, options.hidden, device=device, requires_grad=True) for length in lengths]
    sizes = {"hidden_size": options.hidden, "num_attention_heads": options.heads}
    wersa = WersaAttention(WersaConfig(**sizes, wersa_random_features=options.features))
    seconds, memory = measure(wersa.to(device), inputs, rounds=7)
    their_seconds, their_memory = measure(Softmax(options.hidden, options.heads).to(device), inputs, rounds=2)

    machine = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU, one thread"
    print(f"{machine}; torch {torch.__version__}")
    print(f"Width {options.hidden}, {options.heads} heads, {options.features} random features\n")
    print("| Tokens | WERSA, s | SDPA, s | WERSA, MiB | SDPA, MiB |\n|---:|---:|---:|---:|---:|")
    columns = [with_growth(each, ".3f") for each in (seconds, their_seconds)]
    columns += [with_growth(each, ",.0f") for each in (memory, their_memory)]
    for length, *cells in zip(lengths, *columns, strict=True):
        print(f"| {length:,} | {' | '.join(cells)} |")
    slower = [n for n, ours, theirs in zip(lengths, seconds, their_seconds, strict=True) if ours >= theirs]
    faster = [n for n in lengths if n > max(slower, default=0)]
    print(
        f"\nWERSA is faster from {faster[0]:,} tokens on." if faster else "\nWERSA doesn't overtake at these lengths."
    )
    growth = max((b / a for values in (seconds, memory) for a, b in pairwise(values)), default=1)
    print(f"Its largest growth for a doubling is {growth:.2f}×; the limit is {MOST_GROWTH}×.")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
