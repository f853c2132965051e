"""A judge, in the verdict and as a reward, and `ftnb.compare`. Those at an address are local stand-ins."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from test_address import asked, completion, serve  # noqa: F401 (a fixture)

import ftnb
from ftnb.models._tiny import save_tiny


def tagged(body, tag):
    return re.search(rf"<{tag}>\n(.*?)\n</{tag}>", asked(body), re.DOTALL)[1]


def knows_the_labels(body):
    right = f"is_{tagged(body, 'request')[0]}"
    first, second = (tagged(body, tag) == right for tag in ("answer_a", "answer_b"))
    better = "tie" if first == second else "AB"[second]
    return completion(json.dumps({"reason": "It <names> the letter.", "better": better}))


def always_the_first(body):
    return completion(json.dumps({"reason": "It came first.", "better": "A"}))


@pytest.fixture
def at_address(serve):  # noqa: F811
    def start(reply):
        server = serve(reply)
        return ftnb.load("big", url=server.url), server

    return start


@pytest.fixture
def new_rows():
    return [{"text": sign * n + "," + sign, "category": f"is_{sign}"} for n in range(7, 11) for sign in "abc"]


def test_a_judge_is_tested_and_then_decides(classifier, at_address, new_rows):
    judge, server = at_address(knows_the_labels)
    evaluation = classifier.evaluate(new_rows, judge=judge, criteria="Names the letter", report="page.html")
    ruling = evaluation["judge"]
    assert (ruling["wins"], ruling["ties"], ruling["losses"]) == (12, 0, 0) and 0.5 < ruling["preferred"][1] < 1
    assert ruling["test"]["passed"] and evaluation["max_new_tokens"] == 512
    assert evaluation["verdict"].startswith("No better than word counts: the judge")
    assert "It &lt;names&gt; the letter." in Path("page.html").read_text()
    assert all("Names the letter" in asked(body) for body in server.bodies)


def test_a_judge_that_goes_by_position_gives_ties_and_decides_nothing(classifier, at_address, new_rows):
    judge, _ = at_address(always_the_first)
    evaluation = classifier.evaluate(new_rows, judge=judge, max_new_tokens=6)
    assert evaluation["judge"]["ties"] == 12 and "judge" not in evaluation["verdict"]
    assert any("can't tell a row's own answer from a shuffled one" in text for text in evaluation["warnings"])


@pytest.mark.extended
def test_a_local_judge_with_random_weights_is_not_believed(classifier, tiny, new_rows):
    evaluation = classifier.evaluate(new_rows[:4], judge=tiny, max_new_tokens=6)
    assert not evaluation["judge"]["test"]["passed"] and "judge" not in evaluation["verdict"]


def test_a_run_that_judges_the_report_is_asked_as_it_was_trained(classifier, tiny, tickets, monkeypatch):
    def stop(judge, model, criteria):
        raise ftnb.InputError(f"It knows {len(model.learned.labels)} labels.")

    monkeypatch.setattr("ftnb.inference._judge.Judge.__init__", stop)
    data = {"path": tickets("ab", 5), "eval_size": 4}
    with pytest.raises(ftnb.InputError, match=r"It knows [2-9] labels"):
        ftnb.train(model=tiny, data=data, run={"judge": {"model": str(classifier.path)}})


@pytest.mark.extended
def test_a_judge_of_the_report_is_tried_before_training(tiny, tickets, at_address, capsys):
    _, server = at_address(always_the_first)
    judge = {"model": "big", "url": server.url, "criteria": "Be right"}
    data = {"path": tickets("ab", 5), "eval_size": 4}
    run = ftnb.train(model=tiny, data=data, train={"steps": 1}, run={"judge": judge, "report_time": "5m"})
    said = capsys.readouterr().out
    assert said.index("can't tell") < said.index("The report is")
    assert json.loads((run.path / "report.json").read_text())["judge"]["ties"] == 4


def test_a_judge_is_a_reward_and_a_stored_address_is_not_called_unasked(config, at_address):
    def by_length(body):
        return completion(json.dumps({"label": str(1 + len(tagged(body, "answer").encode()) % 5)}))

    _, server = at_address(by_length)
    judge = {"model": "big", "url": server.url, "criteria": "Be terse"}
    settings = config(
        "grpo", preference={"rewards": "judge", "judge": judge}, train={"steps": 2}, data={"eval_size": 2}
    )
    run = ftnb.train(settings)
    assert all(0 < step["reward"] < 1 and step["grad_norm"] > 0 for step in run.metrics())
    assert all("Be terse" in asked(body) for body in server.bodies)
    notes = ftnb.Run(run.path).evaluate(max_new_tokens=2)["notes"]
    assert any("judge at an address" in note for note in notes)


def test_a_local_judge_is_a_reward_and_the_run_resumes(config, tiny):
    settings = config("grpo", preference={"rewards": "judge", "judge": tiny}, train={"steps": 2})
    assert ftnb.train(settings.replace(run={"time_limit": "0.001s"})).status == "paused"
    run = ftnb.train(settings)
    assert run.status == "finished" and all(step["grad_norm"] > 0 for step in run.metrics())


def test_a_local_judge_gives_the_same_rewards_afterwards(config, tiny):
    judge = save_tiny("judge")
    settings = config(
        "grpo", preference={"rewards": "judge", "judge": judge}, train={"steps": 2}, data={"eval_size": 2}
    )
    run = ftnb.train(settings)
    evaluation = run.evaluate(max_new_tokens=2)
    first, *_, last = run.metrics("eval")
    assert evaluation["before"]["reward"] == pytest.approx(first["reward"], abs=1e-4)
    assert evaluation["after"]["reward"] == pytest.approx(last["reward"], abs=1e-4)


def test_the_plan_counts_a_local_judge(config):
    file = Path(save_tiny("judge"), "config.json")
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 8, "head_dim": 1024}
    file.write_text(json.dumps(json.loads(file.read_text()) | shape))
    settings = config("grpo", preference={"rewards": "judge", "judge": file.parent})
    assert 2.5 < ftnb.plan(settings, gpu="t4").weights_gib < 4


@pytest.mark.parametrize(
    ("preference", "message"),
    [
        ({"rewards": "judge"}, "needs both"),
        ({"rewards": "judge", "judge": {"model": "big", "key_env": "sk-secret"}}, "not the key itself"),
        ({"rewards": "judge", "judge": {"model": "big", "url": "https://me:sk-secret@host/v1"}}, "Leave the key out"),
        ({"rewards": "judge", "judge": "big@https://me:sk-secret@host/v1"}, "its address in judge.url"),
    ],
)
def test_a_judge_that_is_set_wrongly_is_refused(preference, message):
    with pytest.raises(ftnb.InputError, match=message) as error:
        ftnb.Config(objective="grpo", preference=preference)
    assert "sk-secret" not in str(error.value)


def test_runs_exports_and_stock_models_are_compared_on_the_same_rows(classifier, tiny, tickets, new_rows):
    merged = classifier.export("merged", "merged", check=False)
    table = ftnb.compare([tiny, classifier, merged], new_rows + tickets("a", 10), report="page.html")
    assert list(table.model) == ["run", str(merged), str(tiny)] and list(table)[:4] == ["model", "score", "low", "high"]
    assert list(table.score[:2]) == [1, 1] and table.gap_high[2] < 0 and set(table.baseline) == {1}
    assert 12 <= table.attrs["rows"] < 22 and "that a run trained on" in table.attrs["notes"][0]
    assert (table.rows_per_second > 0).all() and "no better than word counts" in table.attrs["verdict"]
    assert "bbbbbbb,b" in Path("page.html").read_text().partition("Where they differ most")[2]


def test_a_comparison_by_a_metric_or_a_judge(classifier, tiny, at_address, new_rows):
    table = ftnb.compare([classifier, tiny], new_rows, metric=lambda answer, wanted: 5 * (answer != wanted))
    assert list(table.model) == [str(tiny), "run"] and table.score[1] == 0 and table.high[0] > 1
    judge, _ = at_address(knows_the_labels)
    table = ftnb.compare([tiny, classifier], new_rows, judge=judge)
    assert table.model[0] == "run" and table.score[0] > 0.5 == table.score[1]
    assert table.wins[0] > 0 == table.losses[0] and table.attrs["judge_test"]["passed"]


def test_two_runs_and_a_prompted_model_in_one_line(classifier, at_address, new_rows, cli):
    _, server = at_address(lambda body: completion(json.dumps({"label": "is_a"})))
    pd.DataFrame(new_rows).to_csv("test.csv", index=False)
    models = [classifier.path, classifier.path / "adapter", f"big@{server.url}"]
    result = cli("compare", *models, "--data", "test.csv", "--prompt", "Mind the letters.", "--json")
    lines = json.loads(result.stdout)
    assert [line["score"] for line in lines] == pytest.approx([1, 1, 1 / 3]) and lines[2]["model"] == "big"
    assert all(asked(body).startswith("Mind the letters.") and "- is_c" in asked(body) for body in server.bodies)
    assert Path("comparison.html").exists()


def test_a_slip_is_found_before_any_model_is_asked(at_address, new_rows):
    model, server = at_address(always_the_first)
    slips = [([model, "./nowhere"], {}), ([model], {"metric": lambda answer, colour: 1}), ([model], {"report": "."})]
    for models, options in slips:
        with pytest.raises(ftnb.InputError):
            ftnb.compare(models, new_rows, **options)
    assert not server.bodies


def test_a_model_that_always_gives_the_commonest_label_wins_no_comparison(classifier, at_address):
    collapsed, _ = at_address(lambda body: completion(json.dumps({"label": "is_a"})))
    rows = [{"text": "b" * (8 + n), "category": "is_a" if n % 10 else "is_c"} for n in range(30)]
    verdict = ftnb.compare([collapsed, classifier], rows).attrs["verdict"]
    assert "scores 90%" in verdict and "no better than the commonest label" in verdict


def test_an_export_without_its_run_may_be_scored_on_rows_that_it_knows(classifier, tickets):
    merged = classifier.export("merged", "merged", check=False)
    assert "which rows it trained on" in ftnb.compare([merged], tickets("abc", 2)).attrs["notes"][0]
