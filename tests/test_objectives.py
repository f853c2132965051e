"""DPO, KTO and GRPO: equal to TRL set up by hand, and as safe as any other run."""

import json
import math
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from preferences import CHATS, PAIRS, ROWS, assert_same_adapter, losses
from processes import python
from safetensors.torch import load_file
from torch.nn.utils import vector_to_parameters
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import ftnb
from ftnb import InputError
from ftnb.models._tiny import save_tiny
from ftnb.training._policy import ModelPolicy

KILLED_WHILE_SAVING = """
import os, signal, ftnb
from ftnb import ChatFormatter
saves = iter([ChatFormatter.save, lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
ChatFormatter.save = lambda *given: next(saves)(*given)
ftnb.train("run.yaml")
"""


@pytest.fixture
def updates(monkeypatch):
    """The gradient that each step of any optimiser is given, as one vector.

    A second run of four steps is then given the first one's, so that both keep to the same weights.
    """
    monkeypatch.setenv("CI", "1")  # or TRL's own trainers report to the hub

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(weights) > 1:
            seen.append(torch.cat([weight.grad.flatten() for weight in weights]))
        if len(weights) > 1 and len(seen) > 4:
            vector_to_parameters(seen[-5].clone(), [weight.grad for weight in weights])

    seen = []
    with register_optimizer_step_pre_hook(record):
        yield seen


