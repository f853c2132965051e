"""What the report and `ftnb eval` make of a run's answers."""

import json
import shutil
from collections import Counter
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import IPython.display
import numpy as np
import pytest
from typer.testing import CliRunner

import ftnb
from ftnb._display import GREEN, ORANGE
from ftnb.cli._main import _app
from ftnb.evaluation import _evaluate, _rounds
from ftnb.evaluation._findings import as_text
from ftnb.evaluation._scores import interval, score_answers
from ftnb.generation._answers import Completion
from ftnb.generation._generator import Generator
from ftnb.monitor import _dashboard
from ftnb.run._folder import RunFolder
from ftnb.ui._saved_page import page

pytestmark = pytest.mark.report


def test_the_report_opens_with_a_verdict_against_the_base_at_its_best(classifier):
    page = (classifier.path / "report.html").read_text().partition("<h1>")[2]
    assert page.index("No better than word counts: accuracy is 100% on 24 held-out rows") < page.index("<table")
    for part in ("With examples", "Macro F1", "Each label", "general prompts", "the worst first"):
        assert part in page


def is_base(generator):
    return any(getattr(module, "disable_adapters", None) is True for module in generator.model.modules())


def test_eval_gives_the_scores_and_asks_the_base_nothing_twice(classifier, tickets, monkeypatch):
    asked, generate = [], Generator.generate

    def counting(generator, rows, *arguments, **options):
        asked.extend(rows if is_base(generator) else ())
        return generate(generator, rows, *arguments, **options)

    monkeypatch.setattr(Generator, "generate", counting)
    rows = [row | {"text": row["text"] + row["text"][0] * 5} for row in tickets("abc", 3)]
    rows[4]["category"] = "is_c"
    first = classifier.evaluate(rows)
    assert sorted(map(len, asked))[8] < 50 < sorted(map(len, asked))[9] and len(asked) == 18  # bare, and with examples
    assert classifier.evaluate(rows) == first and len(asked) == 18
    assert first["scores"]["confusions"] == [{"wanted": "is_c", "said": "is_b", "rows": 1}]
    assert [round(each["after"][0], 3) for each in first["scores"]["measures"]] == [0.889, 0.886]
    assert as_text(first).startswith("No better than word counts: accuracy is 89% on 9 held-out rows")


def test_mislabelled_training_rows_are_named(tiny, tickets):
    rows = [{"prompt": row["text"], "response": row["category"]} for row in tickets("abc", 40)]
    rows[30]["response"] = "is_b"
    data = {"path": rows, "eval_path": [{"prompt": "aaaaaaa", "response": "is_a"}]}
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
        ('{"a": 2}', '{"a": 2', {"Right JSON": 0, "Valid JSON": 0, "Field a": 0}),
        ("9-3=6\n#### 6", "It is 9-6", {"Right final number": 1}),
        ("#### -6", "So 6.", {"Right final number": 0}),
        ("2024-03-07", "", {"Text overlap (chrF)": 0}),
        ("The same words", "The same words", {"Text overlap (chrF)": 1}),
    ],
)
def test_the_scores_suit_the_answers(wanted, said, scores):
    found = score_answers([{"wanted": wanted, "after": said, "after_end": "stop"}], labels=())
    assert {each["name"]: each["after"][0] for each in found["scores"]["measures"]} == scores


@pytest.mark.extended
def test_a_sorted_file_is_sampled_in_proportion(tiny):
    def rows(prefix, **counts):
        return [{"prompt": f"{prefix}{label}{n}", "response": label} for label in counts for n in range(counts[label])]

    held_out = rows("held ", ok=150, late=100, rude=50)
    data = {"path": rows("", ok=6, late=6, rude=6), "eval_path": held_out}
    run = ftnb.train(model=tiny, data=data, train={"steps": 1}, run={"report_time": "5m"})
    report = json.loads((run.path / "report.json").read_text())
    counts = Counter(row["wanted"] for row in report["answers"])
    assert dict(counts) == pytest.approx({"ok": 150 / 3, "late": 100 / 3, "rude": 50 / 3}, abs=0.99)
    for given in (None, held_out):
        first, second = (run.evaluate(given, limit=12, max_new_tokens=1)["answers"] for _ in range(2))
        assert Counter(row["wanted"] for row in first) == {"ok": 6, "late": 4, "rude": 2} and first == second


def test_each_source_of_a_mix_has_its_share_of_the_sample(tiny):
    for name, count in (("big", 90), ("small", 30)):
        Path(f"{name}.csv").write_text(
            "prompt,response\n" + "".join(f"{name} {n},{name[0]}{n}\n" for n in range(count))
        )
    data = {"path": ["big.csv", "small.csv"], "eval_size": 40}
    run = ftnb.train(model=tiny, data=data, train={"steps": 1}, run={"report_time": 0})
    held, sampled = (run.evaluate(limit=limit, max_new_tokens=1)["answers"] for limit in (40, 8))
    small = [sum(row["wanted"].startswith("s") for row in answers) for answers in (held, sampled)]
    assert abs(small[1] - small[0] / 5) < 1


@pytest.mark.parametrize(
    ("wanted", "said", "opening"),
    [
        ("yn" * 30, "yn" * 16 + "ny" * 14, "No clear difference from always answering"),
        ("abc" * 20, "a" * 60, "No clear difference from always answering"),
        ("a" * 54 + "b" * 6, "a" * 60, "No clear difference from always answering 'a'"),
        ("a" * 54 + "b" * 6, "ab" * 30, "Worse than always answering 'a'"),
        ("abc" * 20, "abc" * 18 + "a" * 6, "Better"),
    ],
)
@pytest.mark.parametrize("has_base", [True, False])
def test_better_must_beat_the_commonest_answer(wanted, said, opening, has_base):
    base = {"before": "Hm", "before_end": "length"} if has_base else {}
    rows = [
        {"wanted": label, "after": answer, "after_end": "stop"} | base
        for label, answer in zip(wanted, said, strict=True)
    ]
    expected = "Its accuracy" if opening == "Better" and not has_base else opening
    assert score_answers(rows, set(wanted))["verdict"].startswith(expected)


