"""What reporting costs for each step, and how long viewers take on a long run.

python benchmarks/monitoring.py [--steps 100000] [--trackers tensorboard]
"""

import argparse
import io
import os
import platform
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout

from ftnb import Config
from ftnb.monitor._dashboard import RunFollower
from ftnb.monitor._dashboard_view import board_html
from ftnb.monitor._plots import plot_curves
from ftnb.monitor._reporting import reporting
from ftnb.run._folder import RunFolder
from ftnb.run._pause import pausing


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def seconds_per_step(folder: RunFolder, config: Config, steps: int) -> float:
    """The log, both monitors, the trackers and the check for a pause: all that the loop does besides training."""
    values = {"lr": 2e-4, "grad_norm": 0.7, "accuracy": 0.6, "epoch": 0.5, "seconds": 1.0}
    values |= dict.fromkeys(("tokens", "computed_tokens", "trained_tokens"), 4000)
    with redirect_stdout(io.StringIO()), folder.claim(), reporting(folder, config) as emit:
        emit({"event": "start", "step": 0, "steps": steps})
        with pausing(folder, 3600, time.monotonic()) as pause:
            began = time.perf_counter()
            for step in range(1, steps + 1):
                emit({"event": "step", "step": step, "loss": 1 + 1 / step, **values})
                pause.reason(1.0)
            seconds = time.perf_counter() - began
        emit({"event": "end", "status": "finished", "step": steps})
    return seconds / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--trackers", nargs="*", default=[], choices=["tensorboard"])
    options = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}, {options.steps:,} steps")
    with tempfile.TemporaryDirectory() as place:
        folder = RunFolder(place)
        cost = seconds_per_step(folder, Config(run={"trackers": options.trackers}), options.steps)
        print(f"reporting: {cost * 1e3:.3f} ms a step, under 2% of any step longer than {cost * 50e3:.1f} ms")
        reader = folder.follow()
        print(f"reading the log: {timed(reader.read):.2f} s; looking again: {timed(reader.read) * 1e3:.2f} ms")
        print(f"plotting: {timed(lambda: plot_curves(reader.events).savefig(io.BytesIO())):.2f} s")
        follower = RunFollower(folder)
        print(f"dashboard: opening {timed(follower.update):.2f} s", end="; ")
        size = len(board_html(follower.board))
        print(f"a redraw {timed(lambda: board_html(follower.board)) * 1e3:.1f} ms and {size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
