import json

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, Qwen3MoeConfig

import ftnb
from ftnb._architecture import model_config
from ftnb.data._examples import Entry, Example, Examples, write_examples
from ftnb.engine import _choose, _shell, _trace
from ftnb.engine._demand import Demand
from ftnb.engine._fit import Fit
from ftnb.engine._memory import Estimator, loaded_bytes
from ftnb.engine._prove import random_examples, real_peak
from ftnb.engine._search import search, spare
from ftnb.hardware._machine import GIB, Gpu, Hardware
from ftnb.hardware._named import named_machine
from ftnb.models._load import skeleton
from ftnb.models._tiny import save_tiny

SIZES = {"num_hidden_layers": 5, "intermediate_size": 192, "vocab_size": 2048}
FAMILIES = {
    "llama": {},
    "gemma3_text": {
        "sliding_window": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    },
    "gpt_neox": {},
    "bloom": {},  # takes the padded path
}
ROWS = {"short": ((40, 40, 40), Fit(120, 0)), "long": ((800, 800), Fit(800, 3))}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return {name: save_tiny(tmp_path_factory.mktemp(name), name, **SIZES, **more) for name, more in FAMILIES.items()}


def assert_planned_as_run(name, rows, method="lora", quant="none", precision="bf16", fit=None, **settings):
    lengths, dials = ROWS[rows]
    config = ftnb.Config(
        method=method,
        model={"name": name, "quant": quant, "precision": precision},
        fit={"devices": 1, "strategy": "ddp", **(fit or {})},
        **settings,
    )
    architecture, demand = model_config(config), Demand(lengths, lengths[0], lengths[0])
    planned = Estimator(architecture).memory(config, Hardware(), demand, dials).peak
    real = real_peak(config, Hardware(), dials, random_examples(lengths))
    assert planned == pytest.approx(real, rel=0.1)
    assert _choose.generous_bound(config, skeleton(config, architecture), dials.micro_tokens, lengths[0]) > real


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("method", "quant"), [("lora", "none"), ("lora", "4bit"), ("full", "none")])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_neox"])
def test_planned_memory_is_within_a_tenth_of_real(family, name, method, quant, rows):
    assert_planned_as_run(family[name], rows, method, quant, precision="bf16" if rows == "short" else "fp32")


@pytest.mark.parametrize(
    "settings",
    [
        {"quant": "8bit"},
        {"quant": "4bit", "lora": {"dora": True}},
        {"lora": {"dropout": 0.1, "targets": ["q_proj", "layers.3.mlp.up_proj"]}},
        {"method": "full", "train": {"optimizer": "adamw_8bit"}},
        {"fit": {"tuned": False}},
    ],
    ids=str,
)
def test_the_plan_follows_other_settings(family, settings):
    assert_planned_as_run(family["llama"], "short", **settings)


def test_the_plan_follows_the_padded_path(family):
    assert_planned_as_run(family["bloom"], "short")


@pytest.fixture(scope="module")
def eight_b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def estimator(eight_b):
    return Estimator(model_config(ftnb.Config(model=eight_b)))  # which keeps its traces


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (named_machine("p100"), ("4bit", "fp16", 1, "ddp")),
        (named_machine("t4"), ("4bit", "fp16", 1, "ddp")),
        (named_machine("2xt4"), ("none", "fp16", 2, "fsdp")),
        (Hardware(named_machine("2xt4").gpus, ram=12 * GIB), ("4bit", "fp16", 2, "ddp")),  # no room to load and shard
        (named_machine("a100"), ("none", "bf16", 1, "ddp")),
        (Hardware(ram=64 * GIB, cpu_bf16=True), ("none", "bf16", 1, "ddp")),
        (Hardware(ram=24 * GIB), ("4bit", "fp32", 1, "ddp")),
    ],
    ids=["p100", "t4", "2xt4", "2xt4, small host", "a100", "large cpu", "small cpu"],
)
def test_each_machine_gets_the_least_lossy_then_the_fastest(eight_b, estimator, machine, expected):
    config, demand = ftnb.Config(model=eight_b), Demand((512,) * 8, 512, 512)
    choice = search(config, estimator, machine, demand)
    chosen, fit = choice.config, choice.fit
    assert (chosen.model.quant, chosen.model.precision, chosen.fit.devices, chosen.fit.strategy) == expected
    assert choice.memory.fits
    assert fit.micro_tokens >= 1024
    if fit.recompute:
        fewer = estimator.memory(chosen, machine, demand, Fit(fit.micro_tokens, fit.recompute - 1))
        assert fewer.needed > fewer.capacity / (1 if machine.gpus else 2)


