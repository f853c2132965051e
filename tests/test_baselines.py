"""Cheap baselines, how many rows are held out, and the user's own metric."""

import json
import operator
import random
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import ftnb
from ftnb.cli._main import _app
from ftnb.evaluation._scores import score_answers


def labelled(wanted, **columns):
    """Rows with an answer in each of `columns`, beside a base that knows nothing."""
    columns = {"before": "?" * len(wanted)} | columns
    ends = {f"{name}_end": "stop" for name in columns}
    return [
        {"wanted": label, **ends} | {name: answers[index] for name, answers in columns.items()}
        for index, label in enumerate(wanted)
    ]


def test_check_gives_the_baselines_of_the_banking_messages(tiny, shared):
    data = {"path": shared / "data/banking_train.csv", "eval_path": shared / "data/banking_test.csv"}
    audit = ftnb.check(model=tiny, data=data)
    assert audit.baselines == pytest.approx({"commonest": 0.10, "word_counts": 0.91}, abs=0.021)
    assert "for word counts, from 300 rows" in str(audit) and audit.to_dict()["baselines"] == audit.baselines


def test_a_model_that_only_equals_word_counts_is_told_so(classifier):
    evaluation = classifier.evaluate()
    assert evaluation["baselines"] == pytest.approx({"commonest": 1 / 3, "word_counts": 1})
    assert evaluation["verdict"].startswith("No better than word counts: accuracy is 100% on 24 held-out rows")
    assert (
        "more held-out rows" in evaluation["verdict"] and "Word counts" in (classifier.path / "report.html").read_text()
    )


def test_shuffled_labels_are_told_so(tiny, tickets):
    rows = tickets("abc", 50)
    labels = random.Random(0).sample([row["category"] for row in rows], len(rows))
    rows = [{"prompt": row["text"], "response": label} for row, label in zip(rows, labels, strict=True)]
    run = ftnb.train(model=tiny, data=rows, train={"steps": 40, "lr": 3e-3}, run={"report_time": 0})
    verdict = run.evaluate()["verdict"]
    assert "always answering" in verdict and "check that the labels are on the right rows" in verdict


@pytest.mark.parametrize(
    ("after", "baseline", "opening", "ending"),
    [
        ("a" * 90, "abc" * 30, "No clear difference from always", "same answer. The rows can be learned: 100%"),
        ("abc" * 20 + "bca" * 10, "abc" * 30, "Worse than word counts", "-33 points"),
        ("abc" * 30, "abc" * 29 + "bca", "No better than word counts", "more held-out rows would settle it"),
        ("abc" * 30, "abc" * 20 + "bca" * 10, "Better", "67% for word counts"),
    ],
)
def test_the_verdict_names_the_humblest_rival_that_is_not_beaten(after, baseline, opening, ending):
    rows = labelled("abc" * 30, after=after, baseline=baseline)
    verdict = score_answers(rows, "abc", baseline="word_counts")["verdict"]
    assert verdict.startswith(opening) and ending in verdict


