import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ForkingPopen, can_fork, python, start_server

# The models are tiny and several test processes run at once: more threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SHARED = Path(__file__).parents[2] / "shared"
LONGEST_FILES = {
    "families",
    "ranks_processes",
    "ui_browser",
    "ui_browser_jobs",
    "survival",
    "ranks",
    "plan",
    "objectives",
    "manual",
    "recipes",
    "train",
}


def _is_a_further_case(item):
    if item.get_closest_marker("extended_except_first") and any(item.callspec.indices.values()):
        return True
    marker = item.get_closest_marker("extended_except")
    return marker and not any(value in marker.args for value in item.callspec.params.values())


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("needs") or _is_a_further_case(item):
            item.add_marker("extended")
    # A worker takes a whole file, so a long one begun last would leave the other core idle.
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST_FILES)


def pytest_configure(config):
    gc.set_threshold(100_000)
    config.addinivalue_line("markers", "extended: `make test-all` runs it, and `make test` doesn't")
    config.addinivalue_line("markers", "extended_except(*values): extended, but for its cases with one of these values")
    config.addinivalue_line("markers", "extended_except_first: extended, but for its first case")
    config.addinivalue_line("markers", "needs(*programs): an extended test, which fails if a program is missing")
    config.addinivalue_line("markers", "report: its runs write their report")


@pytest.hookimpl(tryfirst=True)  # before the fixtures that would start the programs
def pytest_runtest_setup(item):
    programs = [program for marker in item.iter_markers("needs") for program in marker.args]
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        pytest.fail(f"This test needs {' and '.join(missing)}, which `.ci/run` installs.", pytrace=False)
    # Each run ends by collecting garbage, and would spend much of its time looking through what earlier tests imported.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut would tell. The processes that tests start still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTNB_CACHE", str(tmp_path / "ftnb-cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for file in tmp_path.glob("*.py"):  # another test may write a module of that name
        if str(getattr(sys.modules.get(file.stem), "__file__", "")) == str(file):
            del sys.modules[file.stem]


@pytest.fixture(autouse=True)
def _reports_only_where_wanted(request, monkeypatch):
    """A report is half of a tiny run's time. It is written if the test is about one, or the run gives it a time."""
    if request.node.get_closest_marker("report") or "report" in request.node.nodeid:
        return
    from ftnb.launch import _finish

    write_report = _finish._report

    def if_given_time(folder, settings, notify):
        if settings.report_time not in ("auto", "0"):
            write_report(folder, settings, notify)

    monkeypatch.setattr(_finish, "_report", if_given_time)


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


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Makes a model the newest commit of owner/tiny, in an offline cache."""
    import huggingface_hub

    from ftnb.models._tiny import save_tiny

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--tiny"

    def publish(commit, *names, **settings):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        for name in ("main", *names):
            (repository / "refs" / name).write_text(commit)
        return save_tiny(repository / "snapshots" / commit, **settings)

    return publish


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
        return python("-m", "ftnb", *arguments, **environment)

    return run


@pytest.fixture
def forked_children(monkeypatch):
    """The processes that ftnb itself starts, such as torchrun and its ranks, are forked too."""
    if can_fork():
        start_server()
        monkeypatch.setattr(subprocess, "Popen", ForkingPopen)


@pytest.fixture
def config(tiny, tmp_path):
    """Makes the config of a short run of any objective."""
    from preferences import ROWS, letters

    import ftnb

    def make(objective, rows=None, **changes):
        path = tmp_path / f"{objective}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows or ROWS[objective]))
        sampling = {"rewards": letters, "generations": 4, "max_new_tokens": 6} if objective == "grpo" else {}
        return ftnb.Config(
            objective=objective,
            model={"name": tiny, "precision": "fp32", "quant": "none"},
            data={"path": path, "eval_size": 0},
            train={"batch_size": 4, "steps": 5, "lr": 2e-3, "warmup": 0},
            run={"output": "run", "report_time": 0},
            fit={"recompute": 0},
            preference=sampling,
        ).replace(**changes)

    return make


@pytest.fixture(scope="session")
def tuned(tiny, sums, tmp_path_factory):
    """A finished supervised run."""
    import ftnb

    folder = tmp_path_factory.mktemp("tuned")
    data, model = {"path": sums, "cache_dir": folder / "cache"}, {"name": tiny, "precision": "fp32"}
    return ftnb.train(
        model=model, data=data, lora={"r": 4}, train={"lr": 1e-2}, run={"output": folder / "run", "report_time": 0}
    )


@pytest.fixture(scope="session")
def tickets():
    """Makes rows whose label shows in their text."""

    def make(signs, count=12):
        rows = ((sign * (2 + n % 5) + "." * (n // 5), f"is_{sign}") for n in range(count) for sign in signs)
        return [{"text": text, "category": category} for text, category in rows]

    return make


@pytest.fixture(scope="session")
def _trained_classifier(tiny, tickets, tmp_path_factory):
    import ftnb

    folder = tmp_path_factory.mktemp("classifier")
    data = {"path": tickets("abc", 40), "columns": {"prompt": "text", "response": "category"}, "eval_size": 24}
    run = ftnb.train(
        model={"name": tiny, "precision": "fp32"},
        data=data | {"cache_dir": folder / "cache"},
        run={"output": folder / "run", "report_time": "1m"},
    )
    return run, {file: file.read_bytes() for file in folder.glob("cache/answers/*")}


@pytest.fixture
def classifier(_trained_classifier):
    """A finished run that has learned three labels, at the default rate and length."""
    run, base_answers = _trained_classifier
    for file, content in base_answers.items():  # without those that an earlier test asked for
        file.write_bytes(content)
    return run
