"""Rows that a teacher labels or writes, and what a verdict on them rests on. The teacher is a server of our own."""

import hashlib
import json
import re
from collections import Counter
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
from test_address import asked, completion, failure, serve  # noqa: F401
from typer.testing import CliRunner

import ftnb
from ftnb import InputError
from ftnb.cli._main import _app
from ftnb.export._card import model_card
from ftnb.inference._local import LocalModel

# ruff: noqa: F811 (a fixture that is imported is then named as a parameter)

LABELS = {"lost": "a card is lost", "late": "a card is late"}
QUICK = {"train": {"steps": 2, "batch_size": 4}, "run": {"output": "run", "report_time": 0}}


def unlike(number):
    return hashlib.sha256(str(number).encode()).hexdigest()[:12].translate(str.maketrans("0123456789", "ghijkmnpqr"))


def fields(body):
    return list(body["response_format"]["json_schema"]["schema"]["properties"])


def labelling(body):
    return completion(json.dumps({"label": "lost" if "missing" in asked(body).split("Text: ")[-1] else "late"}))


def writing(numbers=None):
    """Replies to whatever `make_data` asks, as a teacher that makes no mistakes."""
    numbers = numbers or count()

    def reply(body):
        text = asked(body)
        if fields(body) == ["label"]:
            return completion('{"label": "yes"}') if "yes or no" in text else labelling(body)
        word = unlike(next(numbers))
        if fields(body) == ["message"]:
            return completion(json.dumps({"message": word + (" missing" if 'is "lost"' in text else " slow")}))
        if fields(body) == ["prompt", "response"]:
            return completion(json.dumps({"prompt": word, "response": word.upper()}))
        fact = re.search(r"[^\n.]+ is [^\n.]+\.", text)[0]
        return completion(json.dumps({"question": f"{word}?", "answer": fact}))

    return reply


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def big(serve):
    def start(reply):
        server = serve(reply)
        model = ftnb.load("big", url=server.url)
        model.server = server
        return model

    return start


@pytest.fixture
def documents():
    Path("docs/fees").mkdir(parents=True)
    Path("docs/cards.md").write_text("# Cards\n\n## Delivery\n\nThe wait for a new card is 5 working days.\n")
    Path("docs/fees/abroad.html").write_text(
        "<html><body><p>The fee for paying abroad is 3 per cent.</p></body></html>"
    )
    Path("docs/logo.png").write_bytes(b"\x89PNG")
    Path("docs/scan.pdf").write_bytes(b"%PDF-1.4 damaged")
    return "docs"


def messages(rows=60):
    return pd.DataFrame({"text": [f"{unlike(number)} {'missing' if number % 2 else 'slow'}" for number in range(rows)]})


@pytest.mark.extended_except("labelled.csv")
@pytest.mark.parametrize("name", ["labelled.csv", "labelled.xlsx", None])
def test_a_score_on_the_teachers_labels_is_called_agreement(big, tiny, name):
    labelled = big(labelling).predict(messages(), name, labels=LABELS)
    run = ftnb.train(model=tiny, data=name or labelled, **QUICK)
    found = run.evaluate(report="report.html")
    assert {row["wanted"] for row in found["answers"]} == set(LABELS)
    assert "agreement is" in found["verdict"] and "answers written by big" in found["verdict"]
    assert not re.search("accuracy", found["verdict"] + Path("report.html").read_text(), re.IGNORECASE)
    assert re.search(r"Model-written training rows: \d+, by `big`", model_card(run.config, found, "adapter", ""))


def test_rows_that_the_user_labelled_score_the_teacher_and_the_student(big, tiny):
    sheet = messages()
    sheet["label"] = ["late", "lost"] * 4 + ["lost", "late"] + [None] * 50  # the teacher gets two of ten wrong
    sheet.to_csv("messages.csv", index=False)
    big(labelling).predict("messages.csv", "labelled.csv", labels=LABELS)
    audit = ftnb.check(model=tiny, data="labelled.csv")
    assert (audit.train_groups, audit.held_out["groups"], audit.written_by) == (50, 10, {"big": 50})
    found = ftnb.train(model=tiny, data="labelled.csv", **QUICK).evaluate()
    assert [row["wanted"] for row in found["answers"]] == list(sheet["label"][:10])
    assert "accuracy is" in found["verdict"] and "The teacher scores 80%" in found["verdict"]


