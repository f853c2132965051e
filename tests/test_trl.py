"""DPO, KTO and GRPO: equal to TRL set up by hand, and as safe as any other run."""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ftnb
from ftnb import InputError
from ftnb.hardware._machine import GIB, Gpu, Hardware
from ftnb.models._tiny import save_tiny, tiny_model


def says(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {
        "prompt": says("user", f"Knock {n}{'!' * (n % 5)}"),
        "chosen": says("assistant", f"Who's there{'?' * (n % 3)}"),
        "rejected": says("assistant", f"Go away {n}"),
    }
    for n in range(12)
]
RATED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if n % 2 else "rejected"], "label": bool(n % 2)}
    for n, pair in enumerate(PAIRS)
]
PROMPTS = [{"prompt": f"Say {n}", "level": n} for n in range(9)]
CHATS = [{"messages": pair["prompt"] + pair["chosen"]} for pair in PAIRS]
T4S = Hardware((Gpu("Tesla T4", (7, 5), 15 * GIB),) * 2)
ROWS = {"sft": CHATS, "dpo": PAIRS, "kto": RATED, "grpo": PROMPTS}


def letters(completions):
    return [sum(map(str.islower, text)) / 6 for text in completions]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # or TRL's own trainers report to the hub


@pytest.fixture(autouse=True)
def _no_report(request, monkeypatch):
    if "shared" not in request.fixturenames:  # its plots take longer than these runs
        monkeypatch.setattr("ftnb.results._finish._report", lambda *_: None)


@pytest.fixture
def config(tiny, tmp_path):
    def make(objective, rows=None, **changes):
        path = tmp_path / f"{objective}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows or ROWS[objective]))
        sampling = {"rewards": letters, "generations": 4, "max_new_tokens": 6} if objective == "grpo" else {}
        return ftnb.Config(
            objective=objective,
            model={"name": tiny, "precision": "fp32", "quant": "none"},
            data={"path": path, "eval_size": 0},
            train={"batch_size": 4, "steps": 5, "lr": 2e-3, "warmup": 0},
            run={"output": "run", "report_time": 0},
            fit={"recompute": 0},
            preference=sampling,
        ).replace(**changes)

    return make


@pytest.fixture(scope="module")
def tuned(tiny, sums, tmp_path_factory):
    """A finished supervised run."""
    folder = tmp_path_factory.mktemp("tuned")
    data, model = {"path": sums, "cache_dir": folder / "cache"}, {"name": tiny, "precision": "fp32"}
    return ftnb.train(
        model=model, data=data, lora={"r": 4}, train={"lr": 1e-2}, run={"output": folder / "run", "report_time": 0}
    )


def losses(run):
    return [step["loss"] for step in run.metrics()]


def assert_same_adapter(one, other, tolerance=0.0):
    first, second = (load_file(run.result / "adapter_model.safetensors") for run in (one, other))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def by_hand(objective, tiny, adapter=None, micro=4, **arguments):
    base = AutoModelForCausalLM.from_pretrained(tiny)
    torch.manual_seed(42)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else get_peft_model(base, lora)
    batches = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": 4 // micro, "max_steps": 5}
    rest = {"learning_rate": 2e-3, "lr_scheduler_type": "cosine", "bf16": False, "use_cpu": True, "logging_steps": 1}
    args = getattr(trl, f"{objective.upper()}Config")("by-hand", **batches, **rest, save_strategy="no", **arguments)
    rows, tokenizer = Dataset.from_list(ROWS[objective]), AutoTokenizer.from_pretrained(tiny)
    trainer = getattr(trl, f"{objective.upper()}Trainer")(
        model, args=args, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize(
    ("objective", "ours", "theirs"),
    [
        ("dpo", {}, {}),
        (
            "dpo",
            {"preference": {"beta": 0.3, "loss": "ipo"}, "fit": {"micro_tokens": 1, "recompute": "all"}},
            {"beta": 0.3, "loss_type": "ipo"},
        ),
        ("kto", {}, {}),
        (
            "kto",
            {"preference": {"bad_weight": 1.5}, "fit": {"micro_tokens": 1}, "train": {"warmup": 2}},
            {"undesirable_weight": 1.5, "micro": 2, "warmup_steps": 2},
        ),
    ],
)
def test_losses_equal_those_of_trl_set_up_by_hand(config, tiny, objective, ours, theirs):
    found = losses(ftnb.train(config(objective, **ours)))
    assert found == pytest.approx(by_hand(objective, tiny, **theirs), abs=1e-4)
    assert abs(found[-1] - found[0]) > 0.02


def test_an_earlier_adapter_is_the_start_and_the_reference(config, tiny, tuned):
    run = ftnb.train(config("dpo", model={"name": None}, preference={"start_from": tuned.path}))
    assert losses(run)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses(run) == pytest.approx(by_hand("dpo", tiny, tuned.result), abs=1e-4)
    assert not [path for path in run.result.iterdir() if path.is_dir()]
    assert (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), run.result).peft_config["default"].r == 4
    )
    assert isinstance(run.chat("Knock", max_new_tokens=4), str)

    with pytest.raises(InputError, match="another reference"):
        ftnb.train(config("dpo", lora={"r": 4}))
    with pytest.raises(InputError, match="another model"):
        ftnb.train(config("dpo", model=save_tiny("other", "qwen3"), preference={"start_from": tuned.result}))
    with pytest.raises(InputError, match="holds the adapter"):
        ftnb.train(config("dpo", preference={"start_from": tuned.path}, run={"output": tuned.path, "start_over": True}))


