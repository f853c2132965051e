"""What DPO, KTO and GRPO learn, on held-out rows.

    python benchmarks/preference.py dpo kto grpo [--data ../shared/data] [--steps 12] [--max-length 128]

DPO and KTO train SmolLM2-135M-Instruct. GRPO trains a tiny random model to write lower-case letters.
"""

import argparse
import platform
import tempfile
import time
from pathlib import Path

import torch

import ftnb
from ftnb.models._tiny import save_tiny

FILES = {"dpo": "dpo_orca_openai.jsonl", "kto": "kto_en_messages.json"}


def lower_case(completions):
    return [sum("a" <= letter <= "z" for letter in text) / 16 for text in completions]


def settings(objective, options, folder):
    if objective == "grpo":
        return {
            "model": {"name": save_tiny(folder / "tiny"), "precision": "fp32"},
            "data": {"path": [{"prompt": f"Say something about {n}."} for n in range(96)], "eval_size": 32},
            "train": {"steps": 4 * options.steps, "batch_size": 4, "lr": 1e-2},
            "preference": {"rewards": lower_case, "max_new_tokens": 16},
        }
    data = {"path": options.data / FILES[objective], "max_length": options.max_length, "eval_size": options.held_out}
    data |= {"too_long": "truncate", "max_bad": 1}  # short rows keep a CPU run quick
    train = {"steps": options.steps, "batch_size": options.batch_size, "lr": options.lr}
    return {"model": options.model, "data": data, "train": train}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="+", choices=["dpo", "kto", "grpo"])
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=32)
    options = parser.parse_args()

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    lines = [f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    for objective in options.objectives:
        with tempfile.TemporaryDirectory() as folder:
            began, place = time.monotonic(), {"output": Path(folder, "run"), "report_time": 0}
            chosen = settings(objective, options, Path(folder))
            run = ftnb.train(objective=objective, run=place, fit={"recompute": 0, "micro_tokens": 1024}, **chosen)
            first, *_, last = run.metrics("eval")
            keys = [key for key in ("loss", "preference_accuracy", "margin", "reward") if key in last]
            changes = ", ".join(f"{key} {first[key]:.3f} -> {last[key]:.3f}" for key in keys)
            took = f"{last['step']} steps in {run.config.model.precision}, {time.monotonic() - began:.0f} s"
            lines.append(f"{objective}: held-out {changes} ({took})")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