def test_as_many_more_rows_as_it_asks_for_do_settle_it():
    rows = labelled("ab" * 25, after="ab" * 23 + "baba", baseline="baba" * 2 + "ab" * 21)
    verdict = score_answers(rows, "ab", baseline="word_counts")["verdict"]
    more = int(verdict.partition("About ")[2].split()[0])
    times = 1 + more // 50
    verdicts = [
        score_answers(rows * count, "ab", baseline="word_counts")["verdict"] for count in (times + 1, times // 2)
    ]
    assert verdicts[0].startswith("Better") and verdicts[1].startswith("No better")


def test_other_answers_are_held_against_the_nearest_of_all_the_training_rows(tiny):
    rows = [{"prompt": f"Code {n:04d}", "response": f"Shelf {n}"} for n in range(700)]
    run = ftnb.train(model=tiny, data={"path": rows, "eval_size": 0}, train={"steps": 1}, run={"report_time": 0})
    reworded = [row | {"prompt": f"{row['prompt']} now"} for row in rows[::70]]
    evaluation = run.evaluate(reworded, max_new_tokens=2)
    assert evaluation["baselines"] == {"nearest": 1} and evaluation["baseline_rows"] == 700


@pytest.mark.parametrize(
    ("rows", "settings", "held_out"),
    [(30, {}, 1), (300, {}, 65), (1000, {}, 100), (300, {"eval_rule": "twentieth"}, 15), (300, {"eval_size": 7}, 7)],
)
def test_enough_rows_are_held_out(tiny, rows, settings, held_out):
    data = {"path": [{"prompt": f"{n}?", "response": f"is {'ab'[n % 2]}"} for n in range(rows)]} | settings
    assert ftnb.check(model=tiny, data=data).held_out["groups"] == held_out


@pytest.fixture
def orders(tickets):
    table = pd.DataFrame(tickets("ab", 10)).assign(**{"Customer Plan": "private-gold"})
    table.to_csv("orders.csv", index=False)
    return {"path": "orders.csv", "columns": {"prompt": "text", "response": "category"}, "eval_size": 6}


def test_a_metric_takes_what_it_names_and_decides(classifier, orders):
    rows = [{"text": "a" * n + "!a", "category": "is_a", "Customer Plan": f"plan {n}"} for n in range(8, 16)]
    calls = []

    def rambles(answer, prompt, customer_plan):
        calls.append((prompt, customer_plan))
        return len(answer)

    evaluation = classifier.evaluate(rows, metric=rambles)
    assert set(calls) == {(row["text"], row["Customer Plan"]) for row in rows}
    main = evaluation["scores"]["measures"][0]
    assert main["after"] == (4, 4, 4) and main["gain"][2] < 0 and evaluation["max_new_tokens"] == 512
    assert evaluation["verdict"].startswith("Worse: your metric is 4 on 8") and "plan 8" not in json.dumps(evaluation)


@pytest.mark.parametrize(
    "metric",
    [operator.eq, lambda said, right: said == right, lambda answer, reference: answer == reference, "operator:eq"],
)
def test_a_metric_of_two_arguments_by_any_name(classifier, metric):
    assert classifier.evaluate(metric=metric, limit=3, max_new_tokens=6)["after"]["metric"] == 1


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda answer, customer: 1, "takes customer, which is no column.*customer_plan"),
        (lambda answer: int(answer), "raised ValueError"),
        (lambda answer, wanted: "good", "must return a number"),
        ("nowhere:f", "Can't import nowhere"),
    ],
)
def test_a_bad_metric_is_refused_before_training(tiny, orders, metric, message):
    for call in (ftnb.train, ftnb.check):
        with pytest.raises(ftnb.InputError, match=message):
            call(model=tiny, data=orders, run={"metric": metric})
    assert not list(Path().rglob("metrics.jsonl"))


PAIRS = [{"prompt": f"Order {number}?", "chosen": "Sent.", "rejected": "No."} for number in range(8)]
NOTES = [{"text": f"Order {number} left the depot at noon."} for number in range(8)]


@pytest.mark.parametrize(
    ("rows", "held_out", "settings", "message"),
    [
        (NOTES, 2, {"run": {"metric": "operator:eq"}}, "none of these has both"),
        (NOTES, 0, {"run": {"metric": lambda answer: 1}}, "need held-out rows"),
        (NOTES, 0, {"run": {"judge": {"model": "./nowhere"}}}, "need held-out rows"),
        (PAIRS, 2, {"objective": "dpo", "run": {"judge": {"model": "./nowhere"}}}, "holds no ftnb run"),
        (PAIRS, 2, {"objective": "dpo", "run": {"metric": lambda answer: 1 / 0}}, "raised ZeroDivisionError"),
    ],
)
def test_check_refuses_the_measures_that_training_would(tiny, rows, held_out, settings, message):
    for call in (ftnb.train, ftnb.check):
        with pytest.raises(ftnb.InputError, match=message):
            call(model=tiny, data={"path": rows, "eval_size": held_out}, **settings)


def test_the_report_goes_by_the_metric_and_stores_no_other_column(tiny, orders):
    def cli(*arguments):
        return CliRunner().invoke(_app(), arguments)

    Path("mine.py").write_text("def plan(answer, customer_plan):\n    return len(customer_plan)\n")
    settings = ["model=" + str(tiny), "data=orders.csv", "data.columns.prompt=text", "data.columns.response=category"]
    result = cli("train", *settings, "data.eval_size=2", "train.steps=1", "run.output=run", "run.metric=mine:plan")
    assert "your metric is 12 on 2 held-out rows" in result.stdout, result.stderr
    assert not any(b"private-gold" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    unasked = json.loads(cli("eval", "run", "--json", "--max-new-tokens=2").stdout)
    assert "metric" not in unasked["after"] and "--metric mine:plan" in unasked["notes"][-1]
    asked = json.loads(cli("eval", "run", "--json", "--max-new-tokens=2", "--metric", "mine:plan").stdout)
    assert asked["after"]["metric"] == 12


@pytest.mark.extended
def test_another_metric_rewrites_the_report_of_a_finished_run(tiny, orders):
    settings = {"model": tiny, "data": orders | {"eval_size": 2}, "train": {"steps": 1}, "run": {"report_time": "5m"}}
    first = ftnb.train(**settings)
    second = ftnb.train(**settings, metric=lambda answer, customer_plan: 0.25)
    assert second.path == first.path and "your metric is 25%" in (second.path / "report.html").read_text()
