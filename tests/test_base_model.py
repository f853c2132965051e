"""A run is always loaded on, and compared with, the weights that it began from. It runs no code of its own accord."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from processes import python
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftnb
from ftnb.models._tiny import save_tiny

ROWS = [{"prompt": f"Question {n}?", "response": f"Answer {n}."} for n in range(12)]
DATA = {"path": ROWS[:8], "eval_path": ROWS[8:]}
PAIRS = [{"prompt": f"Knock {n}", "chosen": "Who's there?", "rejected": "Go away"} for n in range(8)]


def train(model, output="run", steps=1, lr=2e-5, **settings):
    model = {"precision": "fp32"} | (model if isinstance(model, dict) else {"name": model})
    run = {"output": output, "report_time": 0}
    return ftnb.train(model=model, train={"steps": steps, "lr": lr}, run=run, **{"data": DATA} | settings)


@torch.no_grad()
def stock_loss(model, tokenizer):
    total, count = 0.0, 0
    for row in ROWS[8:]:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["response"] + tokenizer.eos_token)
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


def loss_of(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    return stock_loss(
        PeftModel.from_pretrained(model, adapter) if adapter else model, AutoTokenizer.from_pretrained(base)
    )


@pytest.mark.parametrize(
    "settings", [{}, {"lora": {"dora": True}}, {"lora": {"bias": "all"}}, {"method": "full"}, {"lr": 1e-2}], ids=str
)
@pytest.mark.extended_except_first
def test_before_is_the_bases_loss_however_light_the_training(settings):
    run = train(base := save_tiny("base", attention_bias=True), **settings)
    found = run.evaluate(limit=0)
    assert found["before"]["loss"] == pytest.approx(loss_of(base), abs=3e-6)
    assert run.metrics("eval")[0]["loss"] == pytest.approx(loss_of(base), abs=3e-6)
    trained = loss_of(run.result) if "method" in settings else loss_of(base, run.result)
    assert found["after"]["loss"] == pytest.approx(trained, abs=3e-6) != found["before"]["loss"]


def test_before_is_the_starting_adapter_as_it_was_then(tiny):
    first = train(tiny, "first", lr=1e-2)
    expected = loss_of(tiny, first.result)
    run = train(tiny, objective="dpo", data=PAIRS, preference={"start_from": "first"})
    train(tiny, "first", steps=4, lr=1e-2)
    assert run.evaluate(ROWS[8:], limit=0)["before"]["loss"] == pytest.approx(expected, abs=1e-5)
    for steps, start in [(2, "first"), (3, "first/results/step-1")]:
        longer = train(tiny, steps=steps, objective="dpo", data=PAIRS, preference={"start_from": start})
        assert longer.metrics("start")[-1]["step"] == steps - 1
    shutil.rmtree("first/results")
    with pytest.raises(ftnb.InputError, match="another reference"):
        train(tiny, steps=4, objective="dpo", data=PAIRS, preference={"start_from": "first"})
    shutil.rmtree("first")
    assert run.evaluate(ROWS[8:], limit=0)["before"]["loss"] == pytest.approx(expected, abs=1e-5)


def uses(run):
    asking = [(run.chat, "Hi"), (run.generate, ["Hi"]), (run.evaluate, None), (run.evaluate, ROWS)]
    return [*(partial(ask, about, max_new_tokens=2) for ask, about in asking), run.export]


def test_one_changed_number_in_a_local_model_is_noticed_by_every_load():
    run = train(base := save_tiny("base", vocab_size=40_000))
    run.chat("Hi", max_new_tokens=1)
    weights = load_file("base/model.safetensors")
    weights["lm_head.weight"][700, 0] += 1
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    for use in [*uses(run), lambda: train(base, steps=2)]:
        with pytest.raises(ftnb.InputError, match="is not the one that"):
            use()


def test_a_moved_model_can_be_named_in_each_of_three_ways(cli):
    run = train(save_tiny("base"))
    answer = run.chat("Hi", max_new_tokens=4)
    Path("base").rename("moved")
    for use in uses(run):
        with pytest.raises(ftnb.InputError, match=r"--model FOLDER.*config\.yaml"):
            use()
    with pytest.raises(ftnb.InputError, match="is not the one that"):
        ftnb.Run("run", model=save_tiny("other", initializer_range=0.2)).chat("Hi")
    assert ftnb.Run("run", model="moved").chat("Hi", max_new_tokens=4) == answer
    assert cli("export", "run", "--model", "moved").returncode == 0

    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(str(Path("base").absolute()), str(Path("moved").absolute())))
    assert run.chat("Hi", max_new_tokens=4) == answer

    train(str(Path("moved").rename("again")))
    assert ftnb.Run("run").chat("Hi", max_new_tokens=4) == answer


@pytest.mark.parametrize("output", ["run", None])
@pytest.mark.extended_except_first
def test_a_hub_model_stays_at_the_commit_that_the_run_began_with(publish, output):
    first = publish("a" * 40)
    run = train("owner/tiny", output, lr=1e-2)
    second = publish("b" * 40, initializer_range=0.2)
    longer = train("owner/tiny", output, steps=2, lr=1e-2)
    assert (longer.path, longer.config.model.revision) == (run.path, "a" * 40)
    assert json.loads((longer.result / "adapter_config.json").read_text())["revision"] == "a" * 40
    found = longer.evaluate(limit=0)
    assert found["before"]["loss"] == pytest.approx(loss_of(first), abs=1e-5)
    assert loss_of(longer.export(dtype="f32")) == pytest.approx(longer.metrics("eval")[-1]["loss"], abs=1e-4)
    assert train("owner/tiny", "new").metrics("eval")[0]["loss"] == pytest.approx(loss_of(second), abs=1e-5)
    shutil.rmtree(first)
    for use in (lambda: train("owner/tiny", output, steps=3, lr=1e-2), lambda: longer.export(overwrite=True)):
        with pytest.raises(ftnb.InputError):
            use()


def test_each_tag_of_a_hub_model_has_its_own_run(publish):
    publish("a" * 40, "v1")
    first = train({"name": "owner/tiny", "revision": "v1"}, None)
    publish("b" * 40, "v1", "v2", initializer_range=0.2)
    assert train({"name": "owner/tiny", "revision": "v1"}, None, steps=2).config.model.revision == "a" * 40
    second = train({"name": "owner/tiny", "revision": "v2"}, None)
    assert second.config.model.revision == "b" * 40 and second.path != first.path


CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM
open(os.environ["SIGN"], "w").close()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


WITH_OWN_MODULES_CACHE = """
import os
from transformers import dynamic_module_utils
from ftnb.cli._main import main

