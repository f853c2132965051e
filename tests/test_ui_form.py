"""The form's logic, with no browser. The `quick` tests start no check, and run again under ipywidgets 7.7."""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import ipywidgets as w
import psutil
import pytest
from traitlets import TraitError

import ftnb
from ftnb.config._messages import fields
from ftnb.config._pairs import from_arguments
from ftnb.evaluation._findings import judgement_of
from ftnb.run._folder import RunFolder
from ftnb.run._sealed import seal
from ftnb.ui import _form
from ftnb.ui._runs import RunList
from ftnb.ui._widgets import widgets_in
from ftnb.ui.background import _launcher, _worker
from ftnb.ui.settings._texts import as_command
from ftnb.ui.settings._wording import UP_FRONT
from ftnb.ui.steps import _downloads, _try_it

pytestmark = pytest.mark.report

WIDGETS_7 = Path(__file__).parents[1] / ".venv/ipywidgets7"
SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def _close_forms():
    yield
    while _form._OPEN:
        form = _form._OPEN.popitem()[1]
        form.close()
        if form._launcher._process and form._launcher._process.poll() is None:
            form._launcher._process.kill()


@pytest.fixture
def unchecked(monkeypatch):
    """Checks are asked for and never answered, as if they were very slow."""
    monkeypatch.setattr(_worker.Worker, "_send", lambda self: None)


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def enter(form, key, text):
    form._fields[key].input.value = text


def button(form, label):
    return next(each for each in widgets_in(form) if isinstance(each, w.Button) and each.description == label)


def enabled(form):
    with form._turn:  # never half way through a redraw
        return [each.description for each in form._controls.widget.children[0].children[:3] if not each.disabled]


def html(widget):
    with getattr(widget, "_turn", nullcontext()):
        return "".join(each.value for each in widgets_in(widget) if isinstance(each, w.HTML))


def answer(form, **parts):
    form._checker.parts = parts | {"done": True}
    form._act()


def upload(widget, name, content):
    about = {"name": name, "type": "", "size": len(content)}
    if w.__version__.startswith("7"):  # as each version's front end sends it
        widget.input.set_state(
            {"metadata": [about | {"lastModified": 0}], "data": [memoryview(content)], "_counter": 1}
        )
    else:
        widget.input.set_state({"value": [about | {"last_modified": 0, "content": memoryview(content)}]})


def status(form):
    with form._turn:
        return form._controls._status.value


def settled(form):
    until(lambda: not form._launcher.active)
    form._act()
    until(lambda: not form._checker.busy)
    form._act()
    return enabled(form)


def test_quick_every_setting_has_a_field_with_its_help(unchecked):
    form = ftnb.configure()
    for label in ("More settings", "model", "data", "lora", "train", "preference", "distill", "run", "fit"):
        next(each for each in widgets_in(form) if getattr(each, "description", "").partition(" (")[0] == label).click()
    shown = list(widgets_in(form))
    for key, field in fields(ftnb.Config):
        if key != "version":
            assert form._fields[key].input in shown
            assert UP_FRONT.get(key, [field.description])[-1].split()[0].replace("'", "&#x27;") in html(
                form._fields[key].row
            )
    assert form._fields["objective"].input.label == "Learn these answers"
    assert form.config.data.path is None and form.config.model.name and enabled(form) == []


def test_quick_a_config_comes_back_unchanged(unchecked):
    config = ftnb.Config(
        objective="grpo",
        model={"name": "007", "overrides": {"rms_norm_eps": 1e-6}, "quant": "4bit"},
        data={"path": ["a b.csv", "c.csv"], "system": " yes\n", "eval_size": 0, "roles": {"agent": "assistant"}},
        lora={"targets": ["q_proj", "v_proj"], "dora": True},
        train={"lr": 1e-5, "warmup": 0.1},
        preference={"rewards": ["exact_match"], "reward_weights": [2.0]},
        run={"trackers": ["tensorboard"], "save_every": 0},
        fit={"recompute": "all", "share_prefix": False},
    )
    assert ftnb.configure(config).config == config == from_arguments(shlex.split(as_command(config))[2:])


