"""Each recipe from end to end, with only the model and the sizes made small."""

import json
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset, DatasetDict
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from stock import sequences_in
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftnb
from ftnb.cli._main import main
from ftnb.config._recipes import recipe_file
from ftnb.models._tiny import save_tiny
from ftnb.run_data._config_data import config_data
from ftnb.training._schedule import StepSchedule

RECIPES = ["kaggle-qlora", "phi4-ordered-chat", "qwq-32b-fsdp", "wersa-pretrain"]
IDS = torch.arange(20, 60)[None]


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs the command line in this process, and returns all that it printed."""

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["ftnb", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        printed = "".join(capfd.readouterr())
        assert ending.value.code == code, printed
        return printed

    return run


def losses(folder):
    return [step["loss"] for step in ftnb.Run(folder).metrics()]


def stock_loss(model, rows):
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


def checkpoints(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("step-*"))


def test_init_lists_writes_and_overwrites_nothing(command):
    assert [line.split()[0] for line in command("init").splitlines()[:4]] == RECIPES
    for name in RECIPES:
        command("init", name)
        assert ftnb.Config.load(f"{name}.yaml").model.name
    assert "data.path" in command("train", "kaggle-qlora.yaml", code=2)
    Path("kaggle-qlora.yaml").write_text("# mine")
    assert "already exists" in command("init", "kaggle-qlora", code=2)
    assert Path("kaggle-qlora.yaml").read_text() == "# mine"
    assert "Did you mean wersa-pretrain?" in command("init", "wersa-pre", code=2)


@pytest.mark.extended
def test_qwq_over_two_ranks_with_yarn_a_tracker_a_resume_and_the_merge(command, monkeypatch, forked_children):
    monkeypatch.setenv("WANDB_MODE", "offline")
    base = save_tiny("qwen", "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    Dataset.from_dict({"text": [f"Line {n} " + "la" * n for n in range(20)]}).save_to_disk("texts")
    Path("texts/tmp_notes").write_text("the user's")
    before = sorted(os.listdir("texts"))  # noqa: PTH208
    command("init", "qwq-32b-fsdp")
    small = [f"model={base}", "data=texts", "data.limit=16", "train.batch_size=4", "fit.devices=2", "run.save_every=1"]
    small += ["train.lr=1e-3", "data.cache_dir=tokens", "run.report_time=0"]

    command("train", "qwq-32b-fsdp.yaml", *small, "run.output=run", "run.time_limit=1s")
    run = ftnb.Run("run")
    assert run.status == "paused" and len(losses("run")) == 1
    command("train", "qwq-32b-fsdp.yaml", *small, "run.output=run")
    assert run.status == "finished" and len(losses("run")) == 4
    assert [(start["step"], start["devices"], start["strategy"]) for start in run.metrics("start")] == [
        (0, 2, "fsdp"),
        (1, 2, "fsdp"),
    ]
    assert checkpoints("run") == ["step-2", "step-3", "step-4"]
    assert any("adamw_8bit can't work on shards" in notice["text"] for notice in run.metrics("notice"))
    assert len(list(Path("wandb").glob("offline-*/*.wandb"))) == 2  # one for each launch, not for each rank
    assert sorted(os.listdir("texts")) == before and any(Path("tokens").iterdir())  # noqa: PTH208

    merged = AutoModelForCausalLM.from_pretrained("run/merged", dtype=torch.float32)
    rope = merged.config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("yarn", 4.0, 1e6)
    assert (rope["original_max_position_embeddings"], merged.config.max_position_embeddings) == (32768, 131072)
    assert AutoTokenizer.from_pretrained("run/merged").pad_token == "<|endoftext|>"
    with_yarn, without = (
        AutoModelForCausalLM.from_pretrained(base, **given) for given in ({"config": merged.config}, {})
    )

    # The first step's loss is that of the base with YaRN, and measurably not that of the base without.
    examples = sequences_in(config_data(run.config, print).train)
    rows = [torch.tensor(examples[index].ids)[None].long() for index in StepSchedule([1] * 16, run.config.train)[1]]
    assert abs(stock_loss(with_yarn, rows) - losses("run")[0]) < 0.005  # bf16's rounding
    assert abs(stock_loss(without, rows) - losses("run")[0]) > 0.015

    untrained = with_yarn(IDS).logits
    trained = PeftModel.from_pretrained(with_yarn, "run/adapter")(IDS).logits
    assert (merged(IDS).logits - trained).abs().mean() < 0.1 * (untrained - trained).abs().mean()


OLDER = """
model:
  name: {model}
data:
  input_path: alpaca.json
  max_length: 128
  train_split: 0.75
lora:
  r: 4
  lora_alpha: 8
  target_modules: ["q_proj", "v_proj"]
