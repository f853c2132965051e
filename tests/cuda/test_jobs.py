"""Whole jobs on the card, as a user runs them."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ftnb
from ftnb.models._tiny import save_tiny

KILLED_AFTER_A_CHECKPOINT = """
import os, signal, time, ftnb

def kill(event):
    if (event["event"], event.get("step")) == ("step", 11):
        while not os.path.exists("run/checkpoints/step-10"):  # a thread is writing it
            time.sleep(0.05)
    if (event["event"], event.get("step")) == ("step", 12):
        os.kill(os.getpid(), signal.SIGKILL)

ftnb.train("run.yaml", listeners=[kill])
"""


def used_the_card(run):
    return any(gpu["allocated"] for reading in run.metrics("memory") for gpu in reading["gpus"])


def test_the_doctor_verifies_the_card(cli):
    done = cli("doctor", "--verify", "--json", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = {check["topic"]: check for check in json.loads(done.stdout)["checks"]}
    assert {checks[topic]["status"] for topic in ("Gradients fp16 4bit", "Peak memory", "Save and resume")} == {"ok"}
    assert "outside torch" in checks["Peak memory"]["text"]  # said only of a GPU


def test_qlora_is_killed_resumed_evaluated_and_exported(settings, cli, mock, assert_same_run, capsys):
    file = settings(
        [{"prompt": f"Is {n} a number?", "response": "Yes."} for n in range(40)],
        model={"quant": "4bit"},
        lora={"dropout": 0.1},
        train={"steps": 20, "lr": 1e-2},
        run={"save_every": 10, "report_time": "10m"},
    )
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_A_CHECKPOINT], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    run = ftnb.Run("run")
    assert run.status == "died"

    resumed = cli("train", file)
    assert resumed.returncode == 0, resumed.stderr
    precision = "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp16"
    starts = [[start[key] for key in ("step", "quant", "precision", "path")] for start in run.metrics("start")]
    assert starts == [[0, "4bit", precision, "tuned"], [10, "4bit", precision, "tuned"]]
    assert used_the_card(run) and run.metrics()[-1]["replayed"]
    # A real card's kernels add in no fixed order.
    assert_same_run(run, ftnb.train(file, run={"output": "unbroken", "report_time": 0}), 0 if mock else 1e-2)

    report = (run.path / "report.html").read_text()
    assert "a number?" in report and "No prompts were answered" not in report
    found = run.evaluate()
    assert found["after"]["loss"] == pytest.approx(run.metrics("eval")[-1]["loss"], rel=1e-2)
    assert found["after"]["loss"] < found["before"]["loss"] / 2
    assert run.chat("Is 77 a number?", max_new_tokens=8) == "Yes."

    capsys.readouterr()
    merged = run.export("merged")
    assert "the same answer to 2 of 2" in capsys.readouterr().out
    assert not hasattr(AutoModelForCausalLM.from_pretrained(merged).config, "quantization_config")


def trained(file):
    run = ftnb.train(file, model={"quant": "4bit", "precision": "fp16"})
    assert (run.status, run.metrics("start")[0]["precision"]) == ("finished", "fp16")
    assert used_the_card(run)
    assert all(weight.isfinite().all() for weight in load_file(run.result / "adapter_model.safetensors").values())
    return run


def test_dpo_in_fp16_comes_to_prefer_what_was_chosen(settings):
    pairs = [{"prompt": f"Knock {n}", "chosen": "Who's there?", "rejected": "Go away."} for n in range(18)]
    run = trained(settings(pairs, objective="dpo", train={"steps": 6}))
    first, *_, last = (step["loss"] for step in run.metrics())
    assert first == pytest.approx(math.log(2), rel=1e-2)  # the model starts as its own reference
    assert max(last, run.metrics("eval")[-1]["loss"]) < first / 2


def letters(completions):
    return [sum(map(str.islower, text)) / 6 for text in completions]


def test_grpo_in_fp16_raises_a_reward(settings):
    file = settings(
        [{"prompt": f"Say {n}"} for n in range(9)],
        objective="grpo",
        data={"eval_size": 0},
        train={"steps": 40, "lr": 1e-2, "batch_size": 4},
        preference={"rewards": "test_jobs:letters", "generations": 8, "max_new_tokens": 6},
    )
    rewards = [step["reward"] for step in trained(file).metrics()]
    assert sum(rewards[-5:]) > 2 * sum(rewards[:5])


def test_a_sweep_trains_a_run_on_each_card(settings, cli, mock):
    if not mock and torch.cuda.device_count() < 2:
        pytest.skip("this takes two cards")
    rows = [{"prompt": f"{n}+1?", "response": str(n + 1)} for n in range(12)]
    done = cli("sweep", settings(rows, fit={"devices": "auto"}), "train.lr=1e-5,1e-3,1e-2", "--json", MOCK_T4_COUNT="2")
    table = json.loads(done.stdout)
    assert [(row["status"], row["train.lr"]) for row in table] == [("finished", rate) for rate in (1e-2, 1e-3, 1e-5)]
    assert "on GPU 0" in done.stderr and "on GPU 1" in done.stderr
    assert {ftnb.Run(row["path"]).metrics("start")[0]["devices"] for row in table} == {1}


def test_k_quants_made_on_the_card_are_as_exact_as_the_cpus(tmp_path, sums, monkeypatch):
    model = save_tiny(tmp_path / "wide", hidden_size=256, intermediate_size=256)
    run = ftnb.train(model=model, data=sums, train={"steps": 1}, run={"report_time": 0})

    def weights(name, dtype):
        tensors = gguf.GGUFReader(run.export("gguf", f"{name}.gguf", dtype=dtype, check=False)).tensors
        assert dtype == "f32" or {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in tensors}
        return np.concatenate([gguf.dequantize(tensor.data, tensor.tensor_type).ravel() for tensor in tensors])

    exact, on_card = weights("exact", "f32"), weights("card", "q4_k_m")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert np.std(on_card - exact) == pytest.approx(np.std(weights("host", "q4_k_m") - exact), rel=0.01)


def test_the_allocator_is_set_though_cuda_has_started(monkeypatch):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    program = (
        "import torch; torch.zeros(1).cuda()\n"
        "from ftnb.hardware._platform import prepare_environment; prepare_environment()\n"
        "held = torch.empty(2**24, device='cuda')\n"
        "print(any(segment['is_expandable'] for segment in torch.cuda.memory_snapshot()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True"]


def test_a_second_interrupt_leaves_no_thread_writing_in_the_folder(settings, monkeypatch):
    def interrupt_at_step_3(event):
        if event["event"] == "step" and event["step"] == 3:
            os.kill(os.getpid(), signal.SIGINT)

    def save_slowly(*arguments, **options):
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)
        return save_pretrained(*arguments, **options)

    file, save_pretrained = (
        settings([{"prompt": f"{n}?", "response": "Yes."} for n in range(20)]),
        PeftModel.save_pretrained,
    )
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(PeftModel, "save_pretrained", save_slowly)
        ftnb.train(file, listeners=[interrupt_at_step_3])
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-3"]
    assert [start["step"] for start in ftnb.train(file).metrics("start")] == [0, 3]


def test_training_leaves_torchs_choice_of_attention_as_it_was(settings):
    gc.collect()
    torch.backends.cuda.enable_cudnn_sdp(True)
    ftnb.train(settings([{"prompt": f"{n}?", "response": "Yes."} for n in range(20)]))
    gc.collect()
    assert torch.backends.cuda.cudnn_sdp_enabled()
