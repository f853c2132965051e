"""Kills tiny runs with SIGKILL, at random moments and inside saves, and compares them with unbroken ones.

python benchmarks/kills.py --kills 100

Exits 1 unless every run ends with the unbroken run's weights, bit for bit, and the same logged losses.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import ftnb
import ftnb.launch._launch  # imported once here, so that each forked launch starts at once
from ftnb.models._tiny import save_tiny

ROWS = [{"prompt": f"Count to {n}.", "response": " ".join(map(str, range(n)))} for n in range(2, 24)]
SCENARIOS = {
    "LoRA with dropout": {"model.precision": "fp32", "lora.dropout": 0.1},
    "fp16 with loss scaling": {"model.precision": "fp16", "lora.dropout": 0.1},
    "4-bit with the 8-bit optimiser": {"model.quant": "4bit", "train.optimizer": "adamw_8bit", "lora.r": 64},
    "full fine-tuning": {"method": "full", "model.overrides": {"attention_dropout": 0.1}},
}


def train(settings: dict, started) -> None:
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    ftnb.train(**settings, listeners=[lambda event: event["event"] == "start" and started.send(True)])


def launch(settings: dict, wait_to_kill=None) -> bool:
    """Runs one launch, and kills it once `wait_to_kill` returns. True if it was still alive by then."""
    context = multiprocessing.get_context("fork")
    heard, started = context.Pipe(duplex=False)
    child = context.Process(target=train, args=(settings, started))
    child.start()
    while child.is_alive() and not heard.poll(0.01):
        pass
    if wait_to_kill:
        wait_to_kill(child)
        child.kill()
    child.join()
    if child.exitcode > 0:
        sys.exit(f"A launch failed: {settings}")
    return child.exitcode < 0


def saving(output: Path) -> bool:
    return any(path.name.startswith(".") for path in output.glob("checkpoints/*"))


def outcome(output: Path) -> tuple:
    run = ftnb.Run(output)
    weights = [path.read_bytes() for path in sorted(run.result.glob("*.safetensors"))]
    assert weights
    return weights, [(event["step"], event["loss"]) for kind in ("step", "eval") for event in run.metrics(kind)]


def kill_until_done(settings: dict, output: Path, kills: int, span: float, draw: random.Random) -> list[bool]:
    """Returns, for each kill, whether it came inside a save."""

    def wait(child) -> None:
        time.sleep(draw.uniform(0, span))
        while len(inside) % 2 and child.is_alive() and not saving(output):
            pass

    inside = []
    while launch(settings | {"run.output": output}, wait if len(inside) < kills else None):
        inside.append(saving(output))
    return inside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    each, draw, lost = parser.parse_args().kills // len(SCENARIOS), random.Random(0), 0
    torch.set_num_threads(1)  # threads don't survive a fork
    with tempfile.TemporaryDirectory() as place:
        os.environ["FTNB_CACHE"] = place
        common = {"model": save_tiny(f"{place}/tiny"), "data": ROWS, "data.eval_size": 3, "fit.devices": 1}
        common |= {"run.report_time": 0}
        common |= {"train.batch_size": 4, "train.epochs": 4, "train.lr": 1e-3, "run.save_every": 2, "run.eval_every": 3}
        gc.freeze()  # or each launch looks through the libraries for garbage
        outputs = (Path(place, f"run-{number}") for number in itertools.count())
        for name, changes in SCENARIOS.items():
            settings, unbroken = common | changes, next(outputs)
            launch(settings | {"run.output": unbroken})
            first, *_, last = ftnb.Run(unbroken).metrics()
            kills, runs, same = [], 0, 0
            while len(kills) < each:
                output = next(outputs)
                kills += kill_until_done(settings, output, each - len(kills), (last["time"] - first["time"]) / 2, draw)
                runs, same = runs + 1, same + (outcome(output) == outcome(unbroken))
            lost += runs - same
            print(
                f"{name}: {len(kills)} kills, {sum(kills)} inside a save; {same} of {runs} runs identical", flush=True
            )
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