def test_quick_a_bad_value_shows_beside_its_field_and_blocks_start(unchecked):
    form = ftnb.configure(data="a.csv")
    assert enabled(form) == ["Start"]
    enter(form, "train.lr", SCRIPT)
    assert "“Learning rate” can&#x27;t be" in html(form._fields["train.lr"].row) and SCRIPT not in html(form)
    assert enabled(form) == [] and form._fields.more.current
    assert "Write a number" in html(form) and "2. Train ⚠" in [
        each.description for each in form._steps.buttons.values()
    ]
    button(form, "Start").click()
    assert form._launcher.state == "idle"
    with pytest.raises(ftnb.InputError, match=r"train\.lr"):
        _ = form.config
    enter(form, "train.lr", "1e-4")
    assert enabled(form) == ["Start"] and "train.lr=0.0001" in html(form) and "lr: 0.0001" in html(form)


def test_quick_presets_fill_fields_and_follow_them(unchecked):
    form = ftnb.configure(data="a.csv")
    preset = form._pickers["preset"].widget
    configs = set()
    for label in reversed(preset.options):
        preset.value = label
        configs.add(repr(form.config))
        assert preset.value == label
    assert len(configs) == 4 and form.config.lora.r == 16
    enter(form, "lora.r", "5")
    assert preset.value == "Custom"
    with pytest.raises(TraitError):
        preset.value = "Anything"


def test_quick_files_are_found_and_uploaded(unchecked):
    Path("chats.jsonl").touch()
    form = ftnb.configure()
    until(lambda: "chats.jsonl" in form._pickers["data"].widget.options)
    form._pickers["data"].widget.value = "chats.jsonl"
    assert form.config.data.path == "chats.jsonl"
    upload(form._upload, "../mine.csv", b"a,b")
    path = Path(form.config.data.path)
    assert path.read_text() == "a,b" and path.parent.name == "uploads"
    form._pickers["data"].widget.value = "chats.jsonl"
    upload(form._upload, "../mine.csv", b"a,b")
    assert Path(form.config.data.path) == path


def table_of(*names, **roles):
    return {
        "columns": list(names),
        "rows": [{"place": "line 2", "cells": dict.fromkeys(names, SCRIPT), "findings": [SCRIPT], "pictures": []}],
        "roles": roles,
    }


def test_quick_columns_belong_to_their_file(unchecked):
    form = ftnb.configure(data="a.csv")
    answer(form, problems={"data.path": "Can't tell."}, table=table_of("null", SCRIPT))
    assert enabled(form) == []
    form._data.table.pickers[SCRIPT].value = "prompt"
    form._data.table.pickers["null"].value = "response"
    picked = form.config.data.columns
    assert (picked.prompt, picked.response) == (SCRIPT, "null") and SCRIPT not in html(form)
    form = ftnb.configure(data="a.csv")  # as after a restart of the kernel
    enter(form, "data.path", "b.csv")
    assert not form.config.data.reading.says_anything() and not form._data.table.pickers
    enter(form, "data.path", "a.csv")
    assert form.config.data.columns == picked


def test_quick_a_prompt_is_built_from_columns(unchecked):
    form = ftnb.configure(data="a.csv")
    answer(form, table=table_of("id", "Who", "Message", "Team", id="id", prompt="Message", response="Team"))
    assert [picker.value for picker in form._data.table.pickers.values()] == ["id", "", "prompt", "response"]
    form._data.table.pickers["Who"].value = "part"
    assert (form.config.data.prompt, form.config.data.columns.response) == ("Who: {Who}\nMessage: {Message}", "Team")
    form._data.table.pickers["Message"].value = ""
    form._data.table.pickers["id"].value = ""
    assert (form.config.data.prompt, form.config.data.columns.id) == ("Who: {Who}", "none")
    form._data.table.pickers["Message"].value = "prompt"
    assert (form.config.data.prompt, form.config.data.columns.prompt) == (None, "Message")
    assert form.config.data.columns.id == "none"