def by_hand(objective, tiny, adapter=None, rows=4, rewards=None, **arguments):
    """TRL's losses, with each step as one micro-batch and the rows in their order."""
    base = AutoModelForCausalLM.from_pretrained(tiny)
    torch.manual_seed(42)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else get_peft_model(base, lora)
    order = {"shuffle_dataset": False} if rewards else {"train_sampling_strategy": "sequential"}
    steps = {"per_device_train_batch_size": rows, "max_steps": 4, "learning_rate": 2e-3, "lr_scheduler_type": "cosine"}
    rest = {"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0}
    args = getattr(trl, f"{objective.upper()}Config")("by-hand", **steps | rest | order | arguments)
    data = Dataset.from_list(CHATS[:8] if rewards else ROWS[objective])
    data = data.map(lambda row: {"prompt": row["messages"][:1]}, remove_columns="messages") if rewards else data
    given = {"processing_class": AutoTokenizer.from_pretrained(tiny)} | ({"reward_funcs": rewards} if rewards else {})
    with patch.object(Dataset, "shuffle", lambda self, **_: self):  # KTO's trainer would
        trainer = getattr(trl, f"{objective.upper()}Trainer")(model, args=args, train_dataset=data, **given)
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


AS_BY_HAND = {"data.shuffle": False, "train.steps": 4, "train.max_grad_norm": 0}


def assert_same_gradients(updates):
    assert len(updates) == 8
    for ours, theirs in zip(updates[:4], updates[4:], strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert updates[-1].norm() > 0


@pytest.mark.parametrize(
    ("objective", "ours", "theirs"),
    [
        ("dpo", {}, {}),
        *(
            ("dpo", {"loss": loss, "beta": 0.03}, {"loss_type": loss, "beta": 0.03})
            for loss in ("hinge", "ipo", "sigmoid_norm", "apo_zero", "apo_down")
        ),
        ("kto", {}, {}),
        (
            "kto",
            {"bad_weight": 1.5, "good_weight": 0.7, "beta": 0.3},
            {"undesirable_weight": 1.5, "desirable_weight": 0.7, "beta": 0.3},
        ),
    ],
    ids=str,
)
def test_losses_and_gradients_are_those_of_trl(config, tiny, updates, objective, ours, theirs):
    found = losses(ftnb.train(config(objective, preference=ours, **AS_BY_HAND)))
    assert found == pytest.approx(by_hand(objective, tiny, **theirs), rel=1e-4)
    assert_same_gradients(updates)


def length(completion_ids, **_):
    return [None if ids[0] % 5 == 0 else sum(ids) % 3 for ids in completion_ids]


@pytest.mark.parametrize(("beta", "temperature", "skip_cut"), [(0, 1, False), (0.2, 0.7, False), (0.2, 1, True)])
def test_grpo_learns_from_its_samples_what_trl_does(config, tiny, updates, monkeypatch, beta, temperature, skip_cut):
    if skip_cut:  # the model must sometimes stop by itself
        model = AutoModelForCausalLM.from_pretrained(tiny)
        model.generation_config.eos_token_id = list(range(2, 34))
        model.save_pretrained("stops")
        AutoTokenizer.from_pretrained(tiny).save_pretrained("stops")
        tiny = "stops"

    def first(completion_ids, **_):
        sampled.append(completion_ids)
        return [ids[0] % 2 for ids in completion_ids]

    def replay(self, input_ids, **_):
        answers = pad_sequence(list(map(torch.tensor, sampled.pop(0))), batch_first=True)
        return torch.cat([input_ids, answers], dim=1)

    sampled, shared = [], {"beta": beta, "temperature": temperature, "reward_weights": [1, 0.5]}
    preference = shared | {"rewards": [first, length], "skip_cut": skip_cut}
    run = ftnb.train(config("grpo", CHATS[:8], model={"name": tiny}, preference=preference, **AS_BY_HAND))
    shared["mask_truncated_completions"] = skip_cut
    monkeypatch.setattr(GenerationMixin, "generate", replay)
    expected = by_hand(
        "grpo", tiny, rows=16, rewards=[first, length], num_generations=4, max_completion_length=6, **shared
    )
    assert losses(run) == pytest.approx(expected, abs=1e-6, rel=1e-4)
    assert_same_gradients(updates)


OBJECTIVES = {"dpo": {}, "kto": {}, "grpo": {}, "grpo-kl": {"preference": {"beta": 0.1}}}


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.extended_except("lora")
def test_how_a_step_is_split_never_changes_what_is_learned(config, updates, name, method):
    settings = config(name.partition("-")[0], method=method, train={"steps": 4, "lr": 2e-4}, **OBJECTIVES[name])
    ftnb.train(settings, fit={"micro_tokens": 1, "recompute": "all"})
    ftnb.train(settings, fit={"tuned": False}, run={"output": "plain"})
    assert_same_gradients(updates)


def test_a_model_that_padding_changes_trains_one_example_at_a_time(config, updates, monkeypatch):
    def with_the_rows_mean(layer, *arguments, **options):
        hidden = forward(layer, *arguments, **options)
        return hidden + hidden.mean(1, keepdim=True)

    forward = LlamaDecoderLayer.forward
    monkeypatch.setattr(LlamaDecoderLayer, "forward", with_the_rows_mean)
    settings = config("dpo", train={"steps": 4, "lr": 2e-4})
    run = ftnb.train(settings)
    ftnb.train(settings, fit={"tuned": False, "micro_tokens": 1}, run={"output": "alone"})
    assert_same_gradients(updates)
    (notice,) = (notice["text"] for notice in run.metrics("notice") if "This model trains" in notice["text"])
    assert "one example at a time" in notice


@pytest.mark.parametrize("tuned", [True, False])
def test_a_model_that_expects_padding_on_the_left_gets_none_in_16_bits(config, tuned):
    if "kolibri1_1" not in CONFIG_MAPPING:
        pytest.skip("this version of transformers has no kolibri1_1")
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "index_num_heads": 1}
    sizes |= {"shared_expert_intermediate_size": 32, "mlp_only_intermediate_size": 128, "num_hidden_layers": 6}
    model = {"name": save_tiny("kolibri", "kolibri1_1", **sizes), "precision": "bf16"}
    settings = config("sft", train={"steps": 1}).replace(model=model)
    run = ftnb.train(settings, fit={"tuned": tuned})
    alone = ftnb.train(settings, fit={"tuned": False, "micro_tokens": 1}, run={"output": "alone"})
    assert run.metrics()[0]["loss"] == pytest.approx(alone.metrics()[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
@pytest.mark.extended_except_first
def test_running_out_of_memory_anywhere_changes_nothing(config, objective, updates):
    def narrow(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 60 and started:
            raise torch.OutOfMemoryError

    settings, started = config(objective, train={"steps": 4}), []
    ftnb.train(settings, run={"output": "roomy"})
    with torch.nn.modules.module.register_module_forward_pre_hook(narrow):
        run = ftnb.train(settings, listeners=[started.append])
    assert "Out of memory" in run.metrics("notice")[0]["text"]
    assert_same_gradients(updates)


def test_the_reference_is_scored_once_however_many_epochs_and_launches(config, monkeypatch):
    def counting(policy, groups, reference=False, *rest, real=ModelPolicy.log_probs):
        scored.extend(group.name for group in groups if reference)
        return real(policy, groups, reference, *rest)

    scored, settings = [], config("dpo", train={"steps": 9}, data={"eval_size": 2}, run={"eval_every": 1})
    monkeypatch.setattr(ModelPolicy, "log_probs", counting)
    ftnb.train(settings, run={"time_limit": "0.001s"})
    ftnb.train(settings)
    assert len(scored) == len(set(scored)) == len(PAIRS)


def test_prompts_whose_answers_all_tie_are_not_backpropagated_and_the_user_is_told(config):
    def only_the_first(completions, level):
        return [at % 2 * (n == 0) for at, n in enumerate(level)]

    run = ftnb.train(
        config("grpo", preference={"rewards": only_the_first}, data={"shuffle": False}, train={"steps": 6})
    )
    assert [step["groups_tied"] for step in run.metrics()] == [0.75, 1, 1] * 2
    assert [0 < step["computed_tokens"] < step["tokens"] / 8 for step in run.metrics()] == [True, False, False] * 2
    assert sum("the same reward" in notice["text"] for notice in run.metrics("notice")) == 1
    (samples,) = run.metrics("samples")
    assert (samples["prompt"], [answer["reward"] for answer in samples["answers"]]) == ("Say 0", [1, 1, 0, 0])


BONUS = [1]


def with_bonus(completions):
    return [BONUS[0] * len(text) for text in completions]


def test_a_reward_that_changed_through_a_global_is_noticed_on_resume(config):
    settings = config("grpo", preference={"rewards": with_bonus})
    ftnb.train(settings, run={"time_limit": "0.001s"})
    with patch.dict(globals(), BONUS=[2]), pytest.raises(InputError, match="with_bonus no longer gives the scores"):
        ftnb.train(settings)
    with patch.dict(globals(), BONUS=[1 + 1e-6]):  # as a reward model's scores move on another GPU
        assert ftnb.train(settings).metrics("start")[-1]["step"] == 1


def test_a_reward_that_once_timed_out_is_no_change_and_unused_columns_are_not_stored(config):
    def judge(completions):
        return [timed_out.pop() if timed_out else len(text) for text in completions]

    timed_out, rows = [None], [{"prompt": f"{n}", "notes": "Private"} for n in range(4)]
    settings = config("grpo", rows, preference={"rewards": judge})
    ftnb.train(settings, run={"time_limit": "0.001s"})
    assert "Private" not in Path("run/checkpoints/step-1/training/state.json").read_text()
    assert ftnb.train(settings).metrics("start")[-1]["step"] == 1


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(("objective", "measure"), [("dpo", "margin"), ("kto", "loss"), ("grpo", "reward")])
@pytest.mark.extended_except_first
def test_evaluate_gives_the_objectives_own_measures(config, objective, measure, method):
    rewards = {"rewards": lambda completion_ids: list(map(sum, completion_ids))} if objective == "grpo" else {}
    run = ftnb.train(config(objective, method=method, data={"eval_size": 3}, preference=rewards))
    found, (first, *_, last) = run.evaluate(max_new_tokens=1), run.metrics("eval")
    assert first[measure] != last[measure]
    assert [found[when][measure] for when in ("before", "after")] == pytest.approx(
        [first[measure], last[measure]], abs=1e-4
    )
    other = [row | {"prompt": f"Another {n}"} for n, row in enumerate(ROWS[objective][:4])]
    assert measure in run.evaluate(other, max_new_tokens=1)["after"]


@pytest.mark.extended
def test_evaluating_imports_a_runs_reward_only_if_it_is_trusted(config, cli):
    Path("mine.py").write_text("open('imported', 'w')\ndef one(completions):\n    return [1] * len(completions)")
    Path("run.yaml").write_text(config("grpo", train={"steps": 1}, data={"eval_size": 1}).to_yaml())
    assert cli("train", "run.yaml", "preference.rewards=mine:one").returncode == 0
    Path("imported").unlink()
    found = ftnb.Run("run").evaluate(max_new_tokens=1)
    assert "--trust-remote-code" in found["notes"][0] and not Path("imported").exists()
    assert ftnb.Run("run", trust_remote_code=True).evaluate(max_new_tokens=1)["after"]["reward"] == 1


def test_an_earlier_adapter_is_the_start_and_the_reference(config, tiny, tuned, updates):
    run = ftnb.train(config("dpo", model={"name": None}, preference={"start_from": tuned.path}, **AS_BY_HAND))
    assert losses(run)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses(run) == pytest.approx(by_hand("dpo", tiny, tuned.result), abs=1e-4)
    assert_same_gradients(updates)
    assert not [path for path in run.result.iterdir() if path.is_dir()]
    assert (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), run.result).peft_config["default"].r == 4
    )
    assert isinstance(run.chat("Knock", max_new_tokens=4), str)

    with pytest.raises(InputError, match="another reference"):
        ftnb.train(config("dpo", **AS_BY_HAND).replace(lora={"r": 4}))
    with pytest.raises(InputError, match="another model"):
        other = save_tiny("other", "qwen3")
        ftnb.train(config("dpo", model=other, preference={"start_from": tuned.result}, run={"output": "another"}))
    with pytest.raises(InputError, match="holds the adapter"):
        ftnb.train(config("dpo", preference={"start_from": tuned.path}, run={"output": tuned.path, "start_over": True}))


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


def test_a_reward_that_fails_is_named_and_the_work_is_kept(config):
    def flaky(completions, trainer_state):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    with pytest.raises(InputError, match=r"flaky raised ZeroDivisionError.*test_objectives.py, line"):
        ftnb.train(config("grpo", preference={"rewards": flaky}))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("dpo", {"data": {"eval_size": 2}}),
        ("kto", {"train": {"optimizer": "adamw_8bit"}, "model": {"quant": "4bit"}}),
        ("grpo", {"preference": {"beta": 0.1}, "data": {"eval_size": 1}}),
        ("dpo", {"method": "full", "model": {"precision": "fp16"}, "data": {"eval_size": 2}}),
    ],
)
@pytest.mark.extended_except_first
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