def test_it_is_agreement_for_any_model_in_any_comparison(big):
    teacher = big(labelling)
    teacher.predict(messages(12), "labelled.csv", labels=LABELS)
    other = big(lambda body: completion('{"label": "lost"}'))
    compared = ftnb.compare([teacher, other], "labelled.csv", labels=LABELS).attrs
    assert compared["measure"] == "Agreement" and "answers written by big" in compared["verdict"]
    verdict = teacher.evaluate("labelled.csv", labels=LABELS)["verdict"]
    assert "answers written by big" in verdict and "accuracy" not in verdict.lower()


def test_a_models_rows_are_known_however_the_file_is_read(big, tiny):
    big(labelling).predict(messages(12), "labelled.csv", labels=LABELS)
    named = {"path": "labelled.csv", "columns": {"prompt": "text", "response": "prediction"}}
    unchecked = {"path": ftnb.make_data(big(writing()), count=12, labels=LABELS), "checks": False}
    for data in (named, unchecked):
        assert ftnb.check(model=tiny, data=data | {"eval_size": 0}).written_by == {"big": 12}


@pytest.mark.parametrize("name", ["labelled.csv", "labelled.xlsx"])
def test_predictions_that_were_corrected_in_place_are_the_users(big, tiny, name):
    def written_by(table):
        (table.to_csv if name.endswith("csv") else table.to_excel)(name, index=False)
        return ftnb.check(model=tiny, data={"path": name, "eval_size": 0}).written_by

    table = big(labelling).predict(messages(12), labels=LABELS)
    assert written_by(table.assign(prediction=table["prediction"].str.upper())) == {"big": 12}
    assert written_by(table.assign(prediction=table["prediction"] + "_card")) == {"big": 12}  # only renamed
    table.loc[[0, 2, 4], "prediction"] = "lost"
    assert written_by(table) == {"big": 9}
    table.loc[[1, 2], "predicted_by"] = None  # looked at, and right
    assert written_by(table) == {"big": 8}


def test_an_answer_corrected_in_place_is_learned_without_the_teachers_reasoning(big, tiny):
    table = big(lambda body: completion("<think>Hmm.</think>Perh", "length")).predict(messages(2), keep_reasoning=True)
    table.loc[0, "prediction"] = "Certainly not."
    audit = ftnb.check(model=tiny, data={"path": table, "template": "chatml"})
    learned = "".join(audit.to_dict()["examples"][0]["trained"])
    assert (audit.kept, "Certainly" in learned, "Hmm." in learned) == (1, True, False)


def test_labels_written_only_where_the_teacher_is_wrong_are_no_test(big, tiny):
    table = big(labelling).predict(messages(), labels=LABELS)
    audit = ftnb.check(model=tiny, data=table.assign(label=["lost", "late"] * 10 + [None] * 40))
    assert audit.written_by["big"] < 40 < audit.train_groups


def test_the_users_labels_are_the_test_where_the_teacher_is_a_run(tiny):
    sheet = messages(40).assign(label=["late", "lost"] * 3 + [None] * 34, prediction=["late", "lost"] * 20)
    audit = ftnb.check(model=tiny, data=sheet)
    assert (audit.held_out["groups"], list(audit.written_by.values())) == (6, [34])


def test_the_users_labels_may_be_at_the_end_of_a_long_sheet(tiny):
    sheet = messages(216).assign(label=[None] * 210 + ["late", "lost"] * 3)
    sheet.assign(prediction=["late", "lost"] * 108, predicted_by="big").to_excel("labelled.xlsx", index=False)
    audit = ftnb.check(model=tiny, data="labelled.xlsx")
    assert (audit.train_groups, audit.held_out["groups"]) == (210, 6)


