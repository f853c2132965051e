"""The form's logic, with no browser. The `quick` tests start no check, and run again under ipywidgets 7.7."""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import ipywidgets as w
import psutil
import pytest
from traitlets import TraitError

import ftnb
from ftnb.config._messages import fields
from ftnb.config._pairs import from_arguments
from ftnb.run._folder import RunFolder
from ftnb.ui import _checker, _form, _launcher
from ftnb.ui._fields import widgets_in
from ftnb.ui._texts import as_command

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
    monkeypatch.setattr(_checker.Checker, "_send", lambda self: None)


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
        return [label for label in ("Start", "Pause", "Resume") if not button(form, label).disabled]


def html(widget):
    with getattr(widget, "_turn", nullcontext()):
        return "".join(each.value for each in widgets_in(widget) if isinstance(each, w.HTML))


def answer(form, **findings):
    form._checker.findings = findings
    form._act()


def test_quick_every_setting_has_a_field_with_its_help(unchecked):
    form = ftnb.configure()
    shown = list(widgets_in(form))
    for key, field in fields(ftnb.Config):
        if key != "version":
            assert form._fields[key].input in shown
            assert field.description.split()[0].replace("'", "&#x27;") in html(form._fields[key].row)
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
    assert "train.lr can&#x27;t be" in html(form._fields["train.lr"].row) and SCRIPT not in html(form)
    assert enabled(form) == [] and form._fields.more.selected_index == 0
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
    about = {"name": "../mine.csv", "type": "", "size": 3}
    if w.__version__.startswith("7"):  # as each version's front end sends it
        form._upload.set_state({"metadata": [about | {"lastModified": 0}], "data": [memoryview(b"a,b")], "_counter": 1})
    else:
        form._upload.set_state({"value": [about | {"last_modified": 0, "content": memoryview(b"a,b")}]})
    path = Path(form.config.data.path)
    assert path.read_text() == "a,b" and path.parent.name == "uploads"


def test_quick_column_pickers_appear_when_asked_for(unchecked):
    form = ftnb.configure(data="a.csv")
    assert form._columns.widget.layout.display == "none"
    answer(form, data={"error": "Can't tell.", "columns": ["en", SCRIPT]}, plan={})
    assert form._columns.widget.layout.display is None and enabled(form) == []
    form._columns._pickers["prompt"].widget.value = SCRIPT
    assert form.config.data.columns.prompt == SCRIPT and SCRIPT not in html(form)
    enter(form, "data.path", "b.csv")
    assert form.config.data.columns.prompt is None and form._columns.widget.layout.display == "none"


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
    assert len(parts) > 1000 and not any(part.comm for part in parts)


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
    Path("input/notebook").mkdir(parents=True)
    Path("runs").rename("input/notebook/runs")
    monkeypatch.setattr("ftnb.ui._texts.earlier_outputs", lambda hardware: [Path("input")])
    assert ftnb.configure(data="a.csv").config.train.epochs == 3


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
    monkeypatch.setattr(_launcher, "spawn", lambda _, **streams: _checker.spawn(["-c", STAND_IN], **streams))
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
        return _checker.spawn(["-c", FINISHING], **streams | {"stdin": subprocess.PIPE})

    monkeypatch.setattr(_launcher, "spawn", spawn)
    Path("a.csv").touch()
    form = ftnb.configure(data="a.csv")
    button(form, "Start").click()
    until(lambda: enabled(form) == ["Pause"] and form._launcher.state == "running")
    button(form, "Pause").click()
    button(form, "Pause").click()  # a double click must not end the process
    until(lambda: "Writing the report" in html(form) or not form._launcher.active)
    assert form._launcher.state == "finishing" and enabled(form) == []
    form._launcher._process.communicate(b"The merge FAILED.\n")
    until(lambda: "The merge FAILED." in html(form))
    assert form._launcher.state == "finished" and "Compare" in [getattr(x, "description", "") for x in widgets_in(form)]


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
    form._act(form._launcher.update)
    assert "does not exist" in html(form) and SCRIPT not in html(form) and enabled(form) == ["Start"]


def test_quick_a_check_that_crashes_blocks_nothing(monkeypatch):
    spawn = _checker.spawn
    monkeypatch.setattr(_checker, "spawn", lambda _, **streams: spawn(["-c", "input(); exit(9)"], **streams))
    form = ftnb.configure(data="a.csv")
    until(lambda: "ended with code 9" in html(form))
    assert enabled(form) == ["Start"]


@pytest.mark.skipif(not WIDGETS_7.is_dir(), reason="ipywidgets 7.7 is not in .venv/ipywidgets7, where make puts it")
def test_under_ipywidgets_7():
    program = "import sys, ipywidgets, pytest; assert ipywidgets.__version__[:4] == '7.7.'; sys.exit(pytest.main())"
    path = os.pathsep.join(filter(None, [str(WIDGETS_7), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", program, __file__, "-q", "-k", "test_quick", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_real_checks_answer_the_newest_values(tiny):
    Path("words.csv").write_text(f"english,french\ncat,{SCRIPT}\ndog,chien\n")
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Hello", "response": "Bonjour"}))
    form = ftnb.configure(model=tiny, data="chats.jsonl")
    enter(form, "data.path", "words.csv")
    until(lambda: form._columns.names == ["english", "french"])
    assert "Bonjour" not in html(form)
    for meaning, name in {"prompt": "english", "response": "french"}.items():
        form._columns._pickers[meaning].widget.value = name
    until(lambda: "Ready." in html(form))
    assert "&lt;script&gt;" in html(form) and SCRIPT not in html(form) and form._checker.findings["plan"]["fits"]

    for key, text in {"lora.targets": "nothing", "data.path": "gone.csv", "model.name": "./no/model"}.items():
        before = form._fields[key].text
        enter(form, key, text)
        until(lambda key=key: form._fields[key].problem)
        assert enabled(form) == []
        enter(form, key, before)
    worker = form._checker._process.pid
    form.close()
    until(lambda: not psutil.pid_exists(worker))
