"""How much faster two ranks are than one, with one thread each. The target for DDP is 1.7 times.

python benchmarks/ranks.py [--size small|full] [--batch N] [--rounds N] [--fsdp] [--apart]

Run it on an idle machine with two cores or more, or with two GPUs. The rows are synthetic and the weights random.
A step has 32 examples unless --batch says otherwise. Smaller steps, such as ftnb's default of 8, gain less.
A shared machine's speed drifts, so the setups take turns, and the figure is the median over the rounds.
"""

import argparse
import json
import os
import platform
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from ftnb import Run
from ftnb.models._load import no_progress_bars
from ftnb.models._tiny import save_tiny

# The full size has eight of the layers of SmolLM2-135M.
SHAPES = {
    "small": {"num_hidden_layers": 2},
    "full": {
        "num_hidden_layers": 8,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "initializer_range": 0.02,
    },
}
ROWS = 384  # the first third warms up


def write_rows(path):
    chance = random.Random(0)

    def text(longest):
        return "".join(chance.choices("abcdefgh ", k=chance.randint(20, longest)))

    rows = ({"prompt": text(100), "response": text(200)} for _ in range(ROWS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(root, batch, devices, strategy, name=""):
    """Tokens a second by the clock, so with all that ranks do between steps, and the last loss."""
    output = root / f"{strategy}-{devices}{name}"
    settings = [f"model={root / 'model'}", f"data={root / 'rows.jsonl'}", f"run.output={output}", "data.eval_size=0"]
    settings += [f"train.batch_size={batch}", f"fit.devices={devices}", f"fit.strategy={strategy}", "fit.recompute=0"]
    settings += ["run.report_time=0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "FTNB_CACHE": str(root / "cache")}
    command = [sys.executable, "-m", "ftnb", "train", *settings]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    last_warm_up, *steps = Run(output).metrics()[ROWS // 3 // batch - 1 :]
    shutil.rmtree(output)
    return sum(step["tokens"] for step in steps) / (steps[-1]["time"] - last_warm_up["time"]), steps[-1]["loss"]


def apart(root, batch):
    """Two unconnected runs side by side: the most that two cores with one memory bus can give."""
    with ThreadPoolExecutor() as pool:
        speeds, losses = zip(*pool.map(lambda name: measure(root, batch, 1, "auto", name), "ab"), strict=True)
    return sum(speeds), losses[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="full")
    parser.add_argument("--batch", type=int, choices=(8, 16, 32, 64), default=32, help="examples in a step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fsdp", action="store_true", help="measure two sharded ranks too")
    parser.add_argument("--apart", action="store_true", help="measure two unconnected runs on a CPU too")
    options = parser.parse_args()
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} threads"
    print(f"{platform.machine()}, {cores}, GPUs: {', '.join(cards) or 'none'}, torch {torch.__version__}")
    setups = {
        "1 rank": partial(measure, devices=1, strategy="auto"),
        "2 ranks, ddp": partial(measure, devices=2, strategy="ddp"),
        **({"2 ranks, fsdp": partial(measure, devices=2, strategy="fsdp")} if options.fsdp else {}),
        **({"2 apart": apart} if options.apart else {}),
    }
    speeds = {name: [] for name in setups}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with no_progress_bars():
            save_tiny(root / "model", **SHAPES[options.size])
        write_rows(root / "rows.jsonl")
        for number in range(1, options.rounds + 1):
            for name, setup in setups.items():
                speed, loss = setup(root, options.batch)
                speeds[name].append(speed)
                print(f"round {number}  {name:<14}{speed:>8,.0f} tokens/s  last loss {loss:.4f}", flush=True)
    for name, own in speeds.items():
        gains = [speed / alone for speed, alone in zip(own, speeds["1 rank"], strict=True)]
        print(f"{name:<14}{median(own):>8,.0f} tokens/s  {median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f})")


if __name__ == "__main__":
    main()