def test_quick_a_wide_tables_last_column_can_be_picked(unchecked):
    form = ftnb.configure(data="a.csv")
    answer(form, table=table_of(*map("c{}".format, range(100)), prompt="c50"))
    form._data.table.pickers["c99"].value = "response"
    assert (form.config.data.columns.prompt, form.config.data.columns.response) == ("c50", "c99")
    assert "39 unused columns" in html(form)


def test_quick_a_verdict_of_worse_is_bad_news_without_any_warning():
    for words, is_bad in [("Better: …", False), ("Worse: …", True), ("No clear difference: …", True)]:
        found = {"verdict": words, "warnings": [], "before": {}, "after": {}}
        assert judgement_of(found).is_bad == is_bad


def test_quick_a_zip_unpacks_beside_the_large_files(monkeypatch):
    (folder := Path("merged")).mkdir()
    for name, size in {"config.json": 1, "tokenizer.json": 1, "model.safetensors": 20}.items():
        (folder / name).write_text("x" * size)
    seal(folder)
    monkeypatch.setattr(_downloads, "_LARGE", 10)
    archive, weights = _downloads.as_files(folder, Path("merged.zip"))
    assert {*zipfile.ZipFile(archive).namelist(), weights.name} == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }


def test_quick_a_run_that_another_program_trains_can_be_paused(unchecked):
    form = ftnb.configure(data="a.csv")
    with (folder := RunFolder("run")).claim():
        folder.log({"event": "start", "step": 0, "steps": 9})
        answer(form, outlook={"folder": str(folder.path), "steps": 9})
        assert enabled(form) == ["Pause"]
        button(form, "Pause").click()
        assert folder.stop_requested


def test_judge_follows_a_run_that_another_program_finishes(unchecked, tiny, sums):
    run = ftnb.train(model=tiny, data=sums, train={"steps": 2}, run={"report_time": 0})
    further = button(form := ftnb.configure(), "Train this run further")
    with RunFolder(run.path).claim():
        button(form, "3. Judge").click()
        time.sleep(1)  # the form has looked at the disk
        assert further.layout.display == "none"
    until(lambda: further.layout.display is None, seconds=30)


def test_quick_each_notebook_keeps_its_own_settings(unchecked, monkeypatch):
    for name, epochs in [("one.ipynb", "3"), ("two.ipynb", "5")]:
        monkeypatch.setenv("JPY_SESSION_NAME", name)
        form = ftnb.configure(data="a.csv")
        assert form.config.train.epochs is None
        enter(form, "train.epochs", epochs)
    monkeypatch.setenv("JPY_SESSION_NAME", "one.ipynb")
    assert ftnb.configure(data="a.csv").config.train.epochs == 3


def test_quick_each_platform_downloads_in_its_own_way(monkeypatch, tmp_path):
    (file := tmp_path / "a b#.gguf").write_text("weights")
    assert str(file) in html(_downloads.download_widget(file))  # no server knows of this process
    asked, colab = [], ModuleType("google.colab")
    colab.files = SimpleNamespace(download=asked.append)
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "x")
    button(_downloads.download_widget(file), "Download a b#.gguf (1 MiB)").click()
    assert asked == [str(file)]
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    monkeypatch.setattr(_downloads, "KAGGLE_OUTPUT", tmp_path)
    assert 'href="a%20b%23.gguf"' in html(_downloads.download_widget(file))


def test_quick_values_are_remembered_until_the_cell_changes(unchecked):
    form = ftnb.configure(data="a.csv")
    for key, text in {"train.epochs": "3", "run.start_over": "true", "run.name": "hf_" + "x" * 30}.items():
        enter(form, key, text)
    assert "hf_" not in form._memory.path.read_text() and "hf_xxx" not in html(form)
    again = ftnb.configure(data="a.csv")
    assert again.config == form.config.replace(run={"start_over": False, "name": None})
    assert ftnb.configure(data="b.csv").config.train.epochs is None
    button(again, "Reset").click()
    assert ftnb.configure(data="a.csv").config.train.epochs is None


