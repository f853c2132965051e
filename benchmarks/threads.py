"""How much one busy process slows a training step on a CPU, and what ftnb's remedy costs on an idle machine.

    python benchmarks/threads.py [--rounds 3]

Run it on a quiet machine. `spinning` is OpenMP's own default, which ftnb leaves alone when it is set by name.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import ftnb
from ftnb.models._tiny import save_tiny

TRAIN = "import ftnb, sys; ftnb.train(sys.argv[1])"
WAYS = {
    "spinning": (["-m", "ftnb", "train"], {"GOMP_SPINCOUNT": "300000"}),
    "command": (["-m", "ftnb", "train"], {}),
    "import ftnb": (["-c", TRAIN], {}),
    "torch first": (["-c", "import torch; torch.ones(2**20).sum(); " + TRAIN], {}),
}


@contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def seconds_a_step(way, root, steps):
    output = Path(tempfile.mkdtemp(dir=root)) / "run"
    config = {
        "model": {"name": str(root / "model"), "precision": "fp32", "quant": "none"},
        "data": {"path": str(root / "rows.jsonl"), "eval_size": 0, "cache_dir": str(root / "cache")},
        "train": {"steps": steps, "batch_size": 4},
        "run": {"output": str(output), "report_time": 0},
    }
    (root / "config.yaml").write_text(json.dumps(config))
    arguments, settings = WAYS[way]
    unset = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_"))}
    command = [sys.executable, *arguments, root / "config.yaml"]
    subprocess.run(command, env=unset | settings, check=True, stdout=subprocess.DEVNULL)
    times = [event["time"] for event in ftnb.Run(output).metrics("step")][steps // 4 :]
    return (times[-1] - times[0]) / (len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    times = {case: [] for case in product(options.ways, (0, 1))}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        save_tiny(root / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=4, head_dim=64)
        rows = [{"prompt": f"What is {n} + {n}?" * 3, "response": f"It is {2 * n}."} for n in range(100, 500)]
        (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for _, busy, way in product(range(options.rounds), (0, 1), options.ways):
            with busy_processes(busy):
                times[way, busy].append(seconds_a_step(way, root, options.steps))
    print(f"{platform.machine()}, {os.cpu_count()} CPUs, the median of {options.rounds} runs\n")
    print("| Started by | Idle, s a step | Beside one busy process | Slower by |\n|---|--:|--:|--:|")
    for way in options.ways:
        idle = statistics.median(times[way, 0])
        crowded = statistics.median(times[way, 1])
        print(f"| {way} | {idle:.3f} | {crowded:.3f} | {crowded / idle:.1f} |")


if __name__ == "__main__":
    main()
