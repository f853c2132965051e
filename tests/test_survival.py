"""Whatever stops a run, the same call carries on to the weights of an unbroken one."""

import gc
import json
import os
import pickle
import re
import shutil
import signal
import weakref
from operator import itemgetter
from pathlib import Path

import pytest
import torch
from processes import python
from safetensors.torch import load_file
from transformers import PreTrainedModel

import ftnb
from ftnb.hardware._machine import Hardware
from ftnb.models._tiny import tiny_model, tiny_tokenizer
from ftnb.run._folder import RunFolder
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._memory_settings import MemorySettings
from ftnb.training._optimizer import LossScale
from ftnb.training._step import TrainStep

STEPS = 12


@pytest.fixture(scope="module")
def train(tiny, sums):
    def call(output="run", **changes):
        settings = {"model": tiny, "data": sums, "model.precision": "fp32", "data.eval_size": 4, "run.output": output}
        settings |= {"train.batch_size": 4, "train.steps": STEPS, "train.lr": 3e-3, "run.save_every": 3}
        return ftnb.train(**settings | changes)

    return call


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    """The run that nothing stopped."""
    folder = tmp_path_factory.mktemp("unbroken")
    return train(folder / "run", **{"data.cache_dir": folder / "cache", "run.report_time": 0})


def at(step, action):
    return {"listeners": [lambda event: (event["event"], event.get("step")) == ("step", step) and action()]}


def stop_at(step, output="run"):
    return at(step, RunFolder(output).request_stop)


def weights(run):
    return next(run.result.glob("*.safetensors")).read_bytes()


def losses(run, kind="step"):
    return [event["loss"] for event in run.metrics(kind)]


def notices(run):
    return " ".join(event["text"] for event in run.metrics("notice"))


@pytest.mark.extended
def test_sigkill_at_random_moments_and_inside_saves():
    script = Path(__file__).parents[1] / "benchmarks" / "kills.py"
    done = python(script, "--kills", 8)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = re.findall(r"2 kills, (\d) inside a save; (\d+) of \2 runs identical", done.stdout)
    assert len(lines) == 4
    assert sum(int(inside) for inside, _ in lines) > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.extended_except_first
def test_a_signal_pauses_in_the_second_epoch(train, number):
    noisy = {"lora.dropout": 0.2}
    paused = train(**noisy, **at(7, lambda: os.kill(os.getpid(), number)))
    assert (paused.status, len(paused.metrics()), paused.result) == ("paused", 7, None)
    assert weights(train(**noisy)) == weights(train("unbroken", **noisy))


def test_every_launch_gets_further_however_short_its_time(train, unbroken):
    for step in (1, 2):
        run = train(**{"run.time_limit": "0.001s"})
        assert (run.status, run.metrics()[-1]["step"]) == ("paused", step)
    assert weights(train()) == weights(unbroken)


def test_the_loss_scale_is_restored(train, unbroken, monkeypatch):
    monkeypatch.setattr(LossScale.__init__, "__defaults__", (2.0**30, 0))
    half = {"model.precision": "fp16"}
    train(**half, **stop_at(2))
    run = train(**half, **stop_at(3))
    saved = json.loads((run.path / "checkpoints/step-3/training/state.json").read_text())["loss_scale"]
    assert (saved["value"] < 2**30, saved["calm_steps"] > 1) == (True, True)
    assert losses(run) == pytest.approx(losses(unbroken)[:3], abs=0.01)  # the step that overflowed was learned


def test_a_damaged_checkpoint_and_a_torn_log(train, unbroken, capsys):
    """test_run_resume.py has the other kinds of damage."""
    paused = train(**stop_at(7))
    saved = paused.path / "checkpoints/step-7/adapter_model.safetensors"
    saved.write_bytes(saved.read_bytes()[:-4096] + bytes(4096))  # it still loads
    with (paused.path / "metrics.jsonl").open("a") as log:
        log.write('{"event": "step", "st')
    run = train()
    assert re.search("Skipped the damaged checkpoint .*step-7", "".join(capsys.readouterr()))
    assert (weights(run), losses(run)) == (weights(unbroken), losses(unbroken))
    assert all(json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.extended_except_first
def test_resuming_elsewhere_with_another_fit_unpickles_nothing(train, method, monkeypatch):
    source = train("earlier", method=method, **stop_at(5, "earlier")).path
    for module, name in [(torch, "load"), (pickle, "load"), (pickle, "loads")]:
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
    run = train(method=method, fit={"micro_tokens": 1, "recompute": "all"}, **{"run.resume_from": source})
    assert run.metrics("start")[-1]["step"] == 5
    assert losses(run) == pytest.approx(losses(train("unbroken", method=method)), rel=1e-4)


def test_a_finished_run_returns_at_once_and_more_steps_extend_it(train, monkeypatch):
    steady = {"train.schedule": "constant", "train.warmup": 0}
    train(**steady)
    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("loaded the model"))
        assert train(**steady).status == "finished"
    longer = steady | {"train.steps": STEPS + 4}
    assert weights(train(**longer)) == weights(train("unbroken", **longer))