def test_qlora_in_bf16_keeps_one_model_and_an_fp32_adapter(config, tuned):
    settings = config("dpo", model={"quant": "4bit", "precision": "bf16"}, preference={"start_from": tuned.path})
    trainer = ftnb.trl_trainer(settings, train={"steps": 2}, run={"log_every": 1})
    assert trainer.ref_model is None
    assert trainer.model.is_loaded_in_4bit
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}
    trainer.train()
    first, second = (log["loss"] for log in trainer.state.log_history if "loss" in log)
    assert first == pytest.approx(math.log(2), abs=1e-6)
    assert second < first


def test_tokens_that_a_template_adds_are_trained_and_the_reference_keeps_its_own(config):
    Path("marks.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    first = ftnb.train(config("sft", data={"template": "marks.jinja"}, run={"output": "first"}))
    run = ftnb.train(config("dpo", preference={"start_from": first.path}))
    assert losses(run)[0] == pytest.approx(math.log(2), abs=1e-6)
    before, after = (load_file(one.result / "adapter_model.safetensors") for one in (first, run))
    assert before.keys() == after.keys()
    assert [name for name in before if "lm_head" in name]
    assert not [name for name in before if before[name].equal(after[name])]


def test_grpo_raises_a_reward(config):
    run = ftnb.train(config("grpo", train={"steps": 20, "lr": 1e-2, "batch_size": 2}, preference={"generations": 8}))
    rewards = [step["reward"] for step in run.metrics()]
    assert sum(rewards[-5:]) > 2 * sum(rewards[:5])


def test_rewards_get_the_columns_and_the_form_that_the_file_has(config):
    seen = {}

    def spy(completions, **rest):
        seen.update(rest, completions=completions)
        return [0.5] * len(completions)

    async def remote(completions):
        return [1] * len(completions)

    rows = [chat | {"extra": {"a": 1} if n else "007"} for n, chat in enumerate(CHATS)]
    rewards = {"rewards": [spy, remote, "exact_match", "valid_json"], "reward_weights": [2, 3, 1, 1], "generations": 2}
    run = ftnb.train(config("grpo", rows, preference=rewards, data={"shuffle": False}, train={"steps": 1}))
    assert seen["extra"][::2] == ["007", *[{"a": 1}] * 3]
    assert (seen["prompts"][0], seen["reference"][0]) == (PAIRS[0]["prompt"], "Who's there")
    assert seen["completions"][0][0]["role"] == "assistant"
    assert [run.metrics()[0][key] for key in ("reward", "reward_spy", "reward_exact_match")] == [4, 0.5, 0]


def test_rewards_of_one_name_are_logged_apart_and_the_models_own_stop_tokens_are_kept(config):
    settings = Path(save_tiny("stops"), "generation_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token_id": [77, 78]}))
    rewards = [lambda completions: [1] * len(completions), lambda completions: [3] * len(completions)]
    run = ftnb.train(config("grpo", model={"name": "stops"}, preference={"rewards": rewards}, train={"steps": 1}))
    assert [run.metrics()[0][f"reward_<lambda>_{n}"] for n in (1, 2)] == [1, 3]
    assert {77, 78} < set(json.loads((run.result / "generation_config.json").read_text())["eos_token_id"])


def test_another_reward_or_label_is_another_run(config):
    def folder(objective, rows=None, **changes):
        return ftnb.trl_trainer(config(objective, rows, run={"output": None}, **changes)).args.output_dir

    def constant(value):
        return {"rewards": lambda completions: [value] * len(completions)}

    assert folder("grpo", preference=constant(1)) == folder("grpo", preference=constant(1))
    assert folder("grpo", preference=constant(1)) != folder("grpo", preference=constant(2))
    assert folder("kto") != folder("kto", [RATED[0] | {"label": True}, *RATED[1:]])