def test_a_run_killed_during_a_save_resumes_against_the_same_reference(config, tuned):
    settings = config("dpo", preference={"start_from": tuned.path}, run={"save_every": 2})
    Path("run.yaml").write_text(settings.to_yaml())
    killed = python("-c", KILLED_WHILE_SAVING)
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


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_broken_weights_are_never_saved(config, objective):
    with pytest.raises(InputError, match=r"no longer finite. Nothing was saved"):
        ftnb.train(config(objective, train={"weight_decay": 1e40}, run={"save_every": 1}))
    assert not list(Path("run").glob("checkpoints/*"))


@pytest.mark.extended
def test_two_devices_learn_what_one_does(config, tuned, forked_children):
    settings = config("dpo", preference={"start_from": tuned.path}, data={"eval_size": 4}, fit={"recompute": "all"})
    one = ftnb.train(settings, run={"output": "one"})
    ftnb.train(settings, run={"time_limit": "0.001s"})
    two = ftnb.train(settings, fit={"devices": 2})
    assert [start["devices"] for start in two.metrics("start")] == [1, 2]
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    assert two.metrics("eval")[-1]["margin"] == pytest.approx(one.metrics("eval")[-1]["margin"], abs=1e-3)


@pytest.mark.extended
def test_the_command_line_finds_a_reward_in_the_current_folder_on_two_devices(config, cli):
    Path("mine.py").write_text(
        "def level(completions, level):\n    return [len(c) + n for c, n in zip(completions, level)]"
    )
    Path("run.yaml").write_text(config("grpo", train={"steps": 2}, data={"eval_size": 1}).to_yaml())
    done = cli("train", "run.yaml", "preference.rewards=mine:level,valid_json", "fit.devices=2")
    assert done.returncode == 0, done.stderr
    assert ftnb.Run("run").metrics()[-1]["reward_level"] > 0
    assert "Warning" not in done.stderr


