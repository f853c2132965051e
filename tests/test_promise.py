"""What a release offered and stored must work in every later one. Add to these fixtures; never change them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import ftnb
from ftnb.cli._main import _app
from ftnb.config._messages import fields

FIXTURES = Path(__file__).parent / "fixtures"


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f"#{place}" if parameter.kind < parameter.VAR_POSITIONAL else parameter.kind.name.lower()
        optional = parameter.default is not parameter.empty
        if parameter.name not in ("self", "cls"):
            yield f"{name}({parameter.name}, {where}{', optional' * optional})"


def python_surface():
    for name in ftnb.__all__:
        thing = getattr(ftnb, name)
        yield name
        if inspect.isfunction(thing):
            yield from arguments(name, thing)
        if name.startswith("Wersa"):  # their methods are transformers' own
            yield from (f"{name}.{field}" for field in inspect.get_annotations(thing) if field.startswith("wersa_"))
            continue
        own = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("ftnb.")]
        for member, value in (item for kind in own for item in vars(kind).items()):
            if member in ("__init__", "__call__") or not member.startswith(("_", "model_")):
                yield f"{name}.{member}"
                if inspect.isfunction(function := getattr(value, "__func__", value)):
                    yield from arguments(f"{name}.{member}", function)


def surface():
    commands = typer.main.get_command(_app()).commands
    return {
        *(f"python {line}" for line in python_surface()),
        *(f"config {key}" for key, _ in fields(ftnb.Config)),
        *(f"cli {name}" for name in commands),
        *(
            f"cli {name} {flag}"
            for name, command in commands.items()
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
            if flag.startswith("-")
        ),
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
