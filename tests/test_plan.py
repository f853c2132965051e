import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from stock import spec_of
from transformers import LlamaConfig, Qwen3MoeConfig

import ftnb
from ftnb.config._learning import TrainSettings
from ftnb.config._objectives import Workload
from ftnb.data._groups import CacheEntry, Example, Group, Groups, write_groups
from ftnb.diagnosis._measurements import random_examples, real_peak
from ftnb.distributed._own_rows import OwnRows
from ftnb.hardware._machine import GIB, Gpu, Hardware
from ftnb.hardware._named import named_machine
from ftnb.launch._length import plan_request
from ftnb.models._load import load_model
from ftnb.models._spec import meta_model, weight_bytes
from ftnb.models._tiny import save_tiny
from ftnb.planner import _trace
from ftnb.planner._advice import longest_that_fits
from ftnb.planner._choose import choose, generous_bound
from ftnb.planner._fake_model import FakeModel
from ftnb.planner._memory import Estimator, kept_estimator
from ftnb.planner._search import candidates, search, spare
from ftnb.planner._worst_case import WorstCaseBatch, assumed_worst_case, worst_case
from ftnb.scoring._kernels import KERNELS, KernelConfig
from ftnb.scoring._memory_settings import MemorySettings
from ftnb.training._schedule import StepSchedule
from ftnb.training._setup import Setup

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
ROWS = {"short": ((40, 40, 40), MemorySettings(120, 0)), "long": ((800, 800), MemorySettings(800, 3))}
TILED = {"tiled": ((800, 800), MemorySettings(800, 5, tile_tokens=100))}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return {name: save_tiny(tmp_path_factory.mktemp(name), name, **SIZES, **more) for name, more in FAMILIES.items()}


def request_of(config):
    return plan_request(config, spec_of(config))


def assert_planned_as_run(name, rows, method="lora", quant="none", precision="bf16", fit=None, **settings):
    lengths, dials = (ROWS | TILED)[rows]
    config = ftnb.Config(
        method=method,
        model={"name": name, "quant": quant, "precision": precision},
        fit={"devices": 1, "strategy": "ddp", **(fit or {})},
        **settings,
    )
    (setup,), worst = candidates(request_of(config), Hardware()), WorstCaseBatch(lengths, lengths[0], lengths[0])
    planned = Estimator().memory(setup, Hardware(), worst, dials).peak
    real = real_peak(setup, Hardware(), dials, random_examples(lengths))
    assert planned == pytest.approx(real, rel=0.1)
    assert generous_bound(setup.model.lora, meta_model(setup.model), dials.micro_tokens, lengths[0]) > real


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("method", "quant"), [("lora", "none"), ("lora", "4bit"), ("full", "none")])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_neox"])
@pytest.mark.extended_except_first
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
@pytest.mark.extended_except_first
def test_the_plan_follows_other_settings(family, settings):
    assert_planned_as_run(family["llama"], "short", **settings)


