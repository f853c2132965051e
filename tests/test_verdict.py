"""What the report and `ftnb eval` make of a run's answers."""

import numpy as np
import pytest

import ftnb
from ftnb.evaluation import _evaluate
from ftnb.evaluation._findings import as_text
from ftnb.evaluation._scores import interval, score_answers


def test_the_report_opens_with_a_verdict_against_the_base_at_its_best(classifier):
    page = (classifier.path / "report.html").read_text().partition("<h1>")[2]
    assert page.index("Better: accuracy is 100% on 24 held-out rows") < page.index("<table")
    for part in ("With examples", "Macro F1", "Each label", "general prompts", "the worst first"):
        assert part in page


def test_eval_gives_the_scores_and_asks_the_base_nothing_twice(classifier, tickets, monkeypatch):
    asked, replies = [], _evaluate.replies

    def counting(model, rows, *arguments, **options):
        asked.extend(rows if any(getattr(each, "disable_adapters", None) is True for each in model.modules()) else ())
        return replies(model, rows, *arguments, **options)

    monkeypatch.setattr(_evaluate, "replies", counting)
    rows = [row | {"text": row["text"] + "!"} for row in tickets("abc", 3)]
    rows[4]["category"] = "is_c"
    first = classifier.evaluate(rows)
    assert sorted(map(len, asked))[8] < 50 < sorted(map(len, asked))[9] and len(asked) == 18  # bare, and with examples
    assert classifier.evaluate(rows) == first and len(asked) == 18
    assert first["scores"]["confusions"] == [{"wanted": "is_c", "said": "is_b", "rows": 1}]
    assert [round(each["after"][0], 3) for each in first["scores"]["measures"]] == [0.889, 0.886]
    assert as_text(first).startswith("Better: accuracy is 89% on 9 held-out rows")


def test_mislabelled_training_rows_are_named(tiny, tickets):
    rows = [{"prompt": row["text"], "response": row["category"]} for row in tickets("abc", 40)]
    rows[30]["response"] = "is_b"
    data = {"path": rows, "eval_path": [{"prompt": "aaa!", "response": "is_a"}]}
    run = ftnb.train(model=tiny, data=data, run={"report_time": "1m"})
    (suspect,) = run.evaluate()["suspects"]["rows"]
    assert (suspect["row"], suspect["wanted"], suspect["after"]) == ("line 31", "is_b", "is_a")
    assert "may be mislabelled" in (run.path / "report.html").read_text()


def test_eval_gives_the_warnings_of_the_report(tiny, tickets):
    rows = [{"prompt": row["text"], "response": row["category"]} for row in tickets("ab")] + [{"prompt": "?"}] * 2
    run = ftnb.train(model=tiny, data={"path": rows, "max_bad": 0.5}, train={"steps": 1}, run={"report_time": "1m"})
    warnings, page = run.evaluate()["warnings"], (run.path / "report.html").read_text()
    assert any("2 of 26" in text for text in warnings) and page.count('class="warning"') == len(warnings)


@pytest.mark.parametrize(("rows", "rate"), [(15, 0.9), (30, 0.5), (100, 0.97)])
def test_intervals_hold_the_truth_nineteen_times_in_twenty(rows, rate):
    draws = np.random.default_rng(0).random((1000, 2, rows))
    cases = {
        rate: [interval((own < rate).tolist()) for own, _ in draws],
        0.2: [interval(((own < rate) * 1.0 - (other < rate - 0.2)).tolist(), True) for own, other in draws],
        0.5: [interval(own.tolist()) for own, _ in draws],
    }
    for truth, found in cases.items():
        assert 0.93 < np.mean([low <= truth <= high for _, low, high in found]) < 0.995


@pytest.mark.parametrize(
    ("wanted", "said", "scores"),
    [
        (
            '{"a": 1, "b": "x"}',
            '```json\n{"b": "x", "a": 1}\n```',
            {"Right JSON": 1, "Valid JSON": 1, "Field a": 1, "Field b": 1},
        ),
        ('{"a": 1}', '{"a": 1', {"Right JSON": 0, "Valid JSON": 0, "Field a": 0}),
        ("9-3=6\n#### 6", "It is 9-6", {"Right final number": 1}),
        ("#### -6", "So 6.", {"Right final number": 0}),
        ("2024-03-07", "", {"Text overlap (chrF)": 0}),
        ("The same words", "The same words", {"Text overlap (chrF)": 1}),
    ],
)
def test_the_scores_suit_the_answers(wanted, said, scores):
    found = score_answers([{"wanted": wanted, "after": said, "after_end": "stop"}], labels=())
    assert {each["name"]: each["after"][0] for each in found["scores"]["measures"]} == scores