def test_a_lost_result_is_published_again(train):
    before = weights(run := train())
    shutil.rmtree(run.result)
    assert weights(train()) == before


def test_changed_learning_is_refused_and_nothing_is_lost(train, unbroken, sums):
    train(**stop_at(4))
    Path("reordered.jsonl").write_text("".join(reversed(Path(sums).read_text().splitlines(keepends=True))))
    with pytest.raises(ftnb.InputError, match=r"train.lr was 0.003 and is now 0.001"):
        train(**{"train.lr": 1e-3})
    with pytest.raises(ftnb.InputError, match="the data has changed"):
        train(data="reordered.jsonl")
    assert weights(train()) == weights(unbroken)


def test_a_resume_keeps_the_quantisation_and_announces_another_precision(train):
    train(**{"model.quant": "4bit"}, **stop_at(4))
    run = train(**{"model.precision": "bf16"})
    assert (run.config.model.quant, run.config.model.precision) == ("4bit", "bf16")
    assert "was in fp32 and carries on in bf16" in notices(run)


def test_stopping_early_with_the_best_checkpoint(train):
    Path("other.jsonl").write_text(json.dumps({"prompt": "What is 1?", "response": "It is QQQQQQ"}))
    watch = {"data.eval_path": "other.jsonl", "data.eval_size": None, "run.eval_every": 1, "run.keep": 1}
    run = train(method="full", **watch, **{"run.keep_best": True, "run.patience": 3, "train.steps": 200})
    best = min(run.metrics("eval")[1:], key=lambda event: event["loss"])["step"]
    assert (run.status, run.metrics()[-1]["step"]) == ("finished", best + 3)
    assert {path.name for path in (run.path / "checkpoints").iterdir()} == {f"step-{best}", f"step-{best + 3}"}
    assert weights(run) == (run.path / f"checkpoints/step-{best}/model.safetensors").read_bytes()


def failing_when(monkeypatch, condition, where="forward", error=None):
    """Makes a micro-batch raise `error`, by default out of memory, when `condition(model, tokens, recompute)` holds."""
    forward = LogProbModel.forward

    def fail(*_):
        raise error or torch.OutOfMemoryError("CUDA out of memory")

    def patched(model, batch, weights=None, temperature=1, memory=MemorySettings(1, 0)):  # noqa: B008
        scores, is_real = forward(model, batch, weights, temperature, memory), not torch._guards.detect_fake_mode()
        if model.training and is_real and condition(model, batch.inputs["input_ids"].numel(), memory.recompute):
            if where == "forward":
                fail()
            # Some gradients are in place by the time that this one is reached.
            first = next(parameter for parameter in model.parameters() if parameter.requires_grad)
            hook = first.register_hook(lambda _: (hook.remove(), fail()))
        return scores

    monkeypatch.setattr(LogProbModel, "forward", patched)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.extended_except_first
def test_running_out_of_memory_leaves_the_losses_as_they_were(train, monkeypatch, where):
    roomy, steps = {"fit.micro_tokens": 4096, "fit.recompute": 0}, []
    unbroken = train("unbroken", **roomy)
    failing_when(monkeypatch, lambda _, tokens, recompute: steps and (tokens > 100 or recompute < 1), where)
    run = train(**roomy, **at(3, lambda: steps.append(3)))
    assert losses(run) == pytest.approx(losses(unbroken), rel=1e-4)
    assert 2 <= notices(run).count("Out of memory") <= 4  # the tighter setting was kept


def test_a_retried_step_draws_the_same_dropout(train, monkeypatch):
    alone, calls = {"fit.micro_tokens": 1, "fit.recompute": 0, "lora.dropout": 0.3}, []
    unbroken = train("unbroken", **alone)
    failing_when(monkeypatch, lambda *_: calls.append(1) or len(calls) == 15, "backward")
    run = train(**alone)
    assert ("Out of memory" in notices(run), weights(run)) == (True, weights(unbroken))


def test_an_example_that_cannot_fit_is_named_and_the_work_is_saved(train, monkeypatch):
    rows = [{"prompt": "Hi", "response": "x" * (500 if line == 10 else line)} for line in range(1, 17)]
    ordered = {"data": rows, "data.shuffle": False, "data.eval_size": 0}
    with monkeypatch.context() as patch, pytest.raises(ftnb.InputError, match=r"10, of 5\d\d tokens.*data.max_length"):
        failing_when(patch, lambda _, tokens, __: tokens > 400)
        train(**ordered)
    assert ftnb.Run("run").status == "failed"
    assert train(**ordered).metrics("start")[-1]["step"] == 2