def test_a_reward_that_fails_is_named_and_the_work_is_kept(config):
    def flaky(completions, trainer_state):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    with pytest.raises(InputError, match=r"flaky raised ZeroDivisionError.*test_trl.py, line"):
        ftnb.train(config("grpo", preference={"rewards": flaky}))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("dpo", {"data": {"eval_size": 2}}),
        ("kto", {"train": {"optimizer": "adamw_8bit"}, "model": {"quant": "4bit"}}),
        ("grpo", {"preference": {"beta": 0.1}, "data": {"eval_size": 1}}),
    ],
)
def test_a_time_limit_pauses_and_a_resume_gives_the_same_adapter(config, objective, changes):
    settings = config(objective, **changes)
    whole = ftnb.train(settings, run={"output": "whole"})
    for step in range(1, 4):  # through the middle and the end of an epoch
        run = ftnb.train(settings, run={"time_limit": "0.001s"})
        assert (run.status, run.metrics()[-1]["step"]) == ("paused", step)
    run = ftnb.train(settings)
    assert (run.status, losses(run)) == ("finished", losses(whole))
    assert_same_adapter(run, whole)
    assert [event["step"] for event in run.metrics("eval")] == ([] if objective == "kto" else [0, 5])
    state = {path.name for path in Path("run/checkpoints/step-5/training").iterdir()}
    assert state == {"optimizer-0.safetensors", "state.json"}


def test_fp16_skips_what_overflows_and_a_resume_keeps_the_loss_scale(config, monkeypatch):
    from trl.kernels import chunked_logprob

    from ftnb.api import _trl_job

    def as_on_a_t4(settings, hardware, *given, real=_trl_job.trl_arguments, **changes):
        return real(settings, T4S, *given, **changes, dataloader_pin_memory=False)

    def with_a_scaler(*given, real=_trl_job.make_trainer):  # accelerate makes one only on a GPU
        trainer = real(*given)
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu")
        return trainer

    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", False)  # to have it put back
    monkeypatch.setattr(_trl_job, "trl_arguments", as_on_a_t4)
    monkeypatch.setattr(_trl_job, "make_trainer", with_a_scaler)
    monkeypatch.setattr("ftnb.trainers._bridge.LossScale.__init__.__defaults__", (2.0**20, 0))
    settings = config("dpo", model={"precision": "fp16"}, train={"steps": 8})
    whole = ftnb.train(settings, run={"output": "whole"})
    assert whole.metrics()[0]["grad_norm"] is None
    assert losses(whole)[-1] < 0.6
    ftnb.train(settings, run={"time_limit": "0.001s"})
    assert_same_adapter(ftnb.train(settings), whole)


KILLED_WHILE_SAVING = """
import os, signal, ftnb
from ftnb.data._chat import ChatFormatter
saves = iter([ChatFormatter.save, lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
ChatFormatter.save = lambda *given: next(saves)(*given)
ftnb.train("run.yaml")
"""


def test_a_run_killed_during_a_save_resumes_against_the_same_reference(config, tuned):
    settings = config("dpo", preference={"start_from": tuned.path}, run={"save_every": 2})
    Path("run.yaml").write_text(settings.to_yaml())
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING], capture_output=True, text=True, timeout=300)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (ftnb.Run("run").status, ftnb.Run("run").metrics()[-1]["step"]) == ("died", 4)
    run = ftnb.train("run.yaml")
    assert [start["step"] for start in run.metrics("start")] == [0, 2]
    assert_same_adapter(run, ftnb.train(settings, run={"output": "whole"}))


def test_patience_stops_and_the_best_step_is_the_result(config):
    opposite = [{"prompt": f"{p['prompt']}!", "chosen": p["rejected"], "rejected": p["chosen"]} for p in PAIRS[:3]]
    run = ftnb.train(
        config("dpo", run={"eval_every": 1, "patience": 2, "keep_best": True}),
        data={"eval_path": opposite, "eval_size": None},
    )
    assert (run.status, len(run.metrics()), run.metrics("eval")[-1]["preference_accuracy"]) == ("finished", 3, 0)
    weights = "adapter_model.safetensors"
    assert (run.result / weights).read_bytes() == (run.path / "checkpoints/step-1" / weights).read_bytes()


def test_broken_weights_are_never_saved(config):
    with pytest.raises(InputError, match=r"no longer finite. Nothing was saved"):
        ftnb.train(config("dpo", train={"lr": 1e37}, run={"save_every": 1}))
    assert not list(Path("run").glob("checkpoints/*"))


