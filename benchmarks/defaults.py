"""Which rate and length learn best: SmolLM2-135M-Instruct with LoRA on real data, scored on rows that it never saw.

python benchmarks/defaults.py [banking gsm8k short] [50 300 2000] [default 2e-4x1 6e-4x3 ...]

`6e-4x3` is a rate and a count of epochs. Rows are of 256 tokens at most.
"""

import io
import json
import sys
import tempfile
from contextlib import chdir, redirect_stdout

import pandas as pd
from transformers import AutoTokenizer
from workloads import DATA, MODEL

import ftnb

SIZES, SETTINGS = ["50", "300", "2000"], ["default", "2e-4x1", "3e-4x3", "6e-4x3", "6e-4x10"]


def banking():
    tables = (pd.read_csv(DATA / f"banking_{part}.csv").sample(frac=1, random_state=0) for part in ("train", "test"))
    return [list(zip(table.text, table.category, strict=True)) for table in tables]


def split(pairs):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    short = [pair for pair in dict(pairs).items() if len(tokenizer.encode(" ".join(pair))) <= 220]
    return short[40:], short[:40]


def gsm8k():
    rows = map(json.loads, (DATA / "gsm8k_train.jsonl").read_text().splitlines())
    return split((row["question"], row["answer"]) for row in rows)


def short():
    table = pd.read_csv(DATA / "short_answers.csv", dtype=str, keep_default_na=False)
    return split(zip(table.prompt, table.completion.str.strip(), strict=True))


def scored(train, test, setting, exact):
    rows = [[{"prompt": prompt, "response": answer} for prompt, answer in pairs] for pairs in (train, test)]
    rate, _, epochs = setting.partition("x")
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        run = ftnb.train(
            model=MODEL,
            data={"path": rows[0], "eval_path": rows[1], "eval_size": len(test)},
            train={"lr": rate, "epochs": epochs} if epochs else {},
            run={"output": "run", "report_time": 0, "eval_every": 0},
        )
        first, *_, last = run.metrics("eval")
        text = f"{run.config.train.lr:g} for {last['step']} steps, loss {first['loss']:.3f} -> {last['loss']:.3f}"
        if exact:
            said = run.generate([prompt for prompt, _ in test], max_new_tokens=24)
            text += f", {sum(one == wanted for one, (_, wanted) in zip(said, test, strict=True))} of {len(test)} right"
    return text


def main():
    sets, words = {each.__name__: each for each in (banking, gsm8k, short)}, sys.argv[1:]
    for name in [word for word in words if word in sets] or sets:
        train, test = sets[name]()
        for size in [int(word) for word in [word for word in words if word.isdigit()] or SIZES]:
            for setting in [word for word in words if word not in sets and not word.isdigit()] or SETTINGS:
                if size <= len(train):
                    found = scored(train[:size], test, setting, exact=name in ("banking", "short"))
                    print(f"{name}, {size} rows, {setting}: {found}", flush=True)


if __name__ == "__main__":
    main()
