"""What a small student gains from a teacher: by its labels, by rows that it writes, and by distillation.

python benchmarks/teacher.py labels examples kl step --data FOLDER

FOLDER holds banking_train.csv and banking_test.csv (text, category), and gsm8k_train.jsonl and gsm8k_test.jsonl.

labels    The teacher labels the training messages from descriptions. Both models are scored on the test file.
examples  Three real examples of each label, alone and with made rows added, with a paired interval.
kl        KL from the teacher on its answers to held-out prompts, after equal steps on its answers or its distribution.
step      Seconds for a step on the student's own answers, beside TRL's DistillationTrainer.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import ftnb
from ftnb.evaluation._scores import interval
from ftnb.inference._saved import forget_models
from ftnb.models._spec import DTYPES

LABELS = {
    "card_arrival": "a card that was sent has not arrived yet, or the customer wants to track it",
    "card_delivery_estimate": "how long the delivery of a new card will take",
    "change_pin": "how or where to change a PIN",
    "exchange_rate": "which exchange rates are used",
    "lost_or_stolen_card": "a card is lost or stolen",
    "pending_top_up": "a top-up is still pending",
    "pin_blocked": "a PIN is blocked after wrong attempts",
    "request_refund": "a refund for a purchase, or cancelling one",
    "terminate_account": "closing or deleting the account",
    "top_up_failed": "a top-up failed or was declined",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(options, name, data, **settings):
    run = {"output": options.scratch / name, "report_time": 0}
    return ftnb.train(
        model=options.student, data={"path": data, "eval_size": 0}, run=run, fit={"devices": 1}, **settings
    )


def banking(options):
    return [pd.read_csv(options.data / f"banking_{split}.csv") for split in ("train", "test")]


def hits(model, test, **task):
    return (model.predict(test["text"], **task)["prediction"] == test["category"]).astype(int)


def compared(names, first, second):
    gain = interval((second - first).tolist(), is_difference=True)
    return dict(zip(names, (first.mean(), second.mean()), strict=True)) | {"gain, with its interval": gain}


def labels(options):
    rows, test = banking(options)
    teacher = ftnb.load(options.teacher)
    labelled = teacher.predict(rows[["text"]].head(options.rows), labels=LABELS)
    by_teacher = hits(teacher, test, labels=LABELS)
    return compared(("teacher", "student"), by_teacher, hits(train(options, "labels", labelled), test))


def examples(options):
    rows, test = banking(options)
    few = rows.groupby("category").head(3)
    out = options.scratch / "made.jsonl"
    made = ftnb.make_data(options.teacher, out, count=options.rows, examples=few, labels=LABELS)
    alone = hits(train(options, "alone", few.rename(columns={"text": "prompt", "category": "response"})), test)
    return compared(("alone", "with made rows"), alone, hits(train(options, "made", made), test))


def questions(options, split, count):
    lines = (options.data / f"gsm8k_{split}.jsonl").read_text().splitlines()[:count]
    return [json.loads(line)["question"] for line in lines]


@torch.no_grad()
def held_out_kl(options, runs, prompts, answers):
    """Over the whole vocabulary, by stock transformers and peft."""
    forget_models()
    tokenizer = AutoTokenizer.from_pretrained(options.student)
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32).to(DEVICE)
    base = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32).to(DEVICE)
    first, *others = runs
    student = PeftModel.from_pretrained(base, runs[first].result, adapter_name=first)
    for name in others:
        student.load_adapter(runs[name].result, adapter_name=name)
    divergences = {name: [] for name in runs}
    for prompt, answer in zip(prompts, answers, strict=True):
        asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        start = len(asked["input_ids"])
        ids = torch.tensor([asked["input_ids"] + tokenizer.encode(answer)], device=DEVICE)
        wanted = teacher(ids).logits[0, start - 1 : -1].log_softmax(-1)
        for name in runs:
            student.set_adapter(name)
            given = student(ids).logits[0, start - 1 : -1].log_softmax(-1)
            divergences[name] += (wanted.exp() * (wanted - given)).sum(-1).tolist()
    return {name: statistics.fmean(values) for name, values in divergences.items()}


def kl(options):
    prompts = questions(options, "train", options.rows)
    held_out = questions(options, "test", options.test_rows)
    answers = ftnb.load(options.teacher).generate(prompts + held_out, max_new_tokens=options.new_tokens)
    rows = [{"prompt": prompt, "response": answer} for prompt, answer in zip(prompts, answers, strict=False)]
    equal = {"train": {"steps": options.steps, "batch_size": options.batch_size, "lr": options.lr}}
    runs = {"answers": train(options, "answers", rows, **equal)}
    for share in options.on_policy:
        distill = {"teacher": options.teacher, "on_policy": share, "max_new_tokens": options.new_tokens}
        name = f"distilled, {share:.0%} on its own answers"
        runs[name] = train(options, f"distilled-{share}", rows, objective="distill", distill=distill, **equal)
    return held_out_kl(options, runs, held_out, answers[len(prompts) :])


class Stamps(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())

    def listen(self, event):
        if event["event"] == "step":
            self.times.append(time.perf_counter())

    @property
    def seconds(self):
        """Of the median step after the first."""
        return statistics.median(later - earlier for earlier, later in pairwise(self.times))


def step(options):
    """TRL has the whole step as one batch, no recomputation, and the same precision and adapter."""
    prompts = questions(options, "train", options.batch_size * options.timed_steps)
    ours = Stamps()
    run = train(
        options,
        "step",
        [{"prompt": prompt} for prompt in prompts],
        objective="distill",
        distill={"teacher": options.teacher, "on_policy": 1, "max_new_tokens": options.new_tokens},
        train={"steps": options.timed_steps, "batch_size": options.batch_size},
        listeners=[ours.listen],
    )
    precision = run.config.model.precision
    loading = {"dtype": str(DTYPES[precision]).removeprefix("torch.")}
    arguments = trl.DistillationConfig(
        options.scratch / "trl",
        model_init_kwargs=loading,
        teacher_model_init_kwargs=loading,
        max_steps=options.timed_steps,
        per_device_train_batch_size=options.batch_size,
        max_completion_length=options.new_tokens,
        gradient_checkpointing=False,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to=[],
    )
    theirs = Stamps()
    trl.DistillationTrainer(
        options.student,
        options.teacher,
        arguments,
        Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[theirs],
    ).train()
    return {"precision": precision, "ftnb": ours.seconds, "TRL": theirs.seconds, "ratio": theirs.seconds / ours.seconds}


MEASURES = {"labels": labels, "examples": examples, "kl": kl, "step": step}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=300, help="to label, to make, or to distil on")
    parser.add_argument("--test-rows", type=int, default=50, help="for kl")
    parser.add_argument("--steps", type=int, default=100, help="for kl")
    parser.add_argument("--lr", type=float, default=2e-4, help="for kl")
    parser.add_argument("--on-policy", type=float, nargs="+", default=[0, 1], help="for kl")
    parser.add_argument("--timed-steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=256)
    options = parser.parse_args()
    os.environ["CI"] = "1"  # or TRL's trainer reports to the hub
    for name in options.measures:
        with tempfile.TemporaryDirectory() as scratch:
            options.scratch = Path(scratch)
            print(f"RESULT {name}: {MEASURES[name](options)}", flush=True)
