"""Tokens a second: ftnb against TRL's defaults and the best-tuned peer.

python benchmarks/speed.py [FILE | dpo | grpo | random ...]

Each contender trains in a process of its own. After a warm-up step they take turns, a step each on the same rows, and
the medians are reported. The best peer is found first, by raising each peer's micro-batch size while that helps.
Its trial is on the race's own first step, so the ratio against the faster of those two times is given as well.
The model is small enough for a CPU. race.py has full-size models, and Unsloth.
"""

import argparse
import math
import multiprocessing
import os
import platform
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from contenders import Contender, Course, objective_of, train, warm_up_rows
from workloads import MODEL, WORKLOADS, preference_rows, random_rows, rows_of, tokens

from ftnb.data._groups import Example
from ftnb.hardware._machine import choose_precision, detect
from ftnb.kernels._tree import PackedLayout
from ftnb.models._spec import DTYPES
from ftnb.scoring._micro_batches import split_trees

BATCH, OBJECTIVES = 8, {"dpo": 8, "grpo": 4}  # rows in a step
FLOP_PER_TOKEN = 4 * 134.5e6  # two products with each of the model's weights: forward, and back to the input
OURS, DEFAULTS = Contender("ftnb"), Contender("TRL")
# Forked from a server that has done the imports, where no CUDA context is at stake.
PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")


def _serve(pipe, place: str, *arguments) -> None:
    def after_step(loss: float) -> None:
        nonlocal began
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        pipe.send((time.perf_counter() - began, loss))
        pipe.recv()
        began = time.perf_counter()

    began, tempfile.tempdir, os.environ["FTNB_CACHE"] = time.perf_counter(), place, place
    try:
        train(*arguments, after_step)
    except torch.OutOfMemoryError:
        pipe.send(None)
    except Exception as error:
        print(f"  {arguments[0]}: {type(error).__name__}: {error}", flush=True)
        raise


class Runner:
    """A contender that has warmed up, and waits to be told to take its next step."""

    def __init__(self, contender: Contender, rows: list[dict], batch: int, quant: str) -> None:
        (self.pipe, theirs), self.place = PROCESSES.Pipe(), tempfile.mkdtemp()
        course = Course(MODEL, warm_up_rows(rows[:batch]) + rows, batch, quant, choose_precision("auto", detect())[0])
        arguments = (theirs, self.place, contender, course)
        self.process = PROCESSES.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        self.pipe.recv()

    def step(self, patience: float | None = None) -> tuple[float, float] | None:
        """Seconds and loss, or None if it ran out of memory or patience."""
        self.pipe.send(True)
        return self.pipe.recv() if self.pipe.poll(patience) else None

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        shutil.rmtree(self.place)


def best_peer(rows: list[dict], quant: str) -> tuple[Contender, float]:
    """The fastest peer on one step of `rows`, and its seconds."""
    kinds = [(tool, free) for tool in ("transformers + peft", "TRL") for free in (False, True)]
    times: dict[Contender, float] = {}
    for tool, padding_free in kinds if objective_of(rows) == "sft" else [("TRL", False)]:
        for size in (1, 2, 4, 8)[padding_free:]:
            peer, fastest = Contender(tool, size, padding_free, recompute=False), min(times.values(), default=None)
            with closing(Runner(peer, rows, len(rows), quant)) as runner:
                result = runner.step(fastest and fastest * 1.1)
            print(f"  {peer}: {f'{result[0]:.1f} s' if result else 'slower'}", flush=True)
            if result:
                times[peer] = result[0]
            elif not torch.cuda.is_available():  # a GPU may need a large micro-batch before it gains
                break
    return min(times.items(), key=lambda item: item[1])