@pytest.mark.parametrize(
    ("model", "gpu", "fits", "quant", "trained"),
    [
        ("llama-3.1-8b", "t4", True, "4bit", 41_943_040),
        ("qwen3-14b", "t4", True, "4bit", 64_225_280),
        ("qwq-32b", "t4", False, "4bit", 134_217_728),
        ("qwq-32b", "8xh200", True, "none", 134_217_728),
    ],
)
def test_real_shapes(shared, model, gpu, fits, quant, trained):
    plan = ftnb.plan(model=shared / "shapes" / model, gpu=gpu)
    assert (plan.fits, plan.quant, plan.trainable_parameters) == (fits, quant, trained)
    assert bool(plan.advice) != fits


def test_the_advised_length_is_the_longest_that_fits_and_takes_few_traces(eight_b, estimator, monkeypatch):
    traces, record = [], _trace._record
    monkeypatch.setattr(_trace, "_record", lambda *arguments: traces.append(1) or record(*arguments))
    advice = ftnb.plan(model=eight_b, gpu="t4", data={"max_length": 32768}).advice
    assert len(traces) <= 7 and advice[-1] == "a machine such as a100"
    length, config, t4 = (
        int(advice[0].removeprefix("data.max_length=")),
        ftnb.Config(model=eight_b),
        named_machine("t4"),
    )
    assert search(config, estimator, t4, Demand((length,) * 8, length, length)).memory.fits
    assert spare(config, estimator, t4, Demand((length + 128,) * 8, length + 128, length + 128)) < 0


def test_a_mixtures_experts_are_counted_unquantised_and_the_user_is_told(examples, tmp_path):
    Qwen3MoeConfig(num_hidden_layers=3).save_pretrained(tmp_path / "mixture")
    machine = named_machine("a100")
    config, *_, notices = choose(str(tmp_path / "mixture"), examples, machine, **{"model.quant": "4bit"})
    assert "experts unquantised" in notices
    architecture = model_config(config)
    shapes = skeleton(config, architecture)
    assert loaded_bytes(shapes, config) == pytest.approx(Estimator(architecture).weights(config, machine), rel=0.002)
    assert loaded_bytes(shapes, config) > 1.9 * shapes.num_parameters()


def test_a_host_too_small_to_load_a_sharded_model_is_warned_of(eight_b, examples):
    machine = Hardware(named_machine("8xh200").gpus, ram=32 * GIB)
    assert "host RAM" in choose(eight_b, examples, machine, method="full", fit={"strategy": "fsdp"})[-1]


def test_wersa_from_scratch_is_planned_as_run(tiny):
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 128}
    config = ftnb.Config(
        method="scratch",
        model={"name": "wersa", "tokenizer": tiny, "overrides": sizes, "quant": "none", "precision": "fp32"},
        data={"max_length": 512},
        train={"batch_size": 2},
        fit={"micro_tokens": 512, "recompute": 2},
    )
    plan = ftnb.plan(config)
    assert plan.fits and plan.download_gib == 0, plan
    real = real_peak(config, Hardware(), Fit(512, 2), random_examples([512, 512]))
    assert plan.peak_gib * GIB == pytest.approx(real, rel=0.1)


def test_the_command_answers_in_json_and_exits_0_when_it_doesnt_fit(cli, eight_b):
    done = cli("plan", f"model={eight_b}", "model.quant=none", "train.steps=5000", "--gpu", "t4", "--json")
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"], plan["advice"][0]) == (0, False, "model.quant=4bit")
    assert plan["weights_gib"] == pytest.approx(8.03e9 * 2 / GIB, rel=0.001)
    assert plan["peak_gib"] == pytest.approx(sum(plan["memory_gib"].values()))
    assert plan["tokens"] == 5000 * 8 * 2048
    assert all(launches * 12 > hours for launches, hours in zip(plan["launches"], plan["hours"], strict=True))
    assert ftnb.Config(fit=plan["fit"]).fit.recompute == 32


