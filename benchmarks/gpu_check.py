"""Proves ftnb on this machine's GPU in about ten minutes, and writes what it found to one Markdown page.

python benchmarks/gpu_check.py [PAGE]

Every part is a command that can be run alone. One that fails or hangs is reported, and the rest still run. Nothing is
downloaded: the models have random weights. It exits with 1 if any part failed.
"""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from ftnb._errors import printable
from ftnb.run._events import redacted

ROOT, PATIENCE = Path(__file__).parents[1], 900  # seconds for one part
IS_MOCK = "mock_t4" in os.environ.get("LD_PRELOAD", "")


@dataclass(frozen=True)
class Part:
    title: str
    status: str  # passed, FAILED or skipped
    output: str
    seconds: float = 0


def without_private_details(text: str) -> str:
    """No secret, folder, user or host. A path keeps its last name, which says where an error was."""
    text = re.sub(r"(?<![\w.:/])(?:/[^\s/'\":]+)+/|\b[A-Z]:\\(?:[^\s\\]+\\)+", "…/", redacted(text))
    for name in (socket.gethostname(), getpass.getuser()):
        text = re.sub(rf"\b{re.escape(name)}\b", "[private]", text)
    return printable(text)


def run(title: str, *arguments: str, **environment: str) -> Part:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=PATIENCE)
        has_hung = process.poll() is None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it started
    output, errors = process.communicate()
    errors += f"\nStopped after {PATIENCE} seconds." * has_hung
    failed = process.returncode != 0
    output += "".join(errors.splitlines(keepends=True)[-15:]) * failed
    return Part(title, "FAILED" if failed else "passed", output.strip(), time.monotonic() - began)


def tests(title: str, *arguments: str) -> Part:
    if not (find_spec("pytest") and find_spec("hypothesis") and find_spec("xdist")):
        return Part(title, "FAILED", "These need: pip install pytest pytest-xdist hypothesis")
    return run(title, "-m", "pytest", "-n0", "-q", "--tb=line", "-rfs", "--disable-warnings", *arguments)


def race() -> Part:
    """A short form of the race. UNSLOTH_PYTHON names the Python of an environment that has Unsloth."""
    heat = f"{'tiny' if IS_MOCK else 'qwen3-0.6b'}:4bit:fp16:random"
    unsloth = ["--unsloth", os.environ["UNSLOTH_PYTHON"]] if os.environ.get("UNSLOTH_PYTHON") else []
    return run(
        "The speed race, in NF4", "benchmarks/race.py", heat, "--steps=5", "--only=ftnb", "--only=best", *unsloth
    )


def parts(folder: str, cards: int):
    yield run("The doctor: gradients, NF4, memory and resuming", "-m", "ftnb", "doctor", "--verify", "method=scratch")
    yield tests("Equal to stock transformers and peft", "tests/cuda/test_equality_on_cuda.py")
    case = "1b:8192:here:model.quant=4bit:fit.micro_tokens=8192:fit.tile_tokens=2048:fit.offload_activations=true"
    yield run("Planned against real memory", "benchmarks/full_size.py", folder, case, MOCK_T4_DRY="1")
    yield tests("CUDA graphs and compiling", "tests/cuda/test_graphs.py")
    yield tests("Running out of memory", "tests/cuda/test_small_card.py")
    yield tests("A kill and a resume", "tests/cuda/test_jobs.py", "-k", "killed")
    if cards > 1 or IS_MOCK:
        yield tests("Two cards", "tests/cuda/test_two_cards.py", "-k", "learn_what_one_does and 4bit")
    else:
        yield Part("Two cards", "skipped", "This machine has one.")
    yield race()


def page(found: list[Part], cards: list[str]) -> str:
    lines = [f"# ftnb on {'a mock T4' if IS_MOCK else ' and '.join(cards)}", "", f"Checked on {date.today()}."]
    lines += ["A mock's kernels are the CPU's, and its timings mean nothing."] * IS_MOCK
    lines += ["", "| Part | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {part.title} | {part.status} | {part.seconds:.0f} |" for part in found]
    for part in found:
        shown = without_private_details(part.output).splitlines()
        lines += ["", f"## {part.title}", "", *(f"    {line}".rstrip() for line in shown)]
    return "\n".join(lines) + "\n"


def main(out: str = "gpu-check.md") -> None:
    names = "import json, ftnb.hardware._machine as m; print(json.dumps([gpu.name for gpu in m.detect().gpus]))"
    if not (cards := json.loads(subprocess.check_output([sys.executable, "-c", names]))):  # this process takes no card
        sys.exit("torch finds no GPU. `ftnb doctor` says why, and `make gpu-check` then uses a mock T4.")
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts(folder, len(cards)):
            found.append(part)
            print(f"{part.status:8}{part.title} ({part.seconds:.0f} s)", flush=True)
            Path(out).write_text(page(found, cards), encoding="utf-8")  # a session may end at any time
    print(f"The page is {out}.")
    sys.exit(any(part.status == "FAILED" for part in found))


if __name__ == "__main__":
    main(*sys.argv[1:])
