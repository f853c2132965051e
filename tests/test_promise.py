"""What a release offered and stored must work in every later one. Add to these fixtures; never change them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import ftnb
from ftnb.api._doctor import Diagnosis
from ftnb.api._plan_view import Plan
from ftnb.cli._main import _app
from ftnb.cli._status import _facts
from ftnb.config._messages import fields
from ftnb.data._audit import Audit
from ftnb.hardware._faults import Finding
from ftnb.models._tiny import tiny_tokenizer
from ftnb.ui._form import Form

FIXTURES = Path(__file__).parent / "fixtures"


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f"#{place}" if parameter.kind < parameter.VAR_POSITIONAL else parameter.kind.name.lower()
        optional = parameter.default is not parameter.empty
        if parameter.name not in ("self", "cls"):
            yield f"{name}({parameter.name}, {where}{', optional' * optional})"


def members(name, kind):
    own = [each for each in kind.__mro__ if each.__module__.startswith("ftnb.")]
    for member, value in (item for each in own for item in vars(each).items()):
        if member in ("__init__", "__call__") or not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isfunction(function := getattr(value, "__func__", value)):
                yield from arguments(f"{name}.{member}", function)


def python_surface():
    for name in ftnb.__all__:
        thing = getattr(ftnb, name)
        yield name
        if inspect.isfunction(thing):
            yield from arguments(name, thing)
        elif name.startswith("Wersa"):  # their methods are transformers' own
            yield from (f"{name}.{field}" for field in inspect.get_annotations(thing) if field.startswith("wersa_"))
        else:
            yield from members(name, thing)
    yield from (f"ChatFormatter.{name}" for name in vars(ftnb.ChatFormatter(tiny_tokenizer())) if name[0] != "_")
    returned = {
        "check()": Audit,
        "plan()": Plan,
        "doctor()": Diagnosis,
        "doctor().findings[]": Finding,
        "configure()": Form,
    }
    for name, kind in returned.items():  # users get these, and never make one
        yield from (line for line in members(name, kind) if "__init__" not in line)
        yield from (f"{name}.{field}" for field in inspect.get_annotations(kind) if field[0] != "_")


def cli_surface():
    group = typer.main.get_command(_app())
    for name, command in {"ftnb": group, **group.commands}.items():
        yield name
        flags = [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
        yield from (f"{name} {flag}" for flag in flags if flag.startswith("-"))
        yield from (f"{name} #{at} {flag}" for at, flag in enumerate(flag for flag in flags if flag[0] != "-"))


def json_surface():
    """Those of `plan` and `doctor` are the fields of what they return."""
    stored = FIXTURES / "format-1"
    yield from (f"check {key}" for key in ftnb.check(model=stored / "model", data=stored / "rows.jsonl").to_dict())
    yield from (f"status {key}" for key in _facts(stored / "run"))


def surface():
    return {
        *(f"python {line}" for line in python_surface()),
        *(f"config {key}" for key, _ in fields(ftnb.Config)),
        *(f"cli {line}" for line in cli_surface()),
        *(f"json {line}" for line in json_surface()),
    }


def test_the_public_surface_only_grows_and_only_on_purpose():
    promised, now = set((FIXTURES / "public.txt").read_text().splitlines()), surface()
    assert not promised - now, "these were promised"
    assert not now - promised, "add these to tests/fixtures/public.txt, or give them an underscore"


def test_every_module_is_private():
    assert not [path for path in Path(ftnb.__file__).parent.rglob("*.py") if not path.name.startswith("_")]


def test_a_paused_run_of_format_1_resumes():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    paused = ftnb.Run("run")
    assert (paused.status, len(paused.metrics())) == ("paused", 3)
    run = ftnb.train("run/config.yaml", model="model", data="rows.jsonl", run={"output": "run"})
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 3)
    unbroken = json.loads(Path("losses.json").read_text())
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize("output", [None, "moved"])
def test_the_same_call_resumes_format_1_on_the_tokens_that_it_began_with(output):
    """Its rows are cut, dropped, repeated and switched off, and hold a special token and an unknown role."""
    stored = FIXTURES / "format-1-defaults"
    (paused,) = stored.glob("model-chats-*")
    folder = shutil.copytree(paused, Path(output or f"runs/{paused.name}").absolute())
    call = {
        "model": {"name": FIXTURES / "format-1" / "model", "precision": "fp32"},
        "data": {"path": stored / "chats.jsonl", "eval_size": 4},
        "lora": {"r": 2},
        "train": {"lr": 0.03, "epochs": 2},
        "run": {"output": output, "report_time": 0},
    }
    run = ftnb.train(**call)
    assert (run.path, run.metrics("start")[-1]["step"]) == (folder, 2)
    unbroken = json.loads((stored / "losses.json").read_text())
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)
    assert run.evaluate(limit=0)["after"]["loss"] == pytest.approx(run.metrics("eval")[-1]["loss"], rel=1e-4)
    longer = ftnb.train(**call | {"train": {"lr": 0.03, "epochs": 3}})
    assert (longer.path, longer.metrics("start")[-1]["step"]) == (folder, 6)
    with pytest.raises(ftnb.InputError, match=r"data\.roles\.narrator"):
        ftnb.train(**call | {"run": {"output": "new"}})


def test_a_run_of_format_1_is_evaluated_as_it_is():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    run = ftnb.Run("run", model="model")
    assert run.evaluate(limit=0)["before"]["loss"] == pytest.approx(run.metrics("eval")[0]["loss"], rel=1e-4)