def test_one_final_number_for_every_prompt_is_not_better():
    ends = {"before_end": "stop", "after_end": "stop"}
    rows = [
        {"wanted": f"Step {n}. #### {int(n % 5 == 0)}", "before": "?", "after": f"So {n}: 0"} | ends for n in range(60)
    ]
    assert score_answers(rows, ())["verdict"].startswith("No clear difference from always answering '0'")


def test_one_text_for_every_prompt_is_not_better():
    ends = {"before_end": "stop", "after_end": "stop"}
    rows = [{"wanted": f"Order {n} is late.", "before": "?", "after": "Your order is late."} | ends for n in range(30)]
    assert "always answering" in score_answers(rows, ())["verdict"]


@pytest.mark.parametrize(("report_time", "compared"), [("60s", range(8, 32)), ("auto", [32])])
@pytest.mark.extended_except_first
def test_a_slow_base_is_still_compared_and_the_rows_are_counted(tiny, monkeypatch, report_time, compared):
    clock = SimpleNamespace(now=0.0)
    generate = Generator.generate

    def crowded(generator, rows, stops, limit, seconds, on_growth):
        needed = len(rows) * (1 if is_base(generator) else 0.2)
        clock.now += min(needed, max(seconds, 0))
        return generate(generator, rows, stops, limit) if needed <= seconds else [Completion([50], "time")] * len(rows)

    monkeypatch.setattr(Generator, "generate", crowded)
    for module in (_evaluate, _rounds):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    rows = [{"prompt": f"{number} {sign * 5}", "response": f"is_{sign}"} for number in range(80) for sign in "abc"]
    data = {"path": rows, "eval_size": 90}
    run = ftnb.train(model=tiny, data=data, train={"steps": 60, "lr": 3e-3}, run={"report_time": report_time})
    report = json.loads((run.path / "report.json").read_text())
    count = report["scores"]["compared"]
    assert count in compared and report["scores"]["measures"][0]["gain"]
    assert report["scores"]["measures"][0]["gain"][1] > 0 and f" {count} " in report["verdict"]
    assert f"after {count} of 90 rows" in report["notes"][0]


@pytest.mark.extended
def test_runs_are_ranked_by_score_and_none_is_left_out(classifier):
    for name in ("right", "wrong"):
        shutil.copytree(classifier.path, f"runs/{name}")
    wrong = RunFolder("runs/wrong")
    report = json.loads((wrong.path / "report.json").read_text())
    report["scores"]["measures"][0]["after"] = [0, 0, 0.1]
    (wrong.path / "report.json").write_text(json.dumps(report | {"after": {"loss": 1e-6}}))
    for number in range(520):
        (folder := Path(f"runs/many/{number}")).mkdir(parents=True)
        shutil.copy(classifier.path / "ftnb-run.json", folder)
    table = ftnb.runs("runs")
    assert [Path(path).name for path in table.path[:2]] == ["right", "wrong"] and len(table) == 522
    assert table.eval_loss[1] < table.eval_loss[0]


@pytest.mark.parametrize("report_time", ["5m", 0])
@pytest.mark.extended_except_first
def test_a_ruined_run_looks_the_same_everywhere_and_its_rate_is_named(tiny, tickets, monkeypatch, report_time):
    pages = []

    def display(bundle, **_):
        pages.append(bundle)
        return SimpleNamespace(update=display)

    monkeypatch.setattr(IPython.display, "display", display)
    monkeypatch.setattr(_dashboard, "kernel", object)
    data = {"path": tickets("abc", 20), "columns": {"prompt": "text", "response": "category"}, "eval_size": 12}
    run = ftnb.train(
        model=tiny, method="full", data=data, train={"steps": 8, "lr": 0.3}, run={"report_time": report_time}
    )
    in_cell = pages[-1]["text/html"]
    run.watch()
    follower = _dashboard.RunFollower(RunFolder(run.path))
    follower.update()
    assert GREEN not in page("name", follower)["text/html"]
    for board in (in_cell, pages[-1]["text/html"]):
        assert GREEN not in board and f"color:{ORANGE}" in board
    status = CliRunner().invoke(_app(), ["status", str(run.path)]).stdout
    for view in (in_cell, pages[-1]["text/html"], run._repr_html_(), repr(run), status, as_text(run.evaluate())):
        assert "train.lr=0.3 is 3,000 times the 0.0001" in view
        assert "for longer" not in view and "Raise train" not in view


def test_a_run_that_beats_word_counts_is_green(tiny, monkeypatch):
    orders = sorted(set(permutations("aabbcc")))  # the same words in every row
    rows = [{"prompt": " ".join(order), "response": f"is_{order[-1]}"} for order in orders]
    run = ftnb.train(model=tiny, data={"path": rows, "eval_size": 24}, train={"lr": 3e-3}, run={"report_time": "5m"})
    pages = []
    monkeypatch.setattr(IPython.display, "display", lambda bundle, **_: pages.append(bundle))
    monkeypatch.setattr(_dashboard, "kernel", object)
    run.watch()
    assert f"color:{GREEN}" in pages[-1]["text/html"] and "Better: accuracy" in pages[-1]["text/plain"]