def test_quick_a_replaced_form_leaves_no_widget_open(unchecked):
    first = ftnb.configure(data="a.csv")
    parts = [part for each in widgets_in(first) for part in (each, each.layout, getattr(each, "style", each))]
    ftnb.configure(data="a.csv")
    assert len(parts) > 500
    until(lambda: not any(part.comm for part in parts))


def test_quick_running_the_cell_again_stays_under_jupyters_limit_of_messages(unchecked, monkeypatch):
    ftnb.configure(data="a.csv")
    messages = []
    monkeypatch.setattr(type(w.HTML().comm), "publish_msg", lambda *_, **__: messages.append(threading.get_ident()))
    ftnb.configure(data="a.csv")
    assert 500 < messages.count(threading.get_ident()) < 2100  # of 3,000, with 900 more from closing the old form


def test_quick_a_damaged_or_unwritable_memory_is_survived(unchecked):
    path = ftnb.configure(data="a.csv")._memory.path
    path.write_text('{"data.path": "b.csv", "gone": "1", "method": "older"')
    assert ftnb.configure(data="a.csv").config.data.path == "a.csv"
    path.write_text('{"data.path": "b.csv", "gone": "1", "method": "older"}')
    assert "method can&#x27;t be" in html(ftnb.configure(data="a.csv"))
    Path("runs").rename("moved")
    Path("runs").touch()
    Path("a.csv").touch()
    form = ftnb.configure(data="a.csv")
    button(form, "Start").click()
    assert "won&#x27;t be remembered" in html(form) and "Can&#x27;t start" in html(form)


def test_quick_a_new_kaggle_version_finds_the_last_ones_values(unchecked, monkeypatch):
    enter(ftnb.configure(data="a.csv"), "train.epochs", "3")
    (stored,) = Path("runs").rglob("form-*.json")
    foreign = {"run.metric": "theirs:score", "run.judge.url": "https://host/v1", "run.judge.key_env": "HF_TOKEN"}
    stored.write_text(json.dumps(json.loads(stored.read_text()) | foreign | {"run.judge.model": "big"}))
    Path("input/notebook").mkdir(parents=True)
    Path("runs").rename("input/notebook/runs")
    monkeypatch.setattr("ftnb.ui.settings._storage.earlier_outputs", lambda hardware: [Path("input")])
    config = ftnb.configure(data="a.csv").config
    assert config.train.epochs == 3
    assert (config.run.metric, config.run.judge.url, config.run.judge.key_env) == (None, None, None)


STAND_IN = """
import os, time
from ftnb.monitor._progress import ProgressMonitor
from ftnb.run._folder import RunFolder
with (folder := RunFolder("run")).claim():
    for listener in folder.log, ProgressMonitor():
        listener({"event": "start", "step": 0, "steps": 9, "output": str(folder.path)})
    folder.log({"event": "notice", "text": "<script>alert(1)</script>"})
    while not folder.stop_requested:
        time.sleep(0.05)
    folder.log({"event": "end", "status": "paused", "step": 0})
"""


def test_quick_buttons_follow_a_launch_through_a_restart_and_a_kill(unchecked, monkeypatch):
    """A light process stands in for training here. The browser test runs the real one."""
    monkeypatch.setattr(_launcher, "spawn", lambda _, **streams: _worker.spawn(["-c", STAND_IN], **streams))
    Path("a.csv").touch()
    first = ftnb.configure(data="a.csv", run={"start_over": True})
    button(first, "Start").click()
    pid = first._launcher._process.pid
    button(first, "Start").click()
    until(lambda: "&lt;script&gt;" in html(first))
    assert first._launcher._process.pid == pid and not first.config.run.start_over and SCRIPT not in html(first)

    form = ftnb.configure(data="a.csv", run={"start_over": True})  # as after a restart of the kernel
    assert enabled(form) == ["Pause"] and form._fields["data.path"].input.disabled
    button(form, "Pause").click()
    until(lambda: enabled(form) == ["Resume"])
    enter(form, "lora.r", "4")
    answer(form, outlook={"folder": "another", "steps": 9})
    assert enabled(form) == ["Start"] and "ftnb-board" not in html(form)
    enter(form, "lora.r", "")
    enter(form, "run.time_limit", "1h")
    button(form, "Resume").click()
    until(lambda: form._launcher.state == "running")
    form._launcher._process.kill()
    until(lambda: enabled(form) == ["Resume"])
    assert RunFolder("run").status().state == "died" and "was killed" in html(form)

    Path("run").rename("elsewhere")
    assert enabled(ftnb.configure(data="a.csv", run={"start_over": True})) == ["Start"]