@pytest.fixture
def loud():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    for part in (model, tiny_tokenizer()):
        part.save_pretrained("loud")
    return "loud"


@pytest.mark.extended
def test_a_run_that_overflows_is_planned_again(train, loud, monkeypatch):
    rows = [{"prompt": f"{n}", "response": "la" * 200} for n in range(8)]
    settings = {"model": loud, "data": rows, "data.eval_size": 0, "train.batch_size": 8, "train.steps": 1}
    half = ftnb.plan(**settings, **{"model.precision": "fp16"})
    snug = Hardware(ram=round(2.001 * (half.peak_gib + half.margin_gib) * 2**30))  # on a CPU, speed may use half
    monkeypatch.setattr("ftnb.launch._launch.detect", lambda: snug)
    (found,), (told,) = (
        train(f"run-{scaled}", **settings, **{"model.precision": "fp16", "model.scaled_fp16": scaled}).metrics("start")
        for scaled in (False, True)
    )
    dials = itemgetter("micro_tokens", "recompute")
    assert dials(found) == dials(told) != dials(half.fit)


@pytest.mark.extended
def test_activations_beyond_fp16_are_scaled_from_then_on(train, loud):
    half = {"model": loud, "model.precision": "fp16"}
    train(**half, **stop_at(2))
    run = train(**half)
    assert (run.config.model.precision, notices(run).count("overflow fp16")) == ("fp16", 1)
    assert losses(run) == losses(train("told", **half, **{"model.scaled_fp16": True}))
    assert losses(run) == pytest.approx(losses(train("wide", model=loud)), rel=0.01)


def test_weights_beyond_fp16_are_computed_in_fp32(train):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    for part in (model, tiny_tokenizer()):
        part.save_pretrained("louder")
    run = train(model="louder", **{"model.precision": "fp16"})
    assert run.config.model.precision == "fp32" and losses(run) == losses(train("wide", model="louder"))


def poisoning(monkeypatch, steps):
    step = TrainStep.__call__

    def patched(train_step, groups, state, *others):
        layer = train_step.policy.model.layers[0]
        with layer.register_forward_hook(lambda _, __, out: out * torch.nan if state.done + 1 in steps else out):
            return step(train_step, groups, state, *others)

    monkeypatch.setattr(TrainStep, "__call__", patched)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_bad_step_is_logged_as_it_was_and_not_learned(train, monkeypatch, precision):
    poisoning(monkeypatch, {5})
    run = train(**{"model.precision": precision})
    assert [event["step"] for event in run.metrics() if event["loss"] is None] == [5]
    assert "Step 5 had a loss or gradient that isn't finite" in notices(run)
    assert all(tensor.isfinite().all() for tensor in load_file(run.result / "adapter_model.safetensors").values())


def test_a_step_that_overflows_even_scaled_fp16_is_done_in_fp32(train, unbroken, monkeypatch):
    overflowing = {5}
    poisoning(monkeypatch, overflowing)
    cured = [lambda event: event.get("precision") == "fp32" and overflowing.clear()]
    run = train(listeners=cured, **{"model.precision": "fp16", "run.start_over": True})
    assert [(start["step"], start["precision"]) for start in run.metrics("start")] == [
        (0, "fp16"),
        (4, "fp16"),
        (4, "fp32"),
    ]
    assert losses(run) == pytest.approx(losses(unbroken), rel=0.01)
    assert "At step 5 this model's activations overflow" in notices(run)
    assert (run.status, run.config.model.precision) == ("finished", "fp32")


def test_lasting_nan_stops_the_run_and_spares_the_good_weights(train, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ftnb.InputError, match=r"At step 7 .* no longer finite"):
        poisoning(patch, range(5, 100))
        train()
    assert (ftnb.Run("run").status, ftnb.Run("run").result) == ("failed", None)
    assert weights(train()) == weights(unbroken)  # the bad steps are done again, not skipped


def test_weights_that_an_update_broke_are_never_saved(train):
    with pytest.raises(ftnb.InputError, match="Nothing was saved"):
        train(method="full", **{"train.weight_decay": 1e40, "run.save_every": 1, "train.warmup": 0})
    assert not list(Path("run").glob("checkpoints/*"))


@pytest.mark.parametrize("error", [ValueError("a bug"), KeyboardInterrupt()], ids=type)
def test_the_model_is_free_while_the_error_is_still_held(train, monkeypatch, error):
    held = []
    failing_when(monkeypatch, lambda model, *_: held.extend(map(weakref.ref, model.parameters())) or True, error=error)
    gc.disable()
    try:
        with pytest.raises(type(error)) as caught:
            train()
        assert error in (caught.value, caught.value.__context__)  # an interrupt is raised again, to show as one line
        assert held
        assert not any(reference() is not None for reference in held)
    finally:
        gc.enable()