def test_a_terminal_without_unicode_gets_escapes(cli, eight_b):
    done = cli("plan", f"model={eight_b}", "--gpu", "t4", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "\\xd7" in done.stdout


def test_training_does_what_was_planned(tiny, sums):
    settings = {"model": {"name": tiny, "quant": "4bit"}, "data": sums, "train": {"epochs": 1.5, "batch_size": 5}}
    before = torch.get_rng_state()
    plan = ftnb.plan(**settings)
    assert torch.get_rng_state().equal(before)
    run = ftnb.train(**settings)
    (start,), steps = run.metrics("start"), run.metrics()
    assert (plan.steps, plan.tokens) == (len(steps), sum(step["tokens"] for step in steps))
    for key in ("quant", "precision", "trainable_parameters"):
        assert getattr(plan, key) == start[key]
    assert (plan.fit["micro_tokens"], plan.fit["recompute"]) == (start["micro_tokens"], start["recompute"])


def test_a_run_that_cant_fit_stops_before_its_weights(tiny, sums, tmp_path):
    LlamaConfig(hidden_size=2**15, intermediate_size=2**18, num_hidden_layers=200).save_pretrained(tmp_path / "huge")
    with pytest.raises(ftnb.InputError, match=r"doesn't fit: it needs [\d.]+ GiB.*It would with"):
        ftnb.train(model={"name": tmp_path / "huge", "tokenizer": tiny}, data=sums)


@pytest.fixture
def examples(tmp_path):
    ids = np.arange(500)
    write_examples(tmp_path, [Entry(Example(ids, ids), f"row {row}", row) for row in range(8)])
    return Examples(tmp_path)


def choose(name, examples, machine, stored=None, **settings):
    config, notices = ftnb.Config(model=name).replace(**settings), []
    return *_choose.choose(config, model_config(config), machine, examples, stored, notices.append), " ".join(notices)


def test_both_dials_set_by_hand_overrule_the_plan(eight_b, examples):
    small = Hardware((Gpu("small", (8, 0), 6 * GIB),))
    _, fit, _, notices = choose(eight_b, examples, small, fit={"micro_tokens": 300, "recompute": "all"})
    assert fit == Fit(300, 32) and "Trying anyway" in notices


def test_a_resume_keeps_its_quantisation_on_a_larger_card(eight_b, examples):
    stored = ftnb.Config(model={"quant": "4bit", "precision": "fp16"})
    config, *_ = choose(eight_b, examples, named_machine("h100"), stored)
    assert (config.model.quant, config.model.precision) == ("4bit", "fp16")


def test_a_model_that_cant_be_traced_gets_cautious_settings(eight_b, examples, monkeypatch):
    monkeypatch.setattr(_shell, "_make_fake", lambda model: [][0])
    config, fit, trained, notices = choose(eight_b, examples, named_machine("t4"))
    assert (config.model.quant, fit, trained) == ("4bit", Fit(2048, 32), 41_943_040)
    assert "can't be planned (IndexError" in notices
    plan = ftnb.plan(model=eight_b, gpu="t4")
    assert plan.fits is None and "cautious" in repr(plan) and "cautious" in plan._repr_html_()


def test_a_toy_is_not_traced(tiny, examples, monkeypatch):
    monkeypatch.setattr(_choose, "planned", lambda *_: pytest.fail("traced"))
    assert choose(tiny, examples, Hardware())[1] == Fit(4096, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": "0xt4"}, "not a GPU"),
        ({"gpu": -3}, "not a GPU"),
        ({"gpu": "p100", "model.quant": "8bit"}, "Use model.quant=4bit"),
        ({"lora": {"targets": ["q_porj"]}}, "Did you mean q_proj"),
        ({"data": "missing.jsonl"}, "missing.jsonl"),
    ],
)
def test_bad_input(tiny, settings, message):
    with pytest.raises(ftnb.InputError, match=message):
        ftnb.plan(model=tiny, **settings)
