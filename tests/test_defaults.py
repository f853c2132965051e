"""The rate, the length and the time budget are chosen once, and a run keeps them."""

import string
import time
from pathlib import Path
from random import Random

import pytest

import ftnb
from ftnb.models._tiny import save_tiny
from ftnb.training._step import TrainStep


@pytest.fixture
def prose():
    """24 rows whose answers are long, and each its own."""
    answers = ["".join(Random(row).choices(string.ascii_letters, k=20)) for row in range(24)]
    Path("prose.csv").write_text("prompt,response\n" + "".join(f"Say {n},{answers[n]}\n" for n in range(24)))
    return "prose.csv"


@pytest.fixture
def train(tiny, prose):
    def run(**changes):
        settings = {"model": {"name": tiny, "precision": "fp32"}, "data": {"path": prose, "eval_size": 0}}
        return ftnb.train(ftnb.Config(**settings, run={"report_time": 0}).replace(**changes))

    return run


def test_they_are_chosen_from_the_data_and_the_model_and_said(train, tiny, prose, capsys):
    long = train()
    assert (long.config.train.epochs, long.config.train.lr, len(long.metrics())) == (3, 1e-3, 9)
    assert "ftnb chose train.epochs=3 (9 steps: more passes" in capsys.readouterr().out
    assert ftnb.plan(model=tiny, data={"path": prose, "eval_size": 0}).steps == 9
    assert train(method="full").config.train.lr == 1e-4
    assert train(**{"data.path": str(short_rows())}).config.train.epochs == 10


def test_answers_in_a_fixed_form_get_more_steps_and_a_higher_rate(tmp_path):
    wide = save_tiny(tmp_path / "wide", hidden_size=576, num_hidden_layers=1)
    rows = [{"prompt": f"Book {n} nights", "response": f'{{"city": "Paris", "nights": {n}}}'} for n in range(300)]
    plan = ftnb.plan(model=wide, data={"path": rows, "eval_size": 0})
    assert plan.steps == 380 and "train.lr=0.001 " in " ".join(plan.notes)
    labels = [row | {"response": str(n % 2)} for n, row in enumerate(rows)]
    plan = ftnb.plan(model=wide, data={"path": labels, "eval_size": 0})
    assert plan.steps == 152 and "train.lr=0.0006 " in " ".join(plan.notes)


def test_a_rate_far_above_the_usual_is_warned_of_before_the_first_step(train, capsys):
    train(train={"lr": 0.5, "steps": 1})
    assert "Warning: train.lr is 500 times the usual rate" in capsys.readouterr().out.partition("Training ")[0]
    train(train={"lr": 2e-3, "steps": 1})
    assert "usual rate" not in capsys.readouterr().out


def short_rows():
    Path("short.csv").write_text("prompt,response\n" + "".join(f"{n},{n % 2}\n" for n in range(8)))
    return Path("short.csv")


def test_a_run_keeps_them_when_the_rule_changes(train, monkeypatch):
    paused = train(**{"run.time_limit": "0.001s"})
    monkeypatch.setattr("ftnb.launch._defaults.rate_for", lambda *_: 1e-5)
    monkeypatch.setattr("ftnb.launch._defaults.AnswerKind.epochs", lambda *_: 1)
    run = train()
    assert (run.path, run.config.train.lr, len(run.metrics())) == (paused.path, 1e-3, 9)


def test_any_rate_that_is_asked_for_is_another_run(train):
    assert len({train(train=asked).path for asked in ({}, {"lr": 2e-4}, {"lr": 3e-4})}) == 3
    assert train(train={"lr": 1e-3}).path == train().path


@pytest.mark.parametrize(("longer", "steps"), [({"steps": 11}, 11), ({"epochs": 4}, 12)])
@pytest.mark.extended_except_first
def test_either_setting_extends_a_run_whose_length_was_chosen(train, longer, steps):
    first = train()
    for _ in range(2):
        run = train(train=longer)
        assert (run.path, len(run.metrics())) == (first.path, steps)


def test_a_slip_in_the_rate_is_refused(train, tiny):
    with pytest.raises(ftnb.InputError, match="Did you mean 2e-4"):
        train(train={"lr": 2e4})
    with pytest.raises(ftnb.InputError, match="Did you mean"):
        ftnb.plan(model=tiny, train={"lr": 5})
    assert not Path("runs").exists()


@pytest.fixture
def minute_steps(monkeypatch):
    """By the clock that ftnb reads, each step takes a minute. Gives the minutes that have passed."""
    minutes, real = [0], time.monotonic

    def slow(method):
        def timed(*arguments):
            minutes[0] += 1
            return method(*arguments)

        return timed

    monkeypatch.setattr(time, "monotonic", lambda: real() + 60 * minutes[0])
    for name in ("__call__", "dry_run"):
        monkeypatch.setattr(TrainStep, name, slow(getattr(TrainStep, name)))
    return minutes


def test_a_budget_gives_a_finished_run_with_its_whole_schedule(train, minute_steps):
    settings = {"train": {"budget": "30m", "epochs": 50}, "run.save_every": 0}
    run = train(**settings)
    steps = run.metrics()
    assert run.status == "finished" and 20 < minute_steps[0] <= 30
    assert len(steps) == run.config.train.steps and steps[-1]["lr"] < 0.02 * run.config.train.lr
    told = train(train={"steps": len(steps)}, **{"run.output": "told", "run.save_every": 0})
    assert [step["loss"] for step in told.metrics()] == [step["loss"] for step in steps]
    assert (train(**settings).path, len(run.metrics())) == (run.path, len(steps))


def test_a_budgets_steps_are_settled_once(train, minute_steps):
    settings = {"train": {"budget": "20m", "epochs": 50}, "run.save_every": 0}
    planned = train(**settings, **{"run.time_limit": "1s"}).config.train.steps
    before, run = minute_steps[0], train(**settings)
    assert (len(run.metrics()), minute_steps[0] - before) == (planned, planned - 1)


def test_a_budget_that_is_given_to_a_paused_run_shortens_it(train, minute_steps):
    paused = train(train={"epochs": 50}, **{"run.time_limit": "3m", "run.save_every": 0})
    done = len(paused.metrics())
    minute_steps[0] = 0
    for _ in range(2):
        run = train(train={"epochs": 50, "budget": "20m"}, **{"run.save_every": 0})
        assert (run.path, run.status) == (paused.path, "finished") and minute_steps[0] <= 20
    assert [step["step"] for step in run.metrics()] == list(range(1, run.config.train.steps + 1))
    assert 0 < done < run.config.train.steps < 150


def test_a_budget_never_lengthens_a_run_and_may_be_too_small(train, minute_steps):
    assert len(train(train={"budget": "10h"}).metrics()) == 9
    with pytest.raises(ftnb.InputError, match="leaves no time for a step"):
        train(train={"budget": "2m"}, **{"run.output": "hurried"})


@pytest.mark.parametrize("more", [{"epochs": 60}, {"budget": "21m"}], ids=str)
@pytest.mark.extended_except_first
def test_an_extension_gets_its_budget_again(train, minute_steps, more):
    first = train(train={"budget": "20m", "epochs": 50}, **{"run.save_every": 0})
    done, minute_steps[0] = len(first.metrics()), 0
    for _ in range(2):
        run = train(train={"budget": "20m", "epochs": 50} | more, **{"run.save_every": 0})
        assert (run.path, run.status) == (first.path, "finished") and len(run.metrics()) > done
        assert minute_steps[0] <= 21
