"""Three epochs on pictures, in ftnb and in TRL: SmolVLM-256M-Instruct, with LoRA on its language model.

python benchmarks/pictures.py [PICTURES]

Both get the same rows, one tile a picture and 8 rows a step, and TRL is tried with and without recomputation. The
time runs from the call to the last step, so loading and preparing count. ftnb starts with an empty cache.
"""

import io
import os
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout

import torch
import trl
from contenders import RATE
from datasets import Dataset, Image
from peft import LoraConfig
from pyarrow import parquet
from transformers import AutoModelForImageTextToText, AutoProcessor
from workloads import DATA

import ftnb
from ftnb.hardware._machine import choose_precision, detect
from ftnb.models._spec import DTYPES

MODEL, QUESTION, EPOCHS = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is this?", 3


def with_ftnb(rows: list[dict]) -> float:
    began = time.perf_counter()
    times: dict[str, float] = {}
    ftnb.train(
        model={"name": MODEL, "quant": "none"},
        data={"path": rows, "prompt": QUESTION, "eval_size": 0, "cache_dir": "cache"},
        train={"epochs": EPOCHS, "lr": RATE},
        fit={"devices": 1},
        run={"output": "run", "report_time": 0},
        listeners=[lambda event: times.update({event["event"]: time.perf_counter()})],
    )
    return times["step"] - began


def with_trl(rows: list[dict], recompute: bool) -> float:
    began, precision = time.perf_counter(), choose_precision("auto", detect())[0]
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size={"longest_edge": 512})
    prompt = [{"role": "user", "content": QUESTION}]
    chats = [
        {"image": row["image"], "prompt": prompt, "completion": [{"role": "assistant", "content": row["label"]}]}
        for row in rows
    ]
    settings = trl.SFTConfig(
        "run",
        num_train_epochs=EPOCHS,
        learning_rate=RATE,
        gradient_checkpointing=recompute,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=not torch.cuda.is_available(),
        max_length=None,
        save_strategy="no",
        report_to=[],
    )
    settings._n_gpu = min(settings.n_gpu, 1)
    trl.SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=DTYPES[precision]),
        args=settings,
        train_dataset=Dataset.from_list(chats).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"),
    ).train()
    return time.perf_counter() - began


def main() -> None:
    rows = parquet.read_table(DATA / "fashion.parquet").to_pylist()[: int(sys.argv[1]) if sys.argv[1:] else 16]
    os.environ["CI"] = "1"  # or TRL reports to the hub
    ways = {
        "ftnb": with_ftnb,
        "TRL": lambda rows: with_trl(rows, False),
        "TRL, recomputing": lambda rows: with_trl(rows, True),
    }
    seconds = {}
    for name, train in ways.items():
        with (
            tempfile.TemporaryDirectory() as place,
            chdir(place),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            seconds[name] = train(rows)
        print(f"{name}: {seconds[name]:.0f} s for {EPOCHS} epochs of {len(rows)} pictures", flush=True)
    ours = seconds.pop("ftnb")
    print(f"ftnb is {min(seconds.values()) / ours:.2f} times as fast as TRL's best")


if __name__ == "__main__":
    main()