def test_grpo_never_samples_from_nan_which_cuda_would_not_survive(config, monkeypatch):
    sample = torch.multinomial
    monkeypatch.setattr(
        torch, "multinomial", lambda odds, **more: sample(odds, **more) if odds.isfinite().all() else pytest.fail("NaN")
    )
    with pytest.raises(InputError, match="no longer finite"):
        ftnb.train(config("grpo", train={"lr": 1e37}))


def test_one_bad_step_is_skipped_and_running_out_of_memory_keeps_the_work(config, monkeypatch):
    real = trl.DPOTrainer.compute_loss

    def faulty(self, *given, **options):
        if self.state.global_step == 3:
            raise torch.OutOfMemoryError
        return real(self, *given, **options) * (math.nan if self.state.global_step == 1 else 1)

    with monkeypatch.context() as patch:
        patch.setattr(trl.DPOTrainer, "compute_loss", faulty)
        with pytest.raises(InputError, match=r"fit.micro_tokens=1"):
            ftnb.train(config("dpo"))
    run = ftnb.train(config("dpo", fit={"micro_tokens": 1}))
    assert [loss is None for loss in losses(run)] == [False, True, False, False, False]
    assert run.metrics("start")[-1]["step"] == 3


def test_two_devices_learn_what_one_does(config, tuned):
    settings = config("dpo", preference={"start_from": tuned.path}, data={"eval_size": 4}, fit={"recompute": "all"})
    one = ftnb.train(settings, run={"output": "one"})
    ftnb.train(settings, run={"time_limit": "0.001s"})
    two = ftnb.train(settings, fit={"devices": 2})
    assert [start["devices"] for start in two.metrics("start")] == [1, 2]
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    assert two.metrics("eval")[-1]["margin"] == pytest.approx(one.metrics("eval")[-1]["margin"], abs=1e-3)


def test_the_command_line_finds_a_reward_in_the_current_folder_on_two_devices(config, cli):
    Path("mine.py").write_text(
        "def level(completions, level):\n    return [len(c) + n for c, n in zip(completions, level)]"
    )
    Path("run.yaml").write_text(config("grpo", train={"steps": 2}, data={"eval_size": 1}).to_yaml())
    done = cli("train", "run.yaml", "preference.rewards=mine:level,valid_json", "fit.devices=2")
    assert done.returncode == 0, done.stderr
    assert ftnb.Run("run").metrics()[-1]["reward_level"] > 0
    assert "Warning" not in done.stderr


@pytest.mark.parametrize("objective", ROWS)
def test_two_t4s_give_fp16_and_the_batch_that_was_asked_for(config, monkeypatch, objective):
    from trl.kernels import chunked_logprob

    monkeypatch.setattr("ftnb.api._trl_trainer.detect", lambda: T4S)
    monkeypatch.setattr("ftnb.api._trl_trainer.preflight", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", True)
    assert TrainingArguments(per_device_train_batch_size=4).train_batch_size == 8  # what Trainer does by itself
    trainer = ftnb.trl_trainer(config(objective, model={"precision": "auto"}, fit={"micro_tokens": 200}))
    args = trainer.args
    assert isinstance(trainer, getattr(trl, f"{objective.upper()}Trainer"))
    assert (args.fp16, args.bf16, args.n_gpu, chunked_logprob._TRITON_AVAILABLE) == (True, False, 1, False)
    assert trainer.get_total_train_batch_size(args) == (16 if objective == "grpo" else 4)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


def test_the_sft_trainer_has_the_supervised_loss_and_takes_the_monitors(config, capsys):
    settings = config("sft", data={"shuffle": False}, run={"log_every": 1})
    monitors = [ftnb.ProgressMonitor(every=1), ftnb.MemoryMonitor()]
    trainer = ftnb.trl_trainer(settings, callbacks=monitors, run={"output": "trl"})
    trainer.train()
    found, shown = [log["loss"] for log in trainer.state.log_history if "loss" in log], capsys.readouterr().out
    assert found == pytest.approx(losses(ftnb.train(settings)), abs=1e-3)
    for text in (f"loss {found[2]:.4f}", "tokens/s", "Memory at the end", "Finished at step 5"):
        assert text in shown
    assert Path("trl/checkpoint-5/adapter_model.safetensors").exists()


def test_the_monitors_work_in_a_stock_trainer(capsys):
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    args = TrainingArguments(
        "stock", max_steps=3, logging_steps=2, use_cpu=True, eval_strategy="steps", disable_tqdm=True
    )
    monitors = [ftnb.ProgressMonitor(every=1), ftnb.MemoryMonitor]
    Trainer(tiny_model(), args, train_dataset=rows, eval_dataset=rows, callbacks=monitors).train()
    shown = capsys.readouterr().out
    for text in ("step 1/3", "step 3/3", "Held out at step 2", "Memory after loading"):
        assert text in shown


@pytest.mark.parametrize(
    ("objective", "fits"),
    [(one, other) for one in ROWS for other in ROWS if one != other and (one, other) != ("grpo", "sft")],
)
def test_data_of_the_wrong_shape_is_refused_naming_the_objective_that_fits(config, objective, fits):
    rows = [{"messages": pair["prompt"]} for pair in PAIRS] if fits == "grpo" else ROWS[fits]
    with pytest.raises(InputError, match=f"(Set|suits?) objective={fits}"):
        ftnb.check(config(objective, rows))


def test_each_form_of_pair_gives_the_same_tokens(config):
    asked, good, bad = "Hi", "Hello", "Go away"
    forms = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {
            "chosen": says("user", asked) + says("assistant", good),
            "rejected": says("user", asked) + says("assistant", bad),
        },
        {
            "conversations": [{"from": "human", "value": asked}],
            "chosen": {"from": "gpt", "value": good},
            "rejected": {"from": "gpt", "value": bad},
        },
        {
            "input": {"messages": says("user", asked)},
            "preferred_output": says("assistant", good),
            "non_preferred_output": says("assistant", bad),
        },
    ]
    rows = ftnb.trl_trainer(config("dpo", forms)).train_dataset.to_list()
    assert rows == [rows[0]] * 4