@pytest.mark.parametrize("recompute", [0, 5])
@pytest.mark.parametrize("gpu", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.extended_except_first
def test_a_tree_needs_no_more_than_was_planned_for_its_micro_batch(family, recompute, gpu, monkeypatch, tmp_path):
    setup, memory = Setup(spec_of(ftnb.Config(model=family["llama"]))), MemorySettings(1200, recompute)
    tree = random_examples([630] * 16, prefix=600)
    write_groups(tmp_path, [CacheEntry(Group([one]), row) for row, one in enumerate(tree)])
    worst = worst_case(Groups(tmp_path), StepSchedule([1] * 16, TrainSettings(batch_size=16)), Workload())
    planned = Estimator().memory(setup, Hardware(), worst, memory).peak
    monkeypatch.setattr("ftnb.training._setup.best_kernels", lambda *_: KernelConfig(gpu=gpu))
    unshared = [Example(one.ids, np.where(np.arange(630) < 600, -100, one.ids)) for one in tree]
    assert 0.6 * planned < real_peak(setup, Hardware(), memory, unshared) < 1.1 * planned


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.extended_except("llama")
def test_the_plan_follows_tiles(family, name):
    assert_planned_as_run(family[name], "tiled", precision="fp32")


def test_the_plan_follows_the_padded_path(family):
    assert_planned_as_run(family["bloom"], "short")


@pytest.fixture(scope="module")
def eight_b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def estimator(eight_b):
    with kept_estimator(request_of(ftnb.Config(model=eight_b)).model) as kept:
        return kept


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (named_machine("p100"), ("4bit", "fp16", 1, "ddp")),
        (named_machine("t4"), ("4bit", "fp16", 1, "ddp")),
        (named_machine("2xt4"), ("4bit", "fp16", 2, "ddp")),  # shards would fit, but wait for PCIe
        (Hardware((Gpu("A100", (8, 0), 14 * GIB),) * 2, ram=12 * GIB), ("none", "bf16", 2, "fsdp")),
        (named_machine("a100"), ("none", "bf16", 1, "ddp")),
        (Hardware(ram=64 * GIB, cpu_bf16=True), ("none", "bf16", 1, "ddp")),
        (Hardware(ram=24 * GIB), ("4bit", "fp32", 1, "ddp")),
    ],
    ids=["p100", "t4", "2xt4", "fast link, small host", "a100", "large cpu", "small cpu"],
)
@pytest.mark.extended_except(named_machine("t4"), named_machine("a100"))
def test_each_machine_gets_the_least_lossy_then_the_fastest(eight_b, estimator, machine, expected):
    config, demand = ftnb.Config(model=eight_b), WorstCaseBatch((512,) * 8, 512, 512)
    choice = search(request_of(config), estimator, machine, demand)
    chosen, fit = choice.setup, choice.fit
    assert (chosen.model.quant, chosen.model.precision, chosen.devices, chosen.strategy) == expected
    assert choice.memory.fits
    assert fit.micro_tokens >= 1024
    if fit.recompute:
        fewer = estimator.memory(chosen, machine, demand, MemorySettings(fit.micro_tokens, fit.recompute - 1))
        assert fewer.needed > fewer.capacity / (1 if machine.gpus else 2)


@pytest.mark.parametrize(("gpu", "tokens"), [("t4", 64), ("t4", 512), ("a100", 64)])
@pytest.mark.extended_except_first
def test_only_memory_that_nothing_else_wants_keeps_weights_unpacked(eight_b, estimator, gpu, tokens, monkeypatch):
    request = request_of(ftnb.Config(model={"name": eight_b, "quant": "4bit"}))
    arguments = request, estimator, named_machine(gpu), WorstCaseBatch((tokens,) * 8, tokens, tokens)
    choice = search(*arguments)
    monkeypatch.setitem(vars(KERNELS["unpacked_weights"]), "available", lambda target: False)
    assert search(*arguments).fit == replace(choice.fit, spare_bytes=0)
    every_matrix = 2 * 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    if gpu == "a100":
        assert choice.fit.spare_bytes == every_matrix
    elif choice.fit.recompute:
        assert (tokens, choice.fit.spare_bytes) == (512, 0)
    else:
        assert 0 < choice.fit.spare_bytes < every_matrix
        assert choice.memory.needed < 0.96 * choice.memory.capacity


@pytest.mark.parametrize(
    ("model", "gpu", "fits", "quant", "trained"),
    [
        ("llama-3.1-8b", "t4", True, "4bit", 41_943_040),
        ("qwen3-14b", "t4", True, "4bit", 64_225_280),
        ("qwq-32b", "t4", False, "4bit", 134_217_728),
        ("qwq-32b", "8xh200", True, "none", 134_217_728),
    ],
)
@pytest.mark.extended_except("llama-3.1-8b")
def test_real_shapes(shared, model, gpu, fits, quant, trained):
    plan = ftnb.plan(model=shared / "shapes" / model, gpu=gpu)
    assert (plan.fits, plan.quant, plan.trainable_parameters) == (fits, quant, trained)
    assert bool(plan.advice) != fits