@pytest.mark.parametrize(
    ("objective", "fits"),
    [(one, other) for one in ROWS for other in ROWS if one != other and (one, other) != ("grpo", "sft")],
)
def test_data_of_the_wrong_shape_is_refused_naming_the_objective_that_fits(config, objective, fits):
    rows = [{"messages": pair["prompt"]} for pair in PAIRS] if fits == "grpo" else ROWS[fits]
    with pytest.raises(InputError, match=f"(Set|suits?) objective={fits}"):
        ftnb.check(config(objective, rows))


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("sft", {"preference": {"beta": 0.2}}, "no effect with objective=sft"),
        ("dpo", {"preference": {"generations": 4}}, "set objective=grpo"),
        ("dpo", {"lora": {"dropout": 0.1}}, "lora.dropout"),
        ("dpo", {"method": "scratch"}, "no reference"),
        ("kto", {"train": {"batch_size": 1}}, "2 or more"),
        ("dpo", {"preference": {"start_from": "nowhere"}}, "nowhere does not exist"),
        ("grpo", {"preference": {"rewards": "exact_match"}}, "needs reference answers"),
        ("grpo", {"preference": {"rewards": "absent:reward"}}, "Can't import absent"),
        ("grpo", {"preference": {"rewards": lambda completions, solution: 0}}, "takes solution"),
        ("grpo", {"preference": {"reward_weights": [1, 2]}}, "one weight for each"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_before_the_weights(
    config, monkeypatch, objective, changes, message
):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)
    with pytest.raises(InputError, match=message):
        ftnb.train(config(objective, **changes))


@pytest.mark.parametrize(("objective", "name"), [("dpo", "dpo_orca_openai.jsonl"), ("kto", "kto_en_messages.json")])
@pytest.mark.extended_except_first
def test_real_files_train_as_they_are(config, shared, objective, name):
    data = {"path": shared / "data" / name, "max_length": 400, "too_long": "truncate", "max_bad": 1, "eval_size": 12}
    run = ftnb.train(config(objective, data=data, train={"steps": 2}, run={"report_time": "1s", "merge": True}))
    assert "Margin" in (run.path / "report.html").read_text()
    assert (run.path / "merged" / "config.json").exists()
    assert losses(run)[0] == pytest.approx(math.log(2) if objective == "dpo" else 0.5)