training:
  num_epochs: 2
  batch_size: 2
  gradient_accumulation: 3
  learning_rate: 2e-2
  warmup_steps: 1
  logging_steps: 1
  save_steps: 1
  eval_steps: 2
  bf16: false
output:
  lora_dir: lora
hardware:
  use_{quant}: true
"""


@pytest.mark.parametrize(("quant", "flag"), [("4bit", []), ("8bit", ["--config"])])
def test_kaggle_from_an_older_file(command, tiny, quant, flag):
    rows = [{"instruction": f"Double {n}.", "input": "", "output": str(2 * n)} for n in range(14)]
    rows = [{"instruction": "Add.", "input": "2 and 3", "output": "5"}, {"output": "Only text."}, *rows]
    Path("alpaca.json").write_text(json.dumps(rows))
    Path("old.yaml").write_text(OLDER.format(model=tiny, quant=quant))
    printed = command("train", *flag, "old.yaml")

    run = ftnb.Run("lora")
    (start,) = run.metrics("start")
    assert (start["quant"], start["examples"], start["trainable_parameters"]) == (quant, 12, 2 * 4 * (128 + 96))
    assert "1,792" in printed and run.config.train.optimizer == "paged_adamw"
    assert [step["lr"] for step in run.metrics()] == pytest.approx([0.02, 0.02, 0.02 * 2 / 3, 0.02 / 3])
    held_out = {event["step"]: event["loss"] for event in run.metrics("eval")}
    assert list(held_out) == [0, 2, 4] and held_out[4] < held_out[0]
    assert checkpoints("lora") == ["step-3", "step-4"]

    from_top, from_inside = (AutoPeftModelForCausalLM.from_pretrained(path) for path in ("lora", "lora/adapter"))
    assert from_top(IDS).logits.equal(from_inside(IDS).logits)
    with from_top.disable_adapter():
        assert not from_top(IDS).logits.allclose(from_inside(IDS).logits)

    first, second = ftnb.check(run.config).to_dict()["examples"]
    assert first["text"].startswith("### Instruction:\nAdd.\n\n2 and 3\n\n### Response:\n5<|im_end|>")
    assert (first["trained"], second["text"]) == (["5<|im_end|>"], "Only text.<|im_end|>")


def conversation(number):
    turns = [("human", "Q" * 3 * number), ("bot", "A"), ("system", "one"), ("narrator", "two")]
    turns += [("user", "[RESEARCH INTRODUCTION] three")]
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(("template", "batch"), [("auto", 1), ("plain", 4)])
def test_phi4_keeps_the_order_of_the_file(command, template, batch):
    order = [7, 2, 9, 4, 8, 1, 6, 3]
    rows = [{"id": f"chat-{n}", "prompt_number": n, "conversations": conversation(n)} for n in order]
    rows.insert(2, {"id": "chat-empty", "prompt_number": 0, "conversations": []})
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command("init", "phi4-ordered-chat")
    small = [f"model={save_tiny('phi', 'phi3')}", "data=chats.jsonl", f"train.batch_size={batch}", "run.output=run"]
    printed = command("train", "phi4-ordered-chat.yaml", *small, f"data.template={template}")

    run = ftnb.Run("run")
    lengths = [step["tokens"] for step in run.metrics()]  # each row's length gives it away
    sums = [sum(order[at : at + batch]) for at in range(0, len(order), batch)]
    assert [length - lengths[0] for length in lengths] == [3 * (each - sums[0]) for each in sums]
    (proof,) = [line for line in printed.splitlines() if "First rows:" in line]
    assert [int(n) for n in re.findall(r"chat-(\d)", proof)] == order[:5]
    assert "8 of 9 rows kept" in printed and "chat-empty" in printed and "narrator" in printed
    assert printed.count("[RESEARCH INTRODUCTION] three") == 3  # the samples

    text = ftnb.check(run.config).to_dict()["examples"][0]["text"]
    places = [text.index(part) for part in ("one", "two", "[RESEARCH INTRODUCTION] three", "QQQ")]
    assert places == sorted(places)
    assert text.startswith("System: " if template == "plain" else "<|im_start|>system\n")
    assert template == "auto" or f"Human: {'Q' * 21}\n\nAssistant: A<|im_end|>" in text


def test_the_flags_of_pretrain_default_to_the_recipe(command, monkeypatch):
    monkeypatch.setattr("ftnb.api._train.train", (configs := []).append)
    command("pretrain", "--dataset_path", "ids")
    command("pretrain", "--dataset_path=ids", "--max_steps", "-1", "--batch_size", "3", "train.batch_size=5")
    recipe = ftnb.Config.load(recipe_file("wersa-pretrain")).replace(data="ids")
    assert configs[0].model_dump() == recipe.model_dump()
    assert (configs[1].train.steps, configs[1].train.batch_size) == (None, 5)


@pytest.mark.extended
def test_wersa_from_its_flags_resumes_and_answers_in_a_new_process(command, cli, tiny):
    rows = [[10 + (start + at) % 7 for at in range(20 + start)] for start in range(12)]
    rows[3][5] = 9999
    splits = {"test": Dataset.from_dict({"input_ids": [[5, 6]]}), "train": Dataset.from_dict({"input_ids": rows})}
    DatasetDict(splits).save_to_disk("ids")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    flags = f"pretrain --dataset_path ids --tokenizer_name {tiny} --max_length 16 --num_epochs 3 --batch_size 2".split()
    flags += "--gradient_accumulation_steps 2 --learning_rate 1e-2 --max_steps 12 --save_steps 5".split()  # noqa: SIM905
    flags += ["--gradient_checkpointing", "--auto_resume", "data.unknown_ids=replace"]
    flags += [f"model.overrides.{key}={value}" for key, value in (sizes | {"wersa_random_features": 16}).items()]

    printed = command(*flags, "--output_dir", "whole")
    assert "outside the vocabulary" in printed and "slowly" not in printed
    assert sum("perplexity" in line and "accuracy" in line for line in printed.splitlines()) >= 12
    steps = ftnb.Run("whole").metrics()
    assert sum(step["tokens"] for step in steps[:5]) == sum(map(len, rows))  # an epoch: none lost, no padding counted
    assert ftnb.Run("whole").metrics("start")[0]["examples"] == math.ceil(sum(map(len, rows)) / 16)
    assert len(steps) == 12 and steps[-1]["loss"] < steps[0]["loss"] / 2
    assert checkpoints("whole") == ["step-10", "step-12"]
    for saved in ("checkpoints/step-10", "model"):
        model = AutoModelForCausalLM.from_pretrained(f"whole/{saved}")
        assert (type(model), model.config.vocab_size, model.config.dropout) == (ftnb.WersaForCausalLM, 259, 0.1)

    assert "does not exist" in command(*flags, "--output_dir", "wersa", "--resume_from_checkpoint", "wohle", code=2)
    resumed = cli(*flags, "--output_dir", "wersa", "--resume_from_checkpoint", "whole/checkpoints/step-10")
    assert resumed.returncode == 0, resumed.stderr
    assert ftnb.Run("wersa").metrics("start")[-1]["step"] == 10
    weights = [load_file(f"{folder}/model/model.safetensors") for folder in ("whole", "wersa")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert "is finished" in command(*flags, "--output_dir", "wersa")  # now that a folder has the architecture's name

    answered = cli("chat", "wersa", "--max-new-tokens", "9", input="Hello\n")
    assert answered.returncode == 0, answered.stderr
    assert ftnb.Run("whole").chat("Hello", max_new_tokens=9) in answered.stdout.splitlines()


def test_another_architecture_from_scratch_on_raw_text_loses_none(tiny):
    text = "".join(f"Line {n} of the corpus.\n" for n in range(12)).strip()
    Path("corpus.txt").write_text(text)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    run = ftnb.train(
        method="scratch",
        model={"name": "llama", "tokenizer": tiny, "overrides": sizes},
        data={"path": "corpus.txt", "max_length": 32, "eval_size": 0},
        train={"epochs": 3, "batch_size": 3, "lr": 1e-2},
        run={"output": "run", "report_time": 0},
    )
    examples = sequences_in(config_data(run.config, print).train)
    blocks = [examples[index].ids.tolist() for index in range(len(examples))]
    assert {len(block) for block in blocks[:-1]} == {32}
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.decode([token for block in blocks for token in block], skip_special_tokens=True) == text
    model = AutoModelForCausalLM.from_pretrained("run/model")
    assert (model.config.model_type, model.config.hidden_size) == ("llama", 32)
    assert stock_loss(model, [torch.tensor([block]) for block in blocks]) < 0.8 * losses("run")[0]


@pytest.mark.parametrize(
    ("name", "shape", "gpu", "trainable"),
    [
        ("qwq-32b-fsdp", "qwq-32b", "8xh200", 536_870_912),
        ("kaggle-qlora", "qwen3.5-4b", "t4", 32_464_896),
        ("phi4-ordered-chat", "phi-4", "l4", 55_705_600),
    ],
)
@pytest.mark.extended_except_first
def test_plan_accepts_a_recipe_at_full_size(shared, name, shape, gpu, trainable):
    plan = ftnb.plan(recipe_file(name), model=str(shared / "shapes" / shape), gpu=gpu)
    assert plan.fits and plan.trainable_parameters == trainable


@pytest.mark.extended
def test_plan_accepts_wersa_at_full_size(tiny):
    plan = ftnb.plan(
        recipe_file("wersa-pretrain"), model={"tokenizer": tiny, "overrides": {"vocab_size": 50257}}, gpu="l4"
    )
    assert plan.fits and 690e6 < plan.trainable_parameters < 700e6
