"""The main job on a GPU: QLoRA in fp16, killed with SIGKILL after a checkpoint, resumed, and exported.

    python benchmarks/main_job.py gsm8k_train.jsonl [--steps 12] [--held-out 8]
    tests/cuda/mock_t4/run .venv-cuda/bin/python benchmarks/main_job.py gsm8k_train.jsonl

It needs a card on which `auto` chooses fp16, such as a T4, and exits 1 if a check fails. It prints no times, since
a mock T4's mean nothing.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ftnb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FTNB = [sys.executable, "-m", "ftnb"]


def kill_after(step: int, command: list[str], output: Path) -> None:
    def reached() -> bool:
        return (output / "metrics.jsonl").exists() and any(
            event["step"] >= step for event in ftnb.Run(output).metrics()
        )

    with subprocess.Popen(command) as child:
        try:
            while not reached():
                if child.poll() is not None:
                    sys.exit(f"The run ended before step {step}.")
                time.sleep(0.2)
        finally:
            child.kill()


def held_out_loss(merged: Path, run: ftnb.Run) -> float:
    """From the start of a new run on the same rows. The export's own check is timed, and a mock may not finish it."""
    again = ftnb.train(
        run.config,
        model={"name": merged, "quant": "none"},
        train={"steps": 1, "batch_size": 1},
        run={"output": run.path.with_name("again")},
    )
    return again.metrics("eval")[0]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=12, help="4 or more; the checkpoint is half way")
    parser.add_argument("--held-out", type=int, default=8, help="rows for the held-out loss and the export's check")
    options = parser.parse_args()
    if options.steps < 4 or options.held_out < 1:
        parser.error("It takes 4 steps and 1 held-out row at least.")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Run this under tests/cuda/mock_t4/run.")
    card = "a mock T4" if "mock_t4_kernels" in sys.modules else torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as scratch:
        output, saved = Path(scratch, "run"), options.steps // 2
        command = [*FTNB, "train", f"model={MODEL}", "model.quant=4bit", f"data={options.data}", "fit.devices=1"]
        command += [f"train.steps={options.steps}", f"data.eval_size={options.held_out}", f"data.cache_dir={scratch}"]
        command += [f"run.output={output}", f"run.save_every={saved}", "run.report_time=0"]
        kill_after(saved + 1, command, output)
        run = ftnb.Run(output)
        killed, killed_at = run.status, run.metrics()[-1]["step"]
        subprocess.run(command, check=True)
        export = subprocess.check_output([*FTNB, "export", output, "--to", "merged"], text=True)
        merged = held_out_loss(output / "merged", run)

        starts, (before, *_, after) = run.metrics("start"), run.metrics("eval")
        ways = {(start["quant"], start["precision"], start["path"]) for start in starts}
        peak = max(gpu["peak"] for reading in run.metrics("memory") for gpu in reading["gpus"])
        tokens = sum(step["tokens"] for step in run.metrics())
        checks = {
            "4 bits, fp16 and the tuned path": ways == {("4bit", "fp16", "tuned")},
            "resumed from the checkpoint": killed == "died" and [start["step"] for start in starts] == [0, saved],
            "finished with a report": run.status == "finished" and (output / "report.html").exists(),
            "held-out loss fell": after["loss"] < before["loss"],
            "the export's check gave no warning": "Warning" not in export,
            "the merged model has the run's loss, within 1%": math.isclose(merged, after["loss"], rel_tol=0.01),
        }
        print(f"\n{MODEL} on {options.data.name}, on {card}, torch {torch.__version__}")
        print(f"{options.steps} steps, {tokens:,} tokens; {peak / 2**30:.2f} GiB allocated at the peak")
        print(f"killed after step {killed_at}, resumed from step {starts[-1]['step']}")
        print(f"loss on {options.held_out} held-out rows: {before['loss']:.3f} before, {after['loss']:.3f} after")
        print(f"the merged model's loss on them: {merged:.3f}")
        print(*(line for line in export.splitlines() if scratch not in line), sep="\n")
    for name, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED':7}{name}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