def test_reviewed_rows_take_the_place_of_the_teachers(big, tiny):
    teacher = big(labelling)
    teacher.predict(messages(20), "labelled.csv", labels=LABELS)
    teacher.review(messages(20), "check.csv", 4, labels=LABELS).assign(prediction="other").to_csv(
        "check.csv", index=False
    )
    audit = ftnb.check(model=tiny, data={"path": ["labelled.csv", "check.csv"], "eval_size": 0})
    assert audit.train_groups == 20


def test_reasoning_is_learned_only_if_it_is_kept_and_half_an_answer_never(big, tiny):
    def reply(body):
        return completion(
            f"<think>Hmm.</think>Yes, {unlike(asked(body))}", "length" if "slow" in asked(body) else "stop"
        )

    teacher = big(reply)
    for keep in (False, True):
        audit = ftnb.check(
            model=tiny, data={"path": teacher.predict(messages(8), keep_reasoning=keep), "template": "chatml"}
        )
        learned = "".join(audit.to_dict()["examples"][0]["trained"])
        assert (audit.kept, "Yes" in learned, "Hmm." in learned) == (4, True, keep)


@pytest.mark.parametrize("columns", [["text"], ["message"], ["id", "message"], ["question"]])
def test_check_points_to_a_teacher_when_a_table_has_no_answers(tiny, columns):
    table = pd.DataFrame({"id": range(30), columns[-1]: [f"Where is my card {unlike(n)}?" for n in range(30)]})
    table[columns].to_csv("messages.csv", index=False)
    try:
        said = str(ftnb.check(model=tiny, data="messages.csv"))
    except InputError as error:
        said = str(error)
    assert "ftnb make-data" in " ".join(said.split())


@pytest.mark.extended
def test_pairs_keep_their_passage_which_is_not_learned_but_is_tried_on_the_base(big, tiny, documents, capsys):
    path = ftnb.make_data(big(writing()), out="qa.jsonl", count=40, documents=documents)
    rows = rows_of(path)
    assert Counter(row["file"] for row in rows) == {"cards.md": 20, "fees/abroad.html": 20}
    assert all(row["response"] in row["passage"] and row["written_by"] == "big" for row in rows)
    said = capsys.readouterr().out
    assert "Left out scan.pdf" in said and "logo.png" in said and said.count("→") == 5
    assert re.search(r"the other 32 take about .* and 640 tokens", said)

    found = ftnb.train(model=tiny, data={"path": path, "eval_size": 6}, **QUICK).evaluate(max_new_tokens=2)
    assert all(re.fullmatch(r"\w+\?", row["prompt"][0]["content"]) and "retrieved" in row for row in found["answers"])
    assert "with the right passage in its prompt" in found["verdict"]
    with_passages = ftnb.check(model=tiny, data={"path": path, "columns": {"context": "passage"}})
    assert with_passages.columns["context"] == "passage"


def test_what_was_dropped_is_said_with_the_reason(big, documents, capsys):
    bad = [
        completion("Sure! Here is a question."),
        completion('{"question": "How', "length"),
        completion('{"question": "How long is the wait?", "answer": "It is 9 working days."}'),
        completion('{"question": "What is in the passage?", "answer": "A card."}'),
        completion('{"question": "Is it doubtful?", "answer": "A new card."}'),
        completion('{"question": "How long is the wait for a card?", "answer": "5 working days."}'),
        completion('{"question": "how long is the wait for a card", "answer": "5 working days."}'),
    ]

    def reply(body, good=writing()):  # noqa: B008
        if fields(body) == ["label"]:
            return completion("no" if "doubtful" in asked(body) else "yes")
        return bad.pop() if bad else good(body)

    teacher = ftnb.load("big", url=big(reply).server.url, concurrency=1)
    assert len(rows_of(ftnb.make_data(teacher, count=8, documents="docs/cards.md"))) == 8
    dropped = capsys.readouterr().out.partition("Dropped 6 of 14 attempts:")[2]
    for reason in ("not the JSON", "cut short", "lacks the answer's", "without its passage", "own reading", "nearly"):
        assert re.search(f"1: .*{reason}", dropped)