def test_a_pair_that_the_limit_leaves_nothing_to_compare_is_dropped_and_counted(config):
    alike = {"prompt": "Hi", "chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"}
    settings = config("dpo", [alike, PAIRS[0] | {"prompt": "?" * 99}, *PAIRS], data={"max_length": 60})
    settings = settings.replace(data={"too_long": "truncate", "max_bad": 0.2})
    audit = ftnb.check(settings)
    assert (audit.kept, sum(audit.dropped.values()), len(ftnb.trl_trainer(settings).train_dataset)) == (12, 2, 12)


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("sft", {"preference": {"beta": 0.2}}, "no effect with objective=sft"),
        ("dpo", {"preference": {"generations": 4}}, "set objective=grpo"),
        ("dpo", {"method": "full"}, "second model"),
        ("dpo", {"fit": {"strategy": "fsdp"}}, "fit.strategy=fsdp"),
        ("dpo", {"fit": {"recompute": 1}}, "Use all or 0"),
        ("dpo", {"lora": {"dropout": 0.1}}, "lora.dropout"),
        ("dpo", {"model": {"precision": "fp16"}}, "can't scale the loss"),
        ("dpo", {"fit": {"devices": 3}}, "Set it to 6"),
        ("dpo", {"preference": {"start_from": "nowhere"}}, "nowhere does not exist"),
        ("kto", {"train": {"batch_size": 1}}, "Set it to 2"),
        ("grpo", {"run": {"patience": 2}}, "no held-out loss"),
        ("grpo", {"train": {"batch_size": 10}}, "there are 9"),
        ("grpo", {"preference": {"rewards": "exact_match"}}, "needs reference answers"),
        ("grpo", {"preference": {"rewards": "absent:reward"}}, "Can't import absent"),
        ("grpo", {"preference": {"rewards": lambda completions, solution: 0}}, "takes solution"),
        ("grpo", {"preference": {"reward_weights": [1, 2]}}, "one weight for each"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_before_the_weights(
    config, monkeypatch, objective, changes, message
):
    monkeypatch.setattr("ftnb.api._trl_job.load_model", None)
    with pytest.raises(InputError, match=message):
        ftnb.train(config(objective, **changes))


@pytest.mark.parametrize(("objective", "name"), [("dpo", "dpo_orca_openai.jsonl"), ("kto", "kto_en_messages.json")])
def test_real_files_train_as_they_are(config, shared, objective, name):
    data = {"path": shared / "data" / name, "max_length": 400, "too_long": "truncate", "max_bad": 1, "eval_size": 12}
    run = ftnb.train(config(objective, data=data, train={"steps": 2}, run={"report_time": "1s", "merge": True}))
    assert "Margin" in (run.path / "report.html").read_text()
    assert (run.path / "merged" / "config.json").exists()
    assert losses(run)[0] == pytest.approx(math.log(2) if objective == "dpo" else 0.5)
