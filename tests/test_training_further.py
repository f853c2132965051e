"""A run, or any peft adapter, as the model."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from stock import stirred, stock_step
from transformers import AutoModelForCausalLM

import ftnb
from ftnb.run._folder import RunFolder
from ftnb.run_data._kept import own_held_out, training_of


def right(run, rows):
    table = run.predict(rows)
    return (table.prediction == table.category).mean()


def stock_loss(tiny, adapter, run):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), adapter, is_trainable=True).eval()
    return stock_step(model, [group.sequences[0] for group in own_held_out(RunFolder(run.path), 0).groups["sft"]])[0]


@pytest.mark.extended
def test_earlier_rows_are_replayed_so_that_they_are_not_forgotten(classifier, tickets, tiny, capsys):
    model = {"name": classifier.path, "precision": "fp32"}  # as stock's loss is
    settings = {"model": model, "data": {"path": tickets("xy", 20), "eval_size": 4}}
    run = ftnb.train(**settings, run={"report_time": "1m"})
    assert "Mixing in 96 rows of the earlier run" in capsys.readouterr().out
    assert right(run, tickets("abcxy")) == 1 and "Accuracy, earlier rows" in (run.path / "report.html").read_text()
    assert stock_loss(tiny, run.result, run) == pytest.approx(run.metrics("eval")[-1]["loss"], abs=1e-4)

    forgetful = ftnb.train(**settings, **{"data.replay": 0}, run={"report_time": 0})
    found = forgetful.evaluate()
    assert any(text.startswith("Forgetting") for text in found["warnings"])
    assert found["earlier"]["measures"][0]["name"] == "Accuracy"
    third = ftnb.train(model=run.path, data=tickets("z"), train={"steps": 1}, run={"report_time": 0})
    assert third.metrics("start")[0]["examples"] - len(tickets("z")) in range(96 + 34, 96 + 37)


def test_it_resumes_on_the_same_rows_without_the_cache(classifier, tickets):
    settings = {"model": classifier.result, "data": tickets("x"), "train": {"steps": 3}, "run.report_time": 0}
    whole = ftnb.train(**settings, **{"run.output": "whole"})
    paused = ftnb.train(**settings, **{"run.time_limit": "0.001s"})
    shutil.rmtree("ftnb-cache")
    run = ftnb.train(**settings)
    assert (run.path, run.metrics("start")[-1]["step"]) == (paused.path, 1)
    assert [step["loss"] for step in run.metrics()] == [step["loss"] for step in whole.metrics()]


def test_a_corrected_row_is_not_replayed_with_its_old_answer(classifier, tickets, capsys):
    corrected = [row | {"category": "is_other"} for row in tickets("a", 40)]
    audit = ftnb.check(model=classifier.path, data=corrected)
    run = ftnb.train(model=classifier.path, data={"path": corrected, "eval_size": 0}, run={"report_time": 0})
    assert set(run.predict(tickets("a")).prediction) == {"is_other"} and audit.rows == 40


@pytest.mark.parametrize(
    "lora",
    [{"target_modules": ["q_proj", "down_proj"], "use_dora": True}, {"target_modules": r".*layers\.1.*(k|up)_proj"}],
)
@pytest.mark.extended_except_first
def test_any_peft_adapter_is_trained_further(tiny, sums, lora, capsys):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=7, **lora)
    stirred(get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config)).save_pretrained("theirs")
    run = ftnb.train(model={"name": "theirs", "precision": "fp32"}, data=sums, run={"report_time": 0})
    before, *_, after = (event["loss"] for event in run.metrics("eval"))
    assert "may be forgotten" in capsys.readouterr().out and after < before
    assert [stock_loss(tiny, each, run) for each in ("theirs", run.result)] == pytest.approx([before, after], abs=1e-4)


def test_a_run_of_every_weight_is_trained_further(tiny, sums):
    settings = {"data": sums, "train": {"steps": 2, "lr": 1e-3}, "run": {"report_time": 0}, "model.precision": "fp32"}
    first = ftnb.train(model=tiny, method="full", **settings)
    second = ftnb.train(model=first.path, **settings)
    other = ftnb.train(model=first.path, **settings | {"data": [{"prompt": "Hi", "response": "Ho"}]})
    assert other.metrics("start")[0]["examples"] == first.metrics("start")[0]["examples"] + 1
    assert second.metrics("eval")[0]["loss"] == pytest.approx(first.metrics("eval")[-1]["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [(IA3Config(), "IA3 adapter"), (LoraConfig(modules_to_save=["norm"]), "modules_to_save")],
    ids=["ia3", "modules_to_save"],
)
def test_an_adapter_that_cant_be_is_refused_with_a_way_on(tiny, sums, config, message):
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained("theirs")
    with pytest.raises(ftnb.InputError, match=f"{message}.*Merge it"):
        ftnb.train(model="theirs", data=sums)
    assert not Path("runs").exists()


def test_on_a_file_that_has_grown_nothing_that_was_trained_on_is_scored(tiny):
    rows = [{"prompt": f"{n}?", "response": f"{n}!"} for n in range(120)]
    settings = {"train.steps": 1, "run.report_time": 0, "data.eval_size": 0.25, "data.replay": 5}
    first = ftnb.train(model=tiny, **settings | {"data.path": rows[:60]})
    second = ftnb.train(model=first.path, **settings | {"data.path": rows, "train.seed": 1})
    then, now = ({case.wanted for case in own_held_out(RunFolder(run.path), 99).cases} for run in (first, second))
    assert now and now <= then | {row["response"] for row in rows[60:]}
    assert {case.wanted for case in training_of(RunFolder(second.path)).earlier} == then & now


def test_a_paused_run_resumes_after_the_run_that_it_started_from_was_extended(tiny, sums):
    settings = {"data": sums, "run.report_time": 0}
    ftnb.train(model=tiny, **settings, **{"train.steps": 1, "run.output": "first"})
    ftnb.train(model="first", **settings, **{"train.steps": 2, "run.output": "second", "run.time_limit": "0.001s"})
    ftnb.train(model=tiny, **settings, **{"train.steps": 2, "run.output": "first"})
    run = ftnb.train(model="first", **settings, **{"train.steps": 2, "run.output": "second"})
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 1)
