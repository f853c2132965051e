"""Rows and settings for each objective."""

import torch
from safetensors.torch import load_file


def says(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {
        "prompt": says("user", f"Knock {n}{'!' * (n % 5)}"),
        "chosen": says("assistant", f"Who's there{'?' * (n % 3)}"),
        "rejected": says("assistant", f"Go away {n}"),
    }
    for n in range(12)
]
RATED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if n % 2 else "rejected"], "label": bool(n % 2)}
    for n, pair in enumerate(PAIRS)
]
PROMPTS = [{"prompt": f"Say {n}", "level": n} for n in range(9)]
CHATS = [{"messages": pair["prompt"] + pair["chosen"]} for pair in PAIRS]
ROWS = {"sft": CHATS, "dpo": PAIRS, "kto": RATED, "grpo": PROMPTS}


def letters(completions):
    return [sum(map(str.islower, text)) / 6 for text in completions]


def losses(run):
    return [step["loss"] for step in run.metrics()]


def assert_same_adapter(one, other, tolerance=0.0):
    first, second = (load_file(*run.result.glob("*model.safetensors")) for run in (one, other))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)
