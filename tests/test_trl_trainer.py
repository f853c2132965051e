"""TRL's own trainers, set up by ftnb."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import trl
from preferences import PAIRS, RATED, ROWS, letters, losses, says
from transformers import AutoTokenizer, GenerationMixin, Trainer, TrainingArguments

import ftnb
from ftnb import InputError
from ftnb.hardware._machine import Hardware
from ftnb.hardware._named import named_machine
from ftnb.launch._launch import load
from ftnb.models._tiny import tiny_model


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


def test_another_reward_or_label_is_another_run(config):
    def folder(objective, rows=None, **changes):
        return ftnb.trl_trainer(config(objective, rows, run={"output": None}, **changes)).args.output_dir

    def constant(value):
        return {"rewards": lambda completions: [value] * len(completions)}

    assert folder("grpo", preference=constant(1)) == folder("grpo", preference=constant(1))
    assert folder("grpo", preference=constant(1)) != folder("grpo", preference=constant(2))
    assert folder("kto") != folder("kto", [RATED[0] | {"label": True}, *RATED[1:]])


@pytest.mark.parametrize("objective", ROWS)
def test_two_t4s_give_fp16_and_the_batch_that_was_asked_for(config, monkeypatch, objective):
    from trl.kernels import chunked_logprob

    def on_the_cpu(run, *rest):
        return load(replace(run, hardware=Hardware()), *rest)

    monkeypatch.setattr("ftnb.integrations._trl_trainer.detect", lambda: named_machine("2xt4"))
    monkeypatch.setattr("ftnb.integrations._trl_trainer.preflight", lambda *_: None)
    monkeypatch.setattr("ftnb.integrations._trl_trainer.load", on_the_cpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", True)
    assert TrainingArguments(per_device_train_batch_size=4).train_batch_size == 8  # what Trainer does by itself
    trainer = ftnb.trl_trainer(config(objective, model={"precision": "auto"}, fit={"micro_tokens": 200}))
    args = trainer.args
    assert type(trainer) is getattr(trl, f"{objective.upper()}Trainer")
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


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_it_learns_what_train_does(config, objective):
    settings = config(objective, data={"shuffle": False, "eval_size": 4}, run={"log_every": 1})
    trainer, run = ftnb.trl_trainer(settings, run={"output": "trl"}), ftnb.train(settings)
    trainer.train()
    assert [log["loss"] for log in trainer.state.log_history if "loss" in log] == pytest.approx(losses(run), abs=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(run.metrics("eval")[-1]["loss"], abs=1e-4)


def test_grpo_samples_from_ftnbs_tokens_and_rewards_get_the_files_columns(config, tiny, monkeypatch):
    def spy(completions, prompts, level):
        seen.update(prompts=prompts, level=level)
        return letters(completions)

    def generate(self, input_ids, real=GenerationMixin.generate, **rest):
        seen["ids"] = input_ids[0].tolist()
        return real(self, input_ids=input_ids, **rest)

    seen, data = {}, {"shuffle": False, "template": "alpaca", "system": "Be brief."}
    monkeypatch.setattr(GenerationMixin, "generate", generate)
    ftnb.trl_trainer(config("grpo", preference={"rewards": spy}, train={"steps": 1}, data=data)).train()
    formatter = ftnb.ChatFormatter(AutoTokenizer.from_pretrained(tiny), "alpaca", system="Be brief.")
    assert (seen["ids"], seen["prompts"][4], seen["level"][4]) == (formatter.prompt_ids("Say 0"), "Say 1", 1)


def test_an_epoch_of_grpo_is_its_whole_steps(config):
    assert ftnb.trl_trainer(config("grpo", train={"steps": None, "epochs": 1})).args.max_steps == 2


def test_no_telemetry_is_sent(config, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", pytest.fail)
    assert len(ftnb.trl_trainer(config("dpo")).train_dataset) == len(PAIRS)


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("dpo", {"method": "full"}, "needs method=lora"),
        ("dpo", {"fit": {"strategy": "fsdp"}}, "no FSDP"),
        ("dpo", {"model": {"precision": "fp16"}}, "can't scale the loss"),
        ("grpo", {"train": {"batch_size": 10}}, "there are 9"),
    ],
)
def test_what_only_train_can_do_is_refused(config, objective, changes, message):
    with pytest.raises(InputError, match=message):
        ftnb.trl_trainer(config(objective, **changes))
