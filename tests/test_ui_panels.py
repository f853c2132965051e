"""The form's teacher, review and comparison, with their real commands and no browser."""

import json
import shutil
from pathlib import Path

import ipywidgets as w
import pandas as pd
import pytest
from test_address import serve  # noqa: F401
from test_teacher_data import labelling, unlike
from test_ui_data import control, form_for, in_sight, roles, words  # noqa: F401
from test_ui_form import until

import ftnb
from ftnb.ui.background import _worker

# ruff: noqa: F811 (a fixture that is imported is then named as a parameter)

SEND = _worker.Worker._send
MAIL = pd.DataFrame({"Subject": f"Case {n}", "Body": f"{unlike(n)} {['missing', 'slow'][n % 2]}"} for n in range(12))


@pytest.fixture
def form_with(form_for, forked_children, monkeypatch):
    """As `form_for`, and its files' columns are really read."""
    check_here = _worker.Worker._send
    monkeypatch.setattr(
        _worker.Worker, "_send", lambda worker: (SEND if "describe" in worker._function else check_here)(worker)
    )
    return form_for


def enter(form, values):
    for label, value in values.items():
        until(lambda label=label: offered(form, label), seconds=60)
        control(form, label).value = value


def offered(form, label):
    with form._turn:
        return any(getattr(widget, "description", "") == label for widget in in_sight(form))


def work(form, label):
    """Presses that button, and waits for its command."""
    control(form, label).click()
    until(lambda: not form._jobs.running)
    form._act()


@pytest.fixture
def teacher_form(form_with, serve):
    MAIL.to_csv("mail.csv", index=False)
    server = serve(labelling)
    form = form_with(data="mail.csv")
    control(form, "I have no answers yet").click()
    enter(form, {"Labels": "lost:a card is lost\nlate: a card is late", "Teacher": "big", "Address": server.url})
    return form


def test_a_student_learns_from_the_column_that_its_teacher_was_shown(teacher_form, form_with):
    enter(teacher_form, {"Prompt's column": "Body"})
    work(teacher_form, "Write the examples")
    audit = ftnb.check(teacher_form.config)
    assert (audit.columns["prompt"], audit.labels) == ("Body", {"lost": 6, "late": 6})
    again = form_with(data="mail.csv")
    control(again, "I have no answers yet").click()
    assert (control(again, "Messages").value, control(again, "Prompt's column").value) == ("mail.csv", "Body")


def test_a_file_that_is_chosen_while_the_teacher_works_stays(teacher_form):
    enter(teacher_form, {"Role of Body": "prompt"})
    with teacher_form._turn:
        control(teacher_form, "Write the examples").click()
        control(teacher_form, "Examples").value = "other.csv"
    until(lambda: "The teacher's rows are ready" in words(teacher_form))
    assert teacher_form.config.data.path == "other.csv"


def test_the_messages_follow_the_examples_until_others_are_named(teacher_form):
    for name in ("second.csv", "third.csv"):
        shutil.copy("mail.csv", name)
    enter(teacher_form, {"Examples": "second.csv"})
    assert control(teacher_form, "Messages").value == "second.csv"
    enter(teacher_form, {"Messages": "mail.csv", "Examples": "third.csv"})
    assert control(teacher_form, "Messages").value == "mail.csv"


def test_a_key_in_the_place_of_its_variable_goes_nowhere(teacher_form):
    enter(teacher_form, {"Key's variable": "gsk_made0up0key"})
    teacher_form._fields["preference.judge.key_env"].input.value = "gsk_made0up0key"
    control(teacher_form, "Write the examples").click()
    assert not teacher_form._jobs.running and "and not the key itself" in words(teacher_form)
    enter(teacher_form, {"Teacher": "bigger"})
    (memory,) = Path("runs/ftnb-form").glob("*.json")
    assert "bigger" in memory.read_text() and "gsk_" not in memory.read_text()


def test_another_file_of_the_same_name_keeps_its_own_roles(form_for):
    for folder, columns in {"x": ["english", "french"], "y": ["question", "answer"]}.items():
        Path(folder).mkdir()
        MAIL.set_axis(columns, axis=1).to_csv(f"{folder}/train.csv", index=False)
    form = form_for(data="x/train.csv")
    enter(form, {"Role of french": "response", "Examples": "y/train.csv"})
    assert roles(form) == {"question": "What the user says", "answer": "The answer to learn"}


@pytest.fixture
def judge_form(form_with, classifier):
    shutil.copytree(classifier.path, "runs/tickets")
    texts = [sign * 3 + "," * n for n in range(1, 4) for sign in "abc"]
    rows = pd.DataFrame({"Subject": "Hello", "Body": texts, "Team": [f"is_{text[0]}" for text in texts]})
    rows.to_csv("mail.csv", index=False)
    form = form_with()
    control(form, "3. Judge").click()
    return form


@pytest.mark.extended
def test_corrections_outlast_a_new_search_and_train_as_they_were_asked(judge_form):
    control(judge_form, "Correct unsure rows").click()
    enter(judge_form, {"New rows": "mail.csv", "Prompt's column": "Body", "Rows": 2})
    work(judge_form, "Find unsure rows")
    first = control(judge_form, "Label of row 2")
    first.value = label = "is_a" if first.value != "is_a" else "is_b"
    enter(judge_form, {"Rows": 4})
    work(judge_form, "Find unsure rows")
    lists = [widget for widget in in_sight(judge_form) if isinstance(widget, w.Dropdown)]
    assert [widget.value for widget in lists if widget.description.startswith("Label of row")][::4] == [label]
    control(judge_form, "Train on these rows").click()
    corrected = json.loads(Path(judge_form.config.data.path).read_text().splitlines()[0])
    shown = ftnb.check(judge_form.config, show=4).to_dict()["examples"]
    assert not any("Hello" in example["text"] for example in shown)
    (example,) = [example for example in shown if f"\n{corrected['prompt']}<" in example["text"]]
    assert label in example["trained"][0]


def test_a_test_files_columns_can_be_chosen(judge_form):
    pd.read_csv("mail.csv").assign(Subject=MAIL.Subject, Owner=list("xyzyzxzxy")).to_csv("mail.csv", index=False)
    control(judge_form, "Compare two models").click()
    enter(judge_form, {"Test file": "mail.csv"})
    work(judge_form, "Score both")
    assert "Choose the columns above" in words(judge_form) and "“Prompt”" not in words(judge_form)
    enter(judge_form, {"Prompt's column": "Body", "Answer's column": "Team"})
    work(judge_form, "Score both")
    assert "2 models on 9 rows" in words(judge_form)


def test_a_guessed_encoding_brings_its_field(judge_form):
    Path("german.csv").write_text("text\n" + "Grüße aus der schönen Straße\n" * 5, "cp1252")
    control(judge_form, "4. Take it").click()
    enter(judge_form, {"Label a file": "german.csv"})
    work(judge_form, "Label it")
    enter(judge_form, {"Encoding": "cp1252"})
    work(judge_form, "Label it")
    assert "Grüße" in Path("runs/tickets/downloads/german-labelled.csv").read_text()
