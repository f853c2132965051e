"""How much faster two ranks are than one, with one thread each. The target for DDP is 1.7 times.

python benchmarks/ranks.py [--size small|full] [--fsdp]

Run it on an idle machine with two cores or more, or with two GPUs. The rows are synthetic and the weights random.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from ftnb import Run
from ftnb.models._load import quietly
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
BATCH, WARM_UP, STEPS = 16, 2, 10


def write_rows(path):
    chance = random.Random(0)

    def text(longest):
        return "".join(chance.choices("abcdefgh ", k=chance.randint(20, longest)))

    rows = ({"prompt": text(100), "response": text(200)} for _ in range(BATCH * STEPS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(root, devices, strategy, name=""):
    """Tokens a second after the warm-up, and the last loss."""
    output = root / f"{strategy}-{devices}{name}"
    settings = [f"model={root / 'model'}", f"data={root / 'rows.jsonl'}", f"run.output={output}", "data.eval_size=0"]
    settings += [f"train.batch_size={BATCH}", f"fit.devices={devices}", f"fit.strategy={strategy}", "fit.recompute=0"]
    settings += [f"train.steps={STEPS}", "run.report_time=0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "FTNB_CACHE": str(root / "cache")}
    command = [sys.executable, "-m", "ftnb", "train", *settings]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    steps = Run(output).metrics()[WARM_UP:]
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps), steps[-1]["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="full")
    parser.add_argument("--fsdp", action="store_true", help="measure two sharded ranks too")
    options = parser.parse_args()
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} threads"
    print(f"{platform.machine()}, {cores}, GPUs: {', '.join(cards) or 'none'}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        root, speeds = Path(name), []
        with quietly():
            save_tiny(root / "model", **SHAPES[options.size])
        write_rows(root / "rows.jsonl")
        for devices, strategy in [(1, "auto"), (2, "ddp"), *[(2, "fsdp")] * options.fsdp]:
            speed, loss = measure(root, devices, strategy)
            speeds.append(speed)
            what = f"{devices} ranks, {strategy}" if devices > 1 else "1 rank"
            print(f"{what:<14}{speed:>8,.0f} tokens/s  {speed / speeds[0]:.2f}x  last loss {loss:.4f}", flush=True)
        if not cards:  # two cores share a memory bus, and may not give twice one core's speed to anything
            with ThreadPoolExecutor() as pool:
                apart = sum(speed for speed, _ in pool.map(lambda name: measure(root, 1, "auto", name), "ab"))
            print(f"{'2 apart':<14}{apart:>8,.0f} tokens/s  {apart / speeds[0]:.2f}x  unconnected runs, side by side")


if __name__ == "__main__":
    main()