def test_messages_are_balanced_and_labelled_again(big, tiny, capsys):
    labels = LABELS | {"other": "anything else"}  # which this teacher never chooses
    rows = rows_of(ftnb.make_data(big(writing()), count=30, labels=labels))
    assert Counter(row["response"] for row in rows) == {"lost": 10, "late": 10}
    said = capsys.readouterr().out
    assert "55: given another label" in said and "Too few for other (0)" in said
    assert ftnb.check(model=tiny, data="made.jsonl").labels == {"lost": 10, "late": 10}


@pytest.mark.parametrize("name", ["made.jsonl", "made.csv", "made.xlsx", "made.parquet"])
@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.extended_except_first
def test_the_examples_that_are_held_out_are_never_shown_to_the_teacher(big, tiny, name, has_labels):
    examples = messages(18)
    examples["answer"] = ["late", "lost"] * 9 if has_labels else examples["text"].str[::-1]
    teacher = big(writing(count(100)))
    ftnb.make_data(teacher, name, count=24, examples=examples.rename(columns={"text": "question"}))
    sent = "\n".join(map(asked, teacher.server.bodies))
    unseen = {text for text in examples["text"] if text not in sent}
    assert len(set(re.findall("Make it [a-z ,]+\\. [A-Z][a-z ]+", sent))) > 10
    if name == "made.jsonl":
        found = ftnb.train(model=tiny, data=name, **QUICK).evaluate(max_new_tokens=1)
        assert {row["prompt"][0]["content"] for row in found["answers"]} == unseen
        assert "scored on your own answers" in found["verdict"]
    audit = ftnb.check(model=tiny, data=name)
    assert (len(unseen), audit.held_out["groups"], audit.train_groups, audit.written_by) == (6, 6, 36, {"big": 24})


def test_a_made_file_as_examples_keeps_its_authors_and_its_test(big):
    examples = messages(18).assign(response=["late", "lost"] * 9).rename(columns={"text": "prompt"})
    first = rows_of(ftnb.make_data(big(writing(count(100))), "first.jsonl", count=12, examples=examples))
    teacher = big(writing(count(200)))
    second = rows_of(ftnb.make_data(teacher, "second.jsonl", count=24, examples="first.jsonl"))
    assert second[:30] == first
    sent = "\n".join(map(asked, teacher.server.bodies))
    assert not any(row["prompt"] in sent for row in first if row["held_out"])


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_rows(big):
    def reply(body, good=writing()):  # noqa: B008
        Path("made.jsonl").write_text("mine")
        return good(body)

    teacher = big(reply)
    with pytest.raises(InputError, match="meanwhile"):
        ftnb.make_data(teacher, count=4, labels=LABELS)
    assert Path("made.jsonl").rename("mine.txt").read_text() == "mine"
    teacher.server.bodies.clear()
    assert len(rows_of(ftnb.make_data(teacher, count=4, labels=LABELS))) == 4 and not teacher.server.bodies