def ceiling() -> float:
    """FLOP/s of one large matrix product."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, times = torch.randn(size, size, device=device).to(DTYPES[choose_precision("auto", detect())[0]]), []
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def race(
    rows: list[dict], batch: int, quant: str, steps: dict[Contender, int]
) -> dict[Contender, list[tuple[float, float]]]:
    results, runners = {contender: [] for contender, count in steps.items() if count}, {}
    with ExitStack() as stack:
        for contender in results:
            try:
                runners[contender] = stack.enter_context(closing(Runner(contender, rows, batch, quant)))
            except EOFError:
                if contender == OURS:
                    raise
                print(f"  {contender} failed to start")
        for step in range(max(steps.values())):
            for contender, runner in list(runners.items())[:: -1 if step % 2 else 1]:
                if step < steps[contender] and (result := runner.step()):
                    results[contender].append(result)
                elif step < steps[contender]:
                    print(f"  {contender} ran out of memory")
                    steps[contender] = 0
    return {contender: timed for contender, timed in results.items() if timed}


def computed_tokens(rows: list[dict]) -> int:
    """What ftnb puts through the model at its default micro-batch on a CPU."""
    examples = [Example(*[np.array(row["input_ids"])] * 2) for row in rows]
    parts = ([examples[at] for at in part] for part in split_trees([[one] for one in examples], 4096))
    return sum(len(PackedLayout(part, torch.device("cpu")).ids) for part in parts)


def report(steps: list[list[dict]], results: dict, trial: float, flops: float | None) -> None:
    for contender, timed in results.items():
        ratios = [seconds / ours for (seconds, _), (ours, _) in zip(timed, results[OURS], strict=False)]
        versus = f"; ftnb is {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" * (contender != OURS)
        print(f"{contender}: seconds", *(f"{seconds:.3g}" for seconds, _ in timed), end=f"{versus}; losses ")
        print(*(f"{loss:.3f}" for _, loss in timed))
    best = min([trial, *(timed[0][0] for contender, timed in results.items() if contender != OURS)])
    print(f"Against any peer's best time for the first step, {best:.3g} s, ftnb is {best / results[OURS][0][0]:.2f}×")
    if flops and objective_of(steps[0]) == "sft":
        timed = list(zip(steps, (seconds for seconds, _ in results[OURS]), strict=True))
        speed, computed = (
            median(count(step) / seconds for step, seconds in timed) for count in (tokens, computed_tokens)
        )
        share = computed * FLOP_PER_TOKEN / flops
        print(f"ftnb trains {speed:,.0f} tokens/s and computes {computed:,.0f}: {share:.0%} of the ceiling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[*WORKLOADS, *map(Path, OBJECTIVES)])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument(
        "--default-steps", type=int, default=2, help="steps for TRL's defaults, which are slow on a CPU"
    )
    parser.add_argument("--no-nf4", action="store_true", help="don't repeat the first file in NF4")
    parser.add_argument("--nf4-only", action="store_true")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="race a padding-free transformers + peft, without a search for the best peer",
    )
    options = parser.parse_args()
    if missing := [str(path) for path in options.files if not (path.exists() or str(path) in [*OBJECTIVES, "random"])]:
        parser.error(f"no such file: {', '.join(missing)}. Name a data file of your own.")
    PROCESSES.set_forkserver_preload(["trl.trainer.sft_trainer", "ftnb.launch._launch"])
    hardware, flops = detect(), None if options.quick else ceiling()
    device = hardware.gpus[0].name if hardware.gpus else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    reach = f"; matrix products reach {flops / 1e9:,.0f} GFLOP/s" if flops else ""
    print(f"{device}; {choose_precision('auto', hardware)[0]}{reach}")
    races = [(path, "none") for path in options.files if not options.nf4_only]
    for path, quant in races + [(options.files[0], "4bit")] * (not options.no_nf4):
        batch = OBJECTIVES.get(name := str(path), BATCH)
        make = partial(preference_rows, name) if name in OBJECTIVES else partial(rows_of, path)
        rows = (random_rows if name == "random" else make)(options.steps * batch)
        print(f"\n{path.name}, quant {quant}", flush=True)
        peer, trial = (
            (Contender("transformers + peft", batch, True, False), math.inf)
            if options.quick
            else best_peer(rows[:batch], quant)
        )
        steps = {OURS: options.steps, peer: options.steps, DEFAULTS: options.default_steps}
        if len(results := race(rows, batch, quant, steps)) < 2:
            raise SystemExit("No peer could train, so there was no race.")
        report([rows[first : first + batch] for first in range(0, len(rows), batch)], results, trial, flops)


if __name__ == "__main__":
    main()