@pytest.mark.extended
def test_the_advised_length_is_the_longest_that_fits_and_takes_few_traces(eight_b, estimator, monkeypatch):
    traces, record = [], _trace._record
    monkeypatch.setattr(_trace, "_record", lambda *arguments: traces.append(1) or record(*arguments))
    fit = {"offload_activations": False, "offload_embeddings": False, "tile_tokens": 0}
    config, t4 = request_of(ftnb.Config(model=eight_b, fit=fit)), named_machine("t4")
    length = longest_that_fits(config, Estimator(), t4, WorstCaseBatch((32768,) * 8, 32768, 32768))
    assert len(traces) <= 7
    assert_longest(length, config, estimator, t4)


def assert_longest(length, config, estimator, machine):
    assert search(config, estimator, machine, WorstCaseBatch((length,) * 8, length, length)).memory.fits
    assert spare(config, estimator, machine, WorstCaseBatch((length + 128,) * 8, length + 128, length + 128)) < 0


@pytest.mark.extended
def test_where_the_host_is_the_limit_the_advice_names_a_larger_one(eight_b, estimator):
    advice = ftnb.plan(model=eight_b, gpu="colab", data={"max_length": 57344}).advice
    assert advice[-1].endswith("as Kaggle's has")
    length = int(advice[0].removeprefix("data.max_length="))
    assert_longest(length, request_of(ftnb.Config(model=eight_b)), estimator, named_machine("colab"))


@pytest.mark.parametrize(("quant", "bytes_a_weight"), [("4bit", 0.54), ("8bit", 2)])
@pytest.mark.extended_except_first
def test_a_mixtures_experts_are_counted_as_they_are_held(tmp_path, quant, bytes_a_weight):
    Qwen3MoeConfig(num_hidden_layers=3, vocab_size=1024).save_pretrained(tmp_path / "mixture")
    machine = named_machine("a100")
    choice, notices = chosen(str(tmp_path / "mixture"), machine, **{"model.quant": quant})
    assert ("experts unquantised" in notices) == (quant == "8bit")
    size = weight_bytes(shapes := meta_model(choice.setup.model), choice.setup.model)
    assert size == pytest.approx(Estimator().weights(choice.setup, machine), rel=0.003)
    assert size == pytest.approx(bytes_a_weight * shapes.num_parameters(), rel=0.03)


@pytest.mark.parametrize(
    ("model", "gpu", "tokens"),
    [
        ("gemma-3-4b", "t4", 2048),
        ("gpt-oss-20b", "t4", 1024),
        ("qwen3-30b-a3b", "2xt4", 2048),
        ("qwen3-14b", "colab", 16384),
        ("qwq-32b", "kaggle", 2048),
    ],
)
@pytest.mark.extended
def test_todays_models_fit_free_cards(shared, model, gpu, tokens):
    assert ftnb.plan(model=shared / "shapes" / model, gpu=gpu, data={"max_length": tokens}).fits


@pytest.mark.extended
def test_a_long_row_is_offloaded_and_its_platform_named(eight_b):
    plan = ftnb.plan(model=eight_b, gpu="t4", data={"max_length": 57344})
    assert plan.fits and plan.fit["offload_activations"] and plan.fit["tile_tokens"]
    assert "Colab's 12 GiB is too little, and Kaggle's 27 GiB is enough" in repr(plan)
    assert ftnb.Config(fit=plan.fit).fit.offload_activations == plan.fit["offload_activations"]


@pytest.mark.parametrize("quant", ["none", "4bit"])
def test_a_rank_never_holds_the_whole_model_while_it_loads(tmp_path, quant):
    name = save_tiny(tmp_path, num_hidden_layers=24)
    spec, cpu = (
        spec_of(ftnb.Config(model={"name": name, "quant": quant, "precision": "bf16"}, lora={"r": 1})),
        torch.device("cpu"),
    )
    held, own = [], OwnRows(1, 8, cpu)
    for on_weight in (None, own.take):
        model = load_model(spec, cpu, on_weight=on_weight)
        held.append(
            sum(
                weight.untyped_storage().nbytes()
                for weight in model.get_decoder().layers.parameters()
                if not weight.requires_grad
            )
        )
    assert held[1] < held[0] / 8