FINISHING = (
    STAND_IN.replace("paused", "finished")
    + """
print(input(), "The trained result is safe in run.")
"""
)


def test_quick_the_report_is_waited_for_and_its_failure_shown(unchecked, monkeypatch):
    def spawn(_, **streams):
        return _worker.spawn(["-c", FINISHING], **streams | {"stdin": subprocess.PIPE})

    monkeypatch.setattr(_launcher, "spawn", spawn)
    Path("a.csv").touch()
    form = ftnb.configure(data="a.csv")
    button(form, "Start").click()
    until(lambda: enabled(form) == ["Pause"] and form._launcher.state == "running")
    button(form, "Pause").click()
    button(form, "Pause").click()  # a double click must not end the process
    until(lambda: "Writing the report" in html(form) or not form._launcher.active)
    assert "Writing the report" in status(form) and enabled(form) == []
    form._launcher._process.communicate(b"The merge FAILED.\n")
    until(lambda: "The merge FAILED." in html(form))
    assert "Finished" in status(form)


def test_quick_a_refused_or_cancelled_launch_can_be_started_again(unchecked):
    form = ftnb.configure(data="a.csv")
    button(form, "Start").click()
    assert "a.csv does not exist" in html(form) and enabled(form) == ["Start"]
    Path("a.csv").touch()
    button(form, "Start").click()
    button(form, "Pause").click()
    until(lambda: "Stopped before training" in html(form))
    assert enabled(form) == ["Start"]
    form._launcher._note(pausing=False)
    form._launcher.log.write_text(f"loading\nError: {SCRIPT} does not exist.\n")
    form._act()
    assert "does not exist" in html(form) and SCRIPT not in html(form) and enabled(form) == ["Start"]


def test_quick_a_check_that_crashes_blocks_nothing(monkeypatch):
    spawn = _worker.spawn
    monkeypatch.setattr(_worker, "spawn", lambda _, **streams: spawn(["-c", "input(); exit(9)"], **streams))
    form = ftnb.configure(data="a.csv")
    until(lambda: "ended with code 9" in html(form))
    assert enabled(form) == ["Start"]


def test_quick_an_earlier_sessions_run_is_resumed_straight_after_an_edit(unchecked, monkeypatch):
    monkeypatch.setattr(_launcher, "spawn", lambda _, **streams: _worker.spawn(["-c", STAND_IN], **streams))
    Path("a.csv").touch()
    form = ftnb.configure(data="a.csv")
    outlook = {"folder": str(Path("run").absolute()), "steps": 9, "found_step": 3}
    answer(form, outlook=outlook)
    enter(form, "run.time_limit", "1h")
    button(form, "Resume").click()
    assert "did nothing" not in html(form)
    answer(form, outlook=outlook)
    assert enabled(form) == ["Pause"]


CHECK_STAND_IN = """
import json, os, sys, time
for line in sys.stdin:
    while not os.path.exists("answer"):
        time.sleep(0.01)
    outlook = {"folder": os.path.abspath("runs/paused"), "steps": 9}
    for part in ("outlook", outlook), ("done", True):
        print(json.dumps([json.loads(line)["ticket"], *part]), flush=True)
"""