dynamic_module_utils.HF_MODULES_CACHE = os.path.abspath("modules")
main()
"""


def test_only_the_caller_can_trust_a_runs_code(tmp_path):
    def cli(*arguments, **environment):
        return python("-c", WITH_OWN_MODULES_CACHE, *arguments, **environment)

    save_tiny("base")
    Path("base/own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads(Path("base/config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    Path("base/config.json").write_text(json.dumps(config))
    Path("rows.json").write_text(json.dumps(ROWS))
    sign = tmp_path / "sign"
    environment = {"SIGN": str(sign)}
    settings = "model=base model.trust_remote_code=true data=rows.json data.eval_size=2 run.output=run train.steps=1"
    assert cli("train", *settings.split(), **environment).returncode == 0
    assert json.loads(Path("run/report.json").read_text())["answers"]
    sign.unlink()
    for name, stored in (("ftnb-run.json", '"trust_remote_code": '), ("config.yaml", "trust_remote_code: ")):
        text = Path("run", name).read_text()
        assert f"{stored}false" in text
        Path("run", name).write_text(text.replace(f"{stored}false", f"{stored}true"))
    for command in (["export", "run"], ["eval", "run"], ["train", "run/config.yaml"]):
        done = cli(*command, **environment)
        assert (done.returncode, "--trust-remote-code" in done.stderr, sign.exists()) == (2, True, False)
    assert cli("export", "run", "--trust-remote-code", **environment).returncode == 0
    assert sign.exists() and Path("run/merged/own.py").exists()


def test_opening_a_run_imports_no_reward_and_no_kernel(tiny):
    Path("their_rewards.py").write_text("open('sign', 'w').close()\ndef length(completions): ...")
    run = train(tiny, method="full")
    config = json.loads(Path("run/model/config.json").read_text()) | {"attn_implementation": "kernels-community/theirs"}
    Path("run/model/config.json").write_text(json.dumps(config))
    assert run.evaluate(limit=1, max_new_tokens=1)["answers"]

    run = train(tiny, "rewarded")
    record = json.loads(Path("rewarded/ftnb-run.json").read_text())
    record["config"]["objective"], record["config"]["preference"]["rewards"] = "grpo", ["their_rewards:length"]
    Path("rewarded/ftnb-run.json").write_text(json.dumps(record))
    for use in [*uses(run), run._repr_html_]:
        use()
    assert not Path("sign").exists()


@pytest.mark.parametrize("output", ["run", None])
@pytest.mark.extended_except_first
def test_a_hub_tokenizer_stays_at_the_commit_that_the_run_began_with(publish, tiny, output):
    publish("a" * 40)
    model = {"name": tiny, "tokenizer": "owner/tiny"}
    run = train(model, output)
    template = Path(publish("b" * 40), "chat_template.jinja")
    template.write_text("Mind this: " + template.read_text())
    for call in (model, run.config.model.model_dump()):
        longer = train(call, output, steps=2)
        assert (longer.path, longer.config.model.tokenizer_revision) == (run.path, "a" * 40)
    assert train(str(run.path), "further").config.model.tokenizer_revision == "a" * 40
    new = train(model, "new")
    assert new.config.model.tokenizer_revision == "b" * 40
    assert "Mind this" in (new.result / "chat_template.jinja").read_text()


@pytest.mark.parametrize("base", ["run/model", "run/best", "run/checkpoints/step-1", "run/merged", "run", "link"])
@pytest.mark.extended_except_first
def test_a_run_never_replaces_its_own_base(tiny, base):
    first = {"model": {"name": tiny, "precision": "fp32"}, "method": "full", "data": DATA, "train": {"steps": 1}}
    run = ftnb.train(**first, run={"output": "run", "report_time": 0, "result_at_top": True})
    run.export(check=False)
    Path("link").symlink_to("run/model")
    before = sorted(Path("run").rglob("*"))
    for start_over in (False, True):
        with pytest.raises(ftnb.InputError, match=r"would replace it\. Set run\.output to a new folder"):
            ftnb.train(model=base, data=DATA, run={"output": "run", "start_over": start_over})
    assert sorted(Path("run").rglob("*")) == before


def test_a_base_of_the_users_own_may_live_in_the_run_folder():
    train(save_tiny("run/base"))
    run = ftnb.train(model="run/base", data=DATA, train={"steps": 2}, run={"output": "run", "start_over": True})
    assert run.status == "finished" and Path("run/base/config.json").exists()


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora", "gaussian", "orthogonal", "mica", False])
def test_an_adapter_is_trained_further_only_if_its_init_left_the_base_alone(tiny, init):
    stock = AutoModelForCausalLM.from_pretrained(tiny)
    weight = stock.model.layers[0].self_attn.q_proj.weight.clone()
    adapted = get_peft_model(stock, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=init))
    adapted.save_pretrained("adapter")
    if torch.equal(weight, stock.model.layers[0].self_attn.q_proj.base_layer.weight):
        assert loss_of(tiny, train("adapter", lr=1e-9).result) == pytest.approx(loss_of(tiny, "adapter"), abs=1e-5)
    else:
        with pytest.raises(ftnb.InputError, match=f"init_lora_weights={init}, which changes"):
            train("adapter")


@pytest.mark.parametrize(
    "variant",
    [
        {"modules_to_save": ["lm_head"]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"lora_bias": True},
        {"alora_invocation_tokens": [5]},
        {"use_qalora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"arrow_config": {"top_k": 1}},
        {"kasa_config": {"beta": 0.1}},
        {"monteclora_config": {"num_samples": 2}},
        {"velora_config": {"scale": 1.0}},
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_a_variant_of_lora_that_ftnb_would_train_as_plain_is_refused(tiny, variant):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig(r=4, target_modules=["q_proj"]))
    adapted.save_pretrained("adapter")
    settings = Path("adapter/adapter_config.json")
    saved = json.loads(settings.read_text())
    assert variant.keys() < saved.keys()  # peft's own name for it
    settings.write_text(json.dumps(saved | variant))
    with pytest.raises(ftnb.InputError, match=f"uses {next(iter(variant))}, .* Merge it"):
        train("adapter")
