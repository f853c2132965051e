"""Milliseconds a step on a GPU, with full-size models: ftnb against Unsloth and TRL.

python benchmarks/race.py [--unsloth PYTHON] [MODEL:QUANT:PRECISION:WORK[:GIB] ...]

Models have their published shapes and random weights. WORK is gsm8k, short, policy, long, dpo, grpo or random, and GIB
limits the card's memory. Every contender trains LoRA at r=16 on all linear layers, and is timed on the same steps of
8 rows. Those come after a lead-in, which for ftnb is long enough to capture its usual graphs. Each peer races at its
defaults, and without recomputation, which is its best. PYTHON belongs to an environment that has Unsloth.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

import torch
from contenders import Contender, Course, warm_up_rows
from shapes import shape_of
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL, rows_for

from ftnb.models._tiny import tiny_tokenizer

HEATS = [f"qwen3-4b:4bit:bf16:{work}" for work in ("gsm8k", "short", "policy", "dpo", "long")]
HEATS += ["qwen3-0.6b:none:bf16:gsm8k", "llama-3.1-8b:4bit:fp16:gsm8k:14.56"]
LEAD_IN = {"long": 1, "policy": 16, "grpo": 1}  # ftnb's, in steps, where it isn't 24; a peer's is 1


@dataclass(frozen=True)
class Heat:
    model: str
    quant: str
    precision: str
    work: str
    gib: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, vars(self).values()))

    @property
    def batch(self) -> int:
        return 4 if self.work == "grpo" else 8


def save_model(name: str, folder: Path, tokenizer) -> None:
    config = shape_of(name)
    config.bos_token_id, config.eos_token_id, config.pad_token_id = 1, 2, 0
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    tokenizer.save_pretrained(folder)


def contenders(heat: Heat, options: argparse.Namespace) -> dict[str, Contender]:
    fit = dict(setting.split("=") for setting in options.fit)
    roomy = 32 if heat.work == "grpo" else 4 if heat.gib or heat.work in ("long", "policy") else 8
    every = {"ftnb": Contender("ftnb", fit=fit)}
    for tool in ["Unsloth"] * bool(options.unsloth) + ["TRL"]:
        every[f"{tool}'s defaults"] = Contender(tool, 32 if heat.work == "grpo" else None)
        every[f"{tool}'s best"] = Contender(tool, roomy, recompute=False)
    return {name: contender for name, contender in every.items() if any(part in name for part in options.only)}


def run_lane(heat: Heat, contender: Contender, rows: list[dict], lane: Path, options) -> None:
    """The timed rows are the file's first. The lead-in has later ones, and the last step is for the profiler."""
    timed, later = rows[: options.steps * heat.batch], rows[options.steps * heat.batch :]
    lead_in = later if contender.tool == "ftnb" else later[: heat.batch]
    ordered = warm_up_rows(timed[: heat.batch]) + lead_in + timed + timed[: heat.batch] * options.profile
    course = Course(str(options.folder / heat.model), ordered, heat.batch, heat.quant, heat.precision)
    settings = {"gib": float(heat.gib or 0), "profile": options.profile}
    lane.write_text(json.dumps({"contender": asdict(contender), "course": asdict(course), **settings}))
    python = options.unsloth if contender.tool == "Unsloth" else sys.executable
    with lane.with_suffix(".log").open("w") as log:
        subprocess.run(
            [python, Path(__file__).with_name("race_lane.py"), lane],
            cwd=lane.parent,  # Unsloth writes its compiled code there
            env=os.environ | {"FTNB_RACE_OUTPUT": str(lane.with_suffix(".run"))},
            stdout=log,
            stderr=log,
        )


def report(title: str, lane: Path, options: argparse.Namespace) -> bool:
    if not lane.with_suffix(".result").exists():
        print(f"{title}: failed:", *lane.with_suffix(".log").read_text().splitlines()[-1:])
        return False
    found = json.loads(lane.with_suffix(".result").read_text())
    first, *seconds = found["seconds"][: -1 if options.profile else None]
    timed = seconds[-options.steps :]
    print(
        f"{title}: {1000 * median(timed):,.0f} ms ({1000 * min(timed):,.0f} to {1000 * max(timed):,.0f}); "
        f"mean with the lead-in {1000 * fmean(seconds):,.0f}; first step after {first:.0f} s, at a loss of "
        f"{found['losses'][0]:.3f}; {found['gib']:.1f} GiB"
    )
    if options.profile:
        kinds = ", ".join(f"{kind} {ms:.0f} ms" for kind, ms in sorted(found["profile"]["kinds"].items()))
        print(f"    {found['profile']['kernels']:,} kernels: {kinds}")
    return True


def race(options: argparse.Namespace) -> bool:
    heats = [Heat(*text.split(":")) for text in options.heats]
    is_offline = {heat.work for heat in heats} == {"random"}
    tokenizer = (
        tiny_tokenizer() if is_offline else AutoTokenizer.from_pretrained(options.tokenizer, pad_token="<|endoftext|>")
    )
    for name in {heat.model for heat in heats}:
        if not (options.folder / name).exists():
            save_model(name, options.folder / name, tokenizer)
            torch.cuda.empty_cache()
    place, lanes = Path(tempfile.mkdtemp(dir=options.folder)), {}
    for heat in heats:
        count = (options.steps + LEAD_IN.get(heat.work, 24)) * heat.batch
        rows = rows_for(heat.work, count, str(options.folder / heat.model))
        for name, contender in contenders(heat, options).items():
            lanes[f"{heat}, {name}"] = heat, contender, rows, place / f"{len(lanes)}.json"
    print(torch.cuda.get_device_name(), flush=True)
    finished = {}
    with ThreadPoolExecutor(options.together) as pool:
        running = {pool.submit(run_lane, *lane, options): title for title, lane in lanes.items()}
        for title in map(running.get, as_completed(running)):
            finished[title] = report(title, lanes[title][-1], options)
            sys.stdout.flush()
    return all(has_finished for title, has_finished in finished.items() if title.endswith("ftnb"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("heats", nargs="*", default=HEATS)
    parser.add_argument("--unsloth", metavar="PYTHON")
    parser.add_argument("--only", action="append", help="only the contenders whose names hold this")
    parser.add_argument("--steps", type=int, default=7, help="how many are timed")
    parser.add_argument("--fit", action="append", default=[], metavar="KEY=VALUE", help="one of ftnb's fit settings")
    parser.add_argument("--profile", action="store_true", help="also say where the card's time goes")
    parser.add_argument("--together", type=int, default=1, help="how many may load at once; one is timed at a time")
    parser.add_argument("--tokenizer", default=MODEL)
    parser.add_argument("--folder", type=Path, help="keeps the models for another race")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this race needs a GPU. speed.py runs on a CPU.")
    with tempfile.TemporaryDirectory() as folder:
        options.only = options.only or [""]
        options.folder = (options.folder or Path(folder)).absolute()
        sys.exit(not race(options))


if __name__ == "__main__":
    main()
