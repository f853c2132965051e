"""Tokens a second while generating, and rows a second while predicting: ftnb against transformers + peft and Unsloth.

python benchmarks/generation.py [MODEL[:QUANT[:PRECISION[:GIB]]]] [--unsloth PYTHON]

On a GPU the model has its published shape and random weights, and GIB limits the card's memory. On a CPU it is
SmolLM2-135M-Instruct. ftnb trains an adapter for a few steps, and every contender answers GSM8K's prompts with it,
greedily, 64 tokens each. The time is the median of three calls after a first, and includes reading the prompts.
Then ftnb predicts banking messages through `run.predict`, and chooses among 10 and 1,000 labels.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

NEW_TOKENS = 64


def seconds_of(work, repeats: int = 3) -> tuple[float, float]:
    """The first call's, and the median of the next ones'. Each gives its results on the host."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return seconds[0], median(seconds[1:])


def report(tool: str, generate, prompts: list[list[int]], sizes: list[int]) -> None:
    for size in sizes:
        first, usual = seconds_of(lambda: generate(prompts[:size]))  # noqa: B023
        print(f"{tool}, {size} at once: {size * NEW_TOKENS / usual:,.0f} tokens/s; the first call took {first:.1f} s")
        sys.stdout.flush()


def peer(tool: str, course_file: str) -> None:
    """Runs in a process, and perhaps an environment, of its own."""
    course = json.loads(Path(course_file).read_text())
    if tool == "Unsloth":
        from unsloth import FastLanguageModel
    import torch
    from contenders import DTYPES, Course, peer_base
    from peft import PeftModel

    if tool == "Unsloth":
        numbers = {"dtype": DTYPES[course["precision"]], "load_in_4bit": course["quant"] == "4bit"}
        model = FastLanguageModel.for_inference(FastLanguageModel.from_pretrained(course["adapter"], **numbers)[0])
    else:
        base = peer_base(Course(course["model"], [], 0, course["quant"], course["precision"]))
        model = PeftModel.from_pretrained(base, course["adapter"]).eval()

    def generate(prompts: list[list[int]]) -> list:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=model.device)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(input_ids=ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).tolist()

    torch.backends.cuda.enable_cudnn_sdp(False)  # which would spend most of its time on new shapes
    report(tool, generate, course["prompts"], course["sizes"])


def ours(run, generator, formatter, questions: list[list[int]], sizes: list[int]) -> None:
    import pandas as pd
    from workloads import DATA

    report("ftnb", lambda rows: generator.generate(rows, [], NEW_TOKENS), questions, sizes)
    messages = pd.read_csv(DATA / "banking_train.csv")[["text"]]
    rows = pd.concat([messages] * (4 if generator.model.device.type == "cuda" else 1), ignore_index=True)
    rows["text"] = [f"{number}. {text}" for number, text in enumerate(rows.text)]  # so that no two are alike
    for table, repeats in ((rows, 1), (rows[:1], 3)):
        _, usual = seconds_of(lambda: run.predict(table), repeats)  # noqa: B023
        print(f"ftnb, predict on {len(table):,} rows: {usual:.2f} s, {len(table) / usual:,.0f} rows/s", flush=True)
    names = sorted(set(pd.read_csv(DATA / "banking_train.csv").category))
    words = sorted({word for text in messages.text for word in text.lower().split() if word.isalpha()})
    others = [f"{words[index % len(words)]}_{words[index * 7 % 101]}" for index in range(1000 - len(names))]
    prompts = [formatter.prompt_ids(text) for text in messages.text[:32]]
    for labels in (names, names + others):
        ids = {label: formatter.tokenizer.encode(label) + formatter.stop_ids[:1] for label in labels}
        _, usual = seconds_of(lambda: generator.choose(prompts, ids), 1)  # noqa: B023
        print(f"ftnb, choosing among {len(ids):,} labels: {len(prompts) / usual:,.1f} rows/s", flush=True)


def race(options: argparse.Namespace, folder: Path) -> None:
    import torch
    from contenders import limit_memory
    from race import save_model
    from transformers import AutoTokenizer
    from workloads import DATA, MODEL, rows_for

    import ftnb
    from ftnb.inference._saved import forget_models, trained_generator
    from ftnb.run._folder import RunFolder

    has_gpu = torch.cuda.is_available()
    usual = ["qwen3-4b", "4bit", "fp16", ""] if has_gpu else [MODEL, "none", "fp32", ""]
    given = options.model.split(":") if options.model else []
    model, quant, precision, gib = given + usual[len(given) :]
    if has_gpu:
        name, model = model, str(folder / model)
        if not Path(model).exists():
            save_model(name, Path(model), AutoTokenizer.from_pretrained(options.tokenizer, pad_token="<|endoftext|>"))
        if gib:
            limit_memory(float(gib))
    run = ftnb.train(
        model={"name": model, "quant": quant, "precision": precision},
        data={"path": DATA / "banking_train.csv", "eval_size": 0},
        train={"steps": options.steps, "batch_size": 8, "lr": 5e-4},
        fit={"devices": 1, "graphs": "auto"},
        run={"output": tempfile.mkdtemp(dir=folder), "report_time": 0},
    )
    prompts = [row["input_ids"][: row["labels"].count(-100)] for row in rows_for("gsm8k", max(options.sizes), model)]
    ours(run, *trained_generator(RunFolder(run.path)), prompts, options.sizes)
    forget_models()
    course = {"model": model, "quant": quant, "precision": precision, "adapter": str(run.result)}
    course_file = run.path / "course.json"
    course_file.write_text(json.dumps(course | {"prompts": prompts, "sizes": options.sizes}))
    peers = {} if options.alone else {"transformers + peft": sys.executable, "Unsloth": options.unsloth}
    for tool, python in peers.items():
        if python:
            subprocess.run([python, Path(__file__).absolute(), "--peer", tool, course_file], cwd=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--unsloth", metavar="PYTHON", help="of an environment that has Unsloth")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 32, 128], help="how many prompts at once")
    parser.add_argument("--steps", type=int, default=60, help="of training")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, help="keeps the model for another race")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        peer(*arguments.peer)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            race(arguments, (arguments.folder or Path(scratch)).absolute())