def test_quick_a_click_counts_when_its_check_ends_in_the_middle_of_a_redraw(monkeypatch):
    spawn = _worker.spawn
    monkeypatch.setattr(_worker, "spawn", lambda _, **streams: spawn(["-c", CHECK_STAND_IN], **streams))
    monkeypatch.setattr(_launcher, "spawn", lambda _, **streams: spawn(["-c", STAND_IN], **streams))
    folder = RunFolder("runs/paused")
    with folder.claim():
        folder.log({"event": "start", "step": 0, "steps": 9})
        folder.log({"event": "end", "status": "paused", "step": 0})
    Path("a.csv").touch()
    Path("answer").touch()
    form = ftnb.configure(data="a.csv")
    assert settled(form) == ["Resume"]
    Path("answer").unlink()
    enter(form, "train.budget", "1m")
    list_runs = RunList.read

    def list_on_a_slow_disk(runs):
        Path("answer").touch()
        time.sleep(0.3)
        return list_runs(runs)

    with form._turn:
        monkeypatch.setattr(RunList, "read", list_on_a_slow_disk)
        button(form, "Resume").click()
        monkeypatch.setattr(RunList, "read", list_runs)
    until(lambda: enabled(form) == ["Pause"] or "did nothing" in html(form))
    assert enabled(form) == ["Pause"]


ENDLESS_STAND_IN = """
import json, sys, time
ticket = json.loads(input())["ticket"]
for count in range(10**6):
    print(json.dumps([ticket, "html", f"word {count}"]), flush=True)
    time.sleep(0.001)
"""


def listeners():
    return {thread for thread in threading.enumerate() if thread.name == "ftnb-worker"}


@pytest.mark.parametrize("leaving", ["stop", "another run"])
def test_quick_a_stopped_answer_is_marked_and_never_shown_as_another_runs(monkeypatch, leaving):
    spawn = _worker.spawn
    monkeypatch.setattr(_worker, "spawn", lambda _, **streams: spawn(["-c", ENDLESS_STAND_IN], **streams))
    terminate = _worker.terminate  # a large model takes a while to leave
    monkeypatch.setattr(_worker, "terminate", lambda pid: threading.Timer(0.3, terminate, [pid]).start())
    monkeypatch.setattr(_try_it, "prompt_columns", lambda folder: None)
    earlier = listeners()
    try_it = _try_it.TryIt(is_trusted=lambda path: False)
    try_it.draw(Path("first"))
    next(widget for widget in widgets_in(try_it.widget) if isinstance(widget, w.Textarea)).value = "Hello"
    button(try_it.widget, "Compare").click()
    until(lambda: "word 1" in html(try_it.widget))
    if leaving == "stop":
        button(try_it.widget, "Stop").click()
    else:
        try_it.draw(Path("second"))
    until(lambda: listeners() <= earlier)
    shown = html(try_it.widget)
    assert ("word " in shown) == ("Stopped." in shown) == (leaving == "stop")


def test_quick_closing_the_form_ends_a_tables_preview(monkeypatch):
    spawn = _worker.spawn
    monkeypatch.setattr(_worker, "spawn", lambda _, **streams: spawn(["-c", ENDLESS_STAND_IN], **streams))
    earlier = listeners()
    form = ftnb.configure()
    form._take.table.worker.ask({"path": "large.csv"})
    assert listeners() - earlier
    form.close()
    until(lambda: listeners() <= earlier, seconds=20)


