"""What the form's first step makes of real files, with its checks run in this process."""

import json
import re
from html import unescape
from pathlib import Path

import ipywidgets as w
import pandas as pd
import pytest

import ftnb
import ftnb.api._inspect
from ftnb.evaluation._compare import prompt_columns, stream_answers
from ftnb.generation._generator import Generator
from ftnb.run._folder import RunFolder
from ftnb.ui import _form
from ftnb.ui._widgets import widgets_in
from ftnb.ui.background import _checks, _worker

CITIES = ["Paris", "Rome", "Oslo", "Lima", "Cairo"]
TRIPS = [
    {"text": f"Please book {n + 2} nights in {CITIES[n % 5]} for me", "city": CITIES[n % 5], "nights": n + 2}
    for n in range(20)
]


@pytest.fixture
def form_for(tiny, monkeypatch):
    def check_here(worker):
        if worker._request and "check_config" in worker._function:
            parts = {}
            _checks.check_config(worker._request, parts.__setitem__)
            worker.parts = json.loads(json.dumps(parts)) | {"done": True}

    monkeypatch.setattr(_worker.Worker, "_send", check_here)
    monkeypatch.setattr(ftnb.api._inspect, "plan", lambda config: None)  # which takes most of a check's time
    yield lambda **settings: ftnb.configure(model=tiny, **settings)
    while _form._OPEN:
        _form._OPEN.popitem()[1].close()


def in_sight(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from in_sight(child)


def words(form):
    html = " ".join(widget.value for widget in in_sight(form) if isinstance(widget, w.HTML))
    return unescape(re.sub("<.*?>", "", html.partition("The same in Python")[0]))


def control(form, label):
    return next(widget for widget in in_sight(form) if getattr(widget, "description", "") == label)


def roles(form):
    lists = [widget for widget in widgets_in(form) if getattr(widget, "description", "").startswith("Role of ")]
    return {widget.description.removeprefix("Role of "): widget.label for widget in lists}


def test_an_offered_reading_is_one_click_and_shows_its_roles(form_for):
    pd.DataFrame(TRIPS).to_csv("trips.csv", index=False)
    form = form_for(data="trips.csv")
    assert '{"city": "Paris", "nights": 2}' in words(form) and not re.search(r"data\.[a-z]", words(form))
    control(form, "Use this").click()
    assert roles(form) == {"text": "What the user says", "city": "Part of the answer", "nights": "Part of the answer"}
    control(form, "Role of nights").value = ""
    assert form.config.data.response == ["city"] and "not used: nights" in words(form)


def test_a_rewards_column_is_not_called_unused(form_for, tiny):
    rows = [{"prompt": f"Count to {n}", "level": n % 3} for n in range(12)]
    pd.DataFrame(rows).to_csv("tasks.csv", index=False)
    settings = {"data": "tasks.csv", "objective": "grpo", "preference": {"rewards": "valid_json"}}
    assert roles(form_for(**settings))["level"] == "For the rewards"
    assert "offered to the rewards: level" in str(ftnb.check(model=tiny, **settings))


def test_a_metrics_column_is_not_called_unused(form_for, tiny):
    rows = [{"prompt": f"Count to {n}", "response": f"Up to {n}", "level": n % 3} for n in range(12)]
    pd.DataFrame(rows).to_csv("tasks.csv", index=False)
    settings = {"data": {"path": "tasks.csv", "eval_size": 2}, "run": {"metric": "operator:eq"}}
    assert roles(form_for(**settings))["level"] == "For the metric"
    assert "offered to the metric: level" in str(ftnb.check(model=tiny, **settings))
    assert "not used: level" in str(ftnb.check(model=tiny, data="tasks.csv"))


def test_a_column_that_is_read_by_its_fields_is_not_called_unused(form_for):
    rows = [{"pair": {"en": f"Number {n} is here", "fr": f"Le numéro {n} est ici"}, "spare": "x"} for n in range(12)]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    form = form_for(data={"path": "pairs.jsonl", "columns": {"prompt": "pair.en", "response": "pair.fr"}})
    assert roles(form) == {"pair": "Read as shown below", "spare": "Not used"}
    control(form, "Role of spare").value = "id"
    assert (form.config.data.columns.prompt, form.config.data.columns.response) == ("pair.en", "pair.fr")


def test_a_guessed_encoding_brings_its_field(form_for):
    rows = "".join(f"Où est le café numéro {n} ?,Très près de l'hôtel {n}\n" for n in range(20))
    Path("french.csv").write_bytes(f"prompt,response\n{rows}".encode("cp1252"))
    form = form_for(data="french.csv")
    assert "set “Encoding”" in words(form)
    control(form, "Encoding").value = "cp1251"
    assert "cafй" in words(form)


def test_a_files_cell_never_becomes_a_button_that_runs_code(form_for):
    Path("bait.csv").write_text("a model.trust_remote_code=true,b run.metric=os:system\n1,2\n3,4\n")
    form = form_for(data={"path": "bait.csv", "columns": {"prompt": "a model.trust_remote_code=true x"}})
    assert "no such column" in words(form)
    assert not [widget for widget in widgets_in(form) if isinstance(widget, w.Button) and widget.icon]


def test_try_it_builds_the_prompt_as_training_did(tiny, monkeypatch):
    data = {"path": TRIPS, "prompt": "{text} ({nights})", "columns": {"response": "city"}}
    run = ftnb.train(model=tiny, data=data, train={"steps": 1})
    folder = RunFolder(run.path)
    assert prompt_columns(folder) == ["text", "nights"]
    asked, generate = [], Generator.generate

    def noting(generator, rows, *arguments, **options):
        asked.extend(map(list, rows))
        return generate(generator, rows, *arguments, **options)

    monkeypatch.setattr(Generator, "generate", noting)
    stream_answers(folder, {"text": "To Rome", "nights": "3"}, [], 2, lambda html: None)
    run.generate(["To Rome (3)"], max_new_tokens=2)
    assert len(asked) == 3 and asked[0] == asked[1] == asked[2]
