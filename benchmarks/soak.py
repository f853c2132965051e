"""Memory over a long run, and the share of it that reporting takes.

python benchmarks/soak.py --steps 2000

The model is tiny, so a leak of a few kilobytes a step shows, and reporting is as large a share as it can be.
"""

import argparse
import io
import random
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import psutil

import ftnb
from ftnb.models._tiny import save_tiny
from ftnb.monitor._reporting import _Reporter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
steps, draw = parser.parse_args().steps, random.Random(0)
rows = [{"prompt": "?" * draw.randint(1, 60), "response": "!" * draw.randint(1, 60)} for _ in range(1000)]
resident, reporting, emit = {}, [], _Reporter.emit


def timed_emit(reporter, event):
    began = time.perf_counter()
    emit(reporter, event)
    if event["event"] == "step":
        reporting.append(time.perf_counter() - began)
        if event["step"] % (steps // 10) == 0:
            resident[event["step"]] = psutil.Process().memory_info().rss / 2**20


with tempfile.TemporaryDirectory() as place, patch.object(_Reporter, "emit", timed_emit):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        run = ftnb.train(
            model=save_tiny(f"{place}/tiny"),
            data={"path": rows, "cache_dir": place},
            train={"steps": steps, "batch_size": 4},
            run={"output": f"{place}/run", "save_every": 100, "eval_every": 100},
            fit={"devices": 1},
        )
    training = sum(event["seconds"] for event in run.metrics())
print("Resident MiB by step:", ", ".join(f"{step}: {size:.0f}" for step, size in resident.items()))
share = sum(reporting) / training
print(f"Reporting took {sum(reporting) / steps * 1e3:.3f} ms of a {training / steps * 1e3:.1f} ms step: {share:.2%}")