def test_a_host_too_small_to_save_a_sharded_model_is_warned_of(eight_b):
    machine = Hardware(named_machine("8xh200").gpus, ram=32 * GIB)
    assert "host RAM" in chosen(eight_b, machine, method="full", fit={"strategy": "fsdp"})[-1]


@pytest.mark.extended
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
    real = real_peak(Setup(spec_of(config)), Hardware(), MemorySettings(512, 2), random_examples([512, 512]))
    assert plan.peak_gib * GIB == pytest.approx(real, rel=0.1)


@pytest.mark.extended
def test_the_command_answers_in_json_and_exits_0_when_it_doesnt_fit(cli, eight_b):
    done = cli("plan", f"model={eight_b}", "model.quant=none", "train.steps=5000", "--gpu", "t4", "--json")
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"], plan["advice"][0]) == (0, False, "model.quant=4bit")
    assert plan["peak_gib"] == pytest.approx((8.03e9 * 2 + 41_943_040 * 4) / GIB, rel=0.001)  # while it loads
    assert plan["peak_gib"] == pytest.approx(sum(plan["memory_gib"].values()))
    assert plan["tokens"] == 5000 * 8 * 2048
    assert all(launches * 12 > hours for launches, hours in zip(plan["launches"], plan["hours"], strict=True))
    assert ftnb.Config(fit=plan["fit"]).fit.recompute == 32


@pytest.mark.extended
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


@pytest.mark.extended
def test_a_run_that_cant_fit_stops_before_its_weights(tiny, sums, tmp_path):
    LlamaConfig(hidden_size=2**15, intermediate_size=2**18, num_hidden_layers=200).save_pretrained(tmp_path / "huge")
    with pytest.raises(ftnb.InputError, match=r"doesn't fit: it needs [\d.]+ GiB.*It would with"):
        ftnb.train(model={"name": tmp_path / "huge", "tokenizer": tiny}, data=sums)


def chosen(name, machine, **settings):
    request, notices = request_of(ftnb.Config(model=name).replace(**settings)), []
    return choose(request, machine, assumed_worst_case(500, 8), notices.append), " ".join(notices)


def test_both_dials_set_by_hand_overrule_the_plan(eight_b):
    small = Hardware((Gpu("small", (8, 0), 6 * GIB),))
    choice, notices = chosen(eight_b, small, fit={"micro_tokens": 300, "recompute": "all"})
    assert (choice.fit.micro_tokens, choice.fit.recompute) == (300, 32) and "Trying anyway" in notices


@pytest.mark.parametrize(("objective", "sequences", "length"), [("dpo", 2, 512), ("kto", 1, 512), ("grpo", 8, 768)])
@pytest.mark.extended
def test_each_objective_is_planned_with_its_own_sequences(eight_b, objective, sequences, length):
    settings = {"model": eight_b, "gpu": "t4", "data.max_length": 512, "train.steps": 10}
    plan = ftnb.plan(objective=objective, **settings)
    assert plan.fits and plan.tokens == 10 * 8 * sequences * length
    assert plan.hours[0] > 1.2 * sequences * ftnb.plan(**settings).hours[0]


def test_a_model_that_cant_be_traced_gets_cautious_settings(eight_b, monkeypatch):
    eight_b = shutil.copytree(eight_b, "never-traced")
    monkeypatch.setattr(FakeModel, "__init__", lambda *_: [][0])
    choice, notices = chosen(eight_b, named_machine("t4"))
    assert (choice.setup.model.quant, choice.fit, choice.trained_parameters) == (
        "4bit",
        MemorySettings(2048, 32),
        41_943_040,
    )
    assert "can't be planned (IndexError" in notices
    plan = ftnb.plan(model=eight_b, gpu="t4")
    assert plan.fits is None and "cautious" in repr(plan) and "cautious" in plan._repr_html_()


def test_a_toy_is_not_traced(tiny):
    choice, notices = chosen(tiny, Hardware())
    assert (choice.fit, choice.memory, notices) == (MemorySettings(4096, 0), None, "")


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
