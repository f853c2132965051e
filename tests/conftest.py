import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The models are tiny and several test processes run at once: more threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SHARED = Path(__file__).parents[2] / "shared"
LONGEST_FILES = {"ranks_processes", "ui_browser", "survival", "ranks", "plan", "trl", "recipes", "train"}


def pytest_collection_modifyitems(items):
    # A worker takes a whole file, so a long one begun last would leave the other core idle.
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST_FILES)


def pytest_collection_finish():
    gc.freeze()  # or much of each tiny run is spent looking through the libraries for garbage


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTNB_CACHE", str(tmp_path / "ftnb-cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data and model shapes are not in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny Llama and its tokenizer."""
    from ftnb.models._tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """A JSONL file of 24 prompts and responses of uneven lengths."""
    path = tmp_path_factory.mktemp("data") / "sums.jsonl"
    rows = [{"prompt": f"What is {n}{' + 1' * (n % 5)}?", "response": f"It is {n + n % 5}{'!' * n}"} for n in range(24)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="session")
def cli():
    """Runs the real command line in a new process."""

    def run(*arguments, **environment):
        command = [sys.executable, "-m", "ftnb", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)

    return run