def test_no_address_key_or_servers_path_is_written(serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    teacher = ftnb.load("/home/ann/big.gguf", url=serve(writing()).url, key_env="MY_KEY")
    text = ftnb.make_data(teacher, count=2, labels=LABELS).read_text()
    assert '"big.gguf"' in text and not re.search("secret|127.0|/ann", text)


def test_it_carries_on_after_it_was_stopped(big, capsys):
    def reply(body, good=writing()):  # noqa: B008
        return failure(401, "no credit") if len(teacher.server.bodies) > credit else good(body)

    teacher = big(reply)
    credit = 50
    with pytest.raises(InputError, match="no credit"):
        ftnb.make_data(teacher, count=60, labels=LABELS)
    assert not Path("made.jsonl").exists()
    credit = 1000
    rows = rows_of(ftnb.make_data(teacher, count=60, labels=LABELS))
    assert "Carrying on after 24 rows" in capsys.readouterr().out
    assert len({row["prompt"] for row in rows}) == 60 and not list(Path().glob(".made*"))
    assert {row["prompt"].split()[0] for row in rows[:24]} == set(map(unlike, range(24)))


def test_a_teacher_that_cant_do_it_is_given_up_on_early(big):
    teacher = big(lambda body: completion("No."))
    with pytest.raises(InputError, match=r"No row passed(.|\n)*40: not the JSON"):
        ftnb.make_data(teacher, count=5000, labels=LABELS)
    assert len(teacher.server.bodies) == 40 and not list(Path().glob("*made*"))


def test_a_local_teacher_is_shown_each_description_as_an_example(tiny, monkeypatch):
    def recording(model, question, real=LocalModel.prepare):
        chats.append([turn["content"] for turn in question.prompt])
        return real(model, question)

    chats = []
    monkeypatch.setattr(LocalModel, "prepare", recording)
    ftnb.load(tiny).predict(["Hi"], labels=LABELS)
    assert chats[0][1:] == ["a card is lost", "lost", "a card is late", "late", "Hi"]


def test_a_local_teacher_is_named_without_its_path(tiny):
    assert list(ftnb.load(tiny).predict(["Hi"], labels=LABELS)["predicted_by"]) == [Path(tiny).name]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "Give one thing"),
        ({"documents": "docs", "labels": LABELS}, "Give one thing"),
        ({"documents": "nowhere"}, "There is no nowhere"),
        ({"documents": "docs/logo.png"}, "no text to ask about"),
        ({"documents": 3}, "documents is a file"),
        ({"labels": LABELS, "count": 0}, "count must be"),
        ({"labels": LABELS, "count": 10**9}, "count must be"),
        ({"labels": LABELS, "out": "made.doc"}, "End its name"),
        ({"labels": LABELS, "out": "mine.jsonl"}, "is there already"),
        ({"examples": "mine.jsonl", "out": "mine.jsonl", "overwrite": True}, "holds the examples"),
        ({"examples": ["m*.jsonl"], "out": "mine.jsonl", "overwrite": True}, "holds the examples"),
        ({"examples": "mine.jsonl", "labels": LABELS}, "'Hello' that the labels lack"),
        ({"examples": "docs/cards.md"}, "one prompt and its answer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(big, documents, options, complaint):
    Path("mine.jsonl").write_text('{"prompt": "Hi", "response": "Hello"}\n')
    teacher = big(writing())
    with pytest.raises(InputError, match=complaint):
        ftnb.make_data(teacher, **options)
    assert not teacher.server.bodies


def test_the_command(serve, documents):
    arguments = f"make-data big --url {serve(writing()).url} --documents docs/ --out qa.jsonl --count 3"
    result = CliRunner().invoke(_app(), arguments.split())
    assert result.exit_code == 0 and len(rows_of("qa.jsonl")) == 3


def test_a_teacher_that_gives_one_label_is_told_of_and_not_learned_from(big, tiny, capsys):
    rows = [{"text": unlike(n), "label": ["lost", "late"][n % 2] if n < 8 else ""} for n in range(30)]
    big(labelling).predict(rows, out="labelled.csv", labels=LABELS)
    assert "Every row got the label 'late'" in capsys.readouterr().out
    with pytest.raises(InputError, match="The teacher gave every row the same answer"):
        ftnb.check(model=tiny, data="labelled.csv")


@pytest.mark.parametrize("objective", ["grpo", "distill"])
def test_a_teachers_file_serves_an_objective_that_takes_only_its_prompts(big, tiny, objective):
    kinds = [("missing", "lost"), ("slow", "late")] * 15
    rows = [{"prompt": f"{unlike(n)} {word}", "label": label if n < 8 else ""} for n, (word, label) in enumerate(kinds)]
    big(labelling).predict(rows, out="labelled.csv", labels=LABELS)
    settings = {
        "grpo": {"preference": {"rewards": "valid_json", "max_new_tokens": 8}},
        "distill": {"distill": {"teacher": tiny, "on_policy": 1, "max_new_tokens": 8}},
    }
    assert ftnb.check(model=tiny, data="labelled.csv", objective=objective, **settings[objective]).train_groups == 22
