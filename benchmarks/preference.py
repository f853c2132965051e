"""What DPO, KTO and GRPO teach SmolLM2-135M-Instruct, on held-out rows of real data.

python benchmarks/preference.py [dpo] [kto] [grpo] [train.steps=40 ...]
"""

import platform
import sys
import tempfile
import time
from contextlib import chdir

import torch
from workloads import DATA, MODEL

import ftnb
from ftnb.config._pairs import with_pairs
from ftnb.data.shapes._read_rows import read_rows
from ftnb.launch._arguments import to_config


def dpo():
    data = {"path": DATA / "dpo_orca_openai.jsonl", "max_length": 384, "too_long": "drop", "eval_size": 16}
    return {"data": data, "train": {"steps": 8, "batch_size": 4, "lr": 2e-4}}


def kto():
    """Each customer's message with its own intent, marked good, or with another of the ten, marked bad."""

    def rated(name):
        rows = [[turn["content"] for turn in row] for row in intents(name)]
        labels = sorted({label for _, label in rows})
        other = [labels[(labels.index(label) + 1 + at % 9) % 10] for at, (_, label) in enumerate(rows)]
        return [
            {"prompt": text, "response": other[at] if at % 2 else label, "label": not at % 2}
            for at, (text, label) in enumerate(rows)
        ]

    return {
        "data": {"path": rated("banking_train.csv"), "eval_path": rated("banking_test.csv")},
        "train": {"epochs": 2, "lr": 3e-4},
    }


def intents(name):
    data = ftnb.Config(data={"path": DATA / name, "columns": {"prompt": "text", "response": "category"}}).data
    return [row.messages for row in read_rows(data)]


def grpo():
    """One epoch of supervised training teaches the labels' form. GRPO is then told only which samples are right."""
    columns = {"prompt": "text", "response": "category"}
    data = {"path": DATA / "banking_train.csv", "eval_path": DATA / "banking_test.csv", "columns": columns}
    first = ftnb.train(model=MODEL, data=data, train={"epochs": 1, "lr": 5e-4}, run={"output": "sft", "report_time": 0})
    preference = {"rewards": "exact_match", "max_new_tokens": 16, "start_from": first.path}
    return {"data": data, "train": {"epochs": 1, "batch_size": 8, "lr": 2e-4}, "preference": preference}


def main():
    settings, pairs = {"dpo": dpo, "kto": kto, "grpo": grpo}, [word for word in sys.argv[1:] if "=" in word]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    lines = [f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    for objective in [word for word in sys.argv[1:] if "=" not in word] or settings:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            began, place = time.monotonic(), {"output": "run", "report_time": 0, "log_every": 4, "eval_every": 0}
            config = to_config(settings[objective](), {"objective": objective, "model": MODEL, "run": place})
            run = ftnb.train(with_pairs(config, pairs))
            first, *_, last = run.metrics("eval")
            keys = [key for key in ("loss", "preference_accuracy", "margin", "reward") if key in last]
            changes = ", ".join(f"{key} {first[key]:.3f} -> {last[key]:.3f}" for key in keys)
            took = f"{last['step']} steps in {run.config.model.precision}, {time.monotonic() - began:.0f} s"
            lines.append(f"{objective}: held-out {changes} ({took})")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