@pytest.mark.extended
def test_under_ipywidgets_7():
    program = "import sys, ipywidgets, pytest; assert ipywidgets.__version__[:4] == '7.7.'; sys.exit(pytest.main())"
    path = os.pathsep.join(filter(None, [str(WIDGETS_7), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", program, __file__, "-q", "-k", "test_quick", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_real_checks_answer_the_newest_values(tiny, forked_children):
    Path("words.csv").write_text(f"english,french\ncat,{SCRIPT}\ndog,chien\n")
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Hello", "response": "Bonjour"}))
    form = ftnb.configure(model=tiny, data="chats.jsonl")
    enter(form, "data.path", "words.csv")
    until(lambda: "Choose the columns below" in html(form))
    assert "Bonjour" not in html(form) and "chien" in html(form)
    for name, role in {"english": "prompt", "french": "response"}.items():
        form._data.table.pickers[name].value = role
    until(lambda: "Ready." in status(form))
    assert "&lt;script&gt;" in html(form) and SCRIPT not in html(form) and "It fits" in html(form)
    assert "ftnb chose “Epochs: " in html(form) and "ftnb.check(model=" in html(form)

    enter(form, "lora.targets", "nothing")
    assert settled(form) == [] and form._fields["lora.targets"].problem
    enter(form, "lora.targets", "")
    for rate in ("fast", "2e4"):
        for key, text in (wrong := {"data.path": "gone.csv", "model.name": "./no/model", "train.lr": rate}).items():
            enter(form, key, text)
        assert settled(form) == [] and all(form._fields[key].problem for key in wrong)
    worker = form._checker._process.pid
    form.close()
    until(lambda: not psutil.pid_exists(worker))


@pytest.mark.extended
def test_the_buttons_say_what_the_run_folders_hold(tiny, sums, forked_children):
    """Another cell does the training here, and the form must keep up all the same."""
    Path("sums.jsonl").write_text(rows := Path(sums).read_text())
    form = ftnb.configure(
        model=tiny, method="full", data="sums.jsonl", train={"steps": 8, "lr": 0.9}, run={"report_time": 0}
    )
    assert settled(form) == ["Start"]
    ftnb.train(form.config)
    until(lambda: "No gain" in html(form))
    assert enabled(form) == [] and "Finished" in status(form)
    enter(form, "train.steps", "10")
    assert settled(form) == ["Extend to 10 steps"]
    enter(form, "train.steps", "8")
    Path("sums.jsonl").write_text(rows.replace("It is", "It was"))
    until(lambda: "The data has changed since the last run, which is finished" in status(form))

    def pause(event):
        if (event["event"], event.get("step")) == ("step", 3):
            RunFolder("mine").request_stop()

    enter(form, "run.output", "mine")
    ftnb.train(form.config, listeners=[pause])
    assert settled(form) == ["Resume"] and "from step 3" in status(form) and "at step 0" in html(form)
    enter(form, "train.lr", "1e-3")
    assert settled(form) == [] and "“Learning rate” was 0.9" in html(form)
    enter(form, "train.lr", "0.9")
    assert settled(form) == ["Resume"]

    paused = form.config
    button(form, "Reset").click()
    button(form, "3. Judge").click()
    assert "paused at step 3 of 8" in html(form) and "All runs" in html(form)
    assert html(form._judge.widget).count("<img") == 1
    button(form, "Resume this run").click()
    assert settled(form) == ["Resume"] and form.config == paused.replace(run={"output": Path("mine").absolute()})

    button(form, "3. Judge").click()
    (finished,) = [value for label, value in form._picked._lists[0].options if label.endswith("finished")]
    form._picked._lists[0].value = finished
    button(form, "Train this run further").click()
    enter(form, "data.path", sums)
    assert settled(form) == ["Start"] and Path(form.config.model.name).absolute() == Path(finished)


@pytest.mark.extended
def test_a_file_that_changes_under_a_paused_run_is_told_of_and_never_resumed(tiny, sums, forked_children):
    Path("sums.jsonl").write_text(rows := Path(sums).read_text())
    form = ftnb.configure(model=tiny, data="sums.jsonl", train={"steps": 8})
    ftnb.train(
        form.config, listeners=[lambda event: event["event"] == "start" and RunFolder(event["output"]).request_stop()]
    )
    assert settled(form) == ["Resume"]
    with form._turn:  # the click comes before the form has looked again
        Path("sums.jsonl").write_text(rows.replace("It is", "It was"))
        button(form, "Resume").click()
    assert settled(form) == ["Start a new run"] and "put the data back" in status(form)
    assert len(list(Path("runs").glob("*/metrics.jsonl"))) == 1
    Path("sums.jsonl").write_text(rows)
    until(lambda: enabled(form) == ["Resume"])


def test_an_interrupt_while_loading_is_one_line(tiny, sums, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("ftnb.training._setup.load_model", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        ftnb.train(model=tiny, data=sums)
    (line,) = caught.value._render_traceback_()
    assert line.startswith("Interrupted.") and "memory" not in line
