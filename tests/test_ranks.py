"""Two ranks learn what one process learns. Real processes, over gloo on loopback."""

import json

import pytest
import torch
from families import published_model, save_published
from peft import PeftModel
from preferences import ROWS
from rank_cases import run_case
from rank_runs import Runs
from seeing import painted, save_seeing
from transformers import AutoConfig, AutoModelForCausalLM

from ftnb.run._folder import RunFolder

STRATEGIES = ["ddp", "fsdp"]
FULL = {"method": "full", "train.lr": 2e-4}
LEAN = {"fit.offload_activations": True, "fit.tile_tokens": 7, "fit.offload_embeddings": True}
LEARNING = {
    "lora": {},
    "qlora": {"model.quant": "4bit"},
    "full": FULL,
    "tied": FULL | {"model.name": "tied", "fit.recompute": "all"},
    "plain": {"model.quant": "4bit", "fit.tuned": False, "lora.dora": True, "lora.r": 1},
    "padded": {"model.name": "bloom", "data.shuffle": False},
    "experts": FULL | {"model.name": "experts"},
    "deep": {"model.name": "deep", "model.quant": "4bit", "lora.dora": True} | LEAN,
    "scratch": FULL | {"method": "scratch", "model.name": "wersa"},
}
ROUNDING = {
    "qlora-bf16": {"model.quant": "4bit", "model.precision": "bf16", "fit.recompute": "all"},
    "full-bf16": FULL | {"model.precision": "bf16"},
    "fp16": {"model.precision": "fp16"},
    "8bit-adam": FULL | {"train.optimizer": "adamw_8bit"},
}
SAMPLING = {"rewards": "preferences:letters", "generations": 4, "max_new_tokens": 6}
OBJECTIVES = {
    "dpo": ("dpo", {}),
    "dpo-full": ("dpo", FULL | {"model.name": "deep", "fit.micro_tokens": 4096} | LEAN),
    "kto": ("kto", {"model.quant": "4bit"}),
    "grpo": ("grpo", {"preference": SAMPLING}),
    "grpo-kl": ("grpo", FULL | {"preference": SAMPLING | {"beta": 0.1}}),
}
FAMILIES = {
    "qwen3_moe": {"model.quant": "4bit", "model.precision": "fp16"},
    "gemma4": FULL | {"model.precision": "fp16", "fit.recompute": "all"},
    "qwen3_5": {"model.quant": "4bit"},
}
RESUMES = [
    ("qlora", "one", "ddp"),
    ("qlora", "ddp", "one"),
    ("qlora", "fsdp", "fsdp"),
    ("qlora", "fsdp", "ddp"),
    ("tied", "one", "fsdp"),
    ("tied", "fsdp", "one"),
]


PICTURES = {"frozen-tower": {"model.quant": "4bit"}, "trained-tower": {"model.train_vision": True}}


def _some_with_pictures(folder):
    rows = [{"prompt": f"Row {n}?", "response": "Yes", "image": f"{n}.png" if n % 3 == 0 else None} for n in range(18)]
    for n in range(0, 18, 3):
        painted("red", n).save(folder / f"{n}.png")
    (folder / "pictures.json").write_text(json.dumps(rows))
    return str(folder / "pictures.json")


def _add_learning(runs, name, settings):
    for how in ("one", *STRATEGIES):
        runs.add(f"{name}-{how}", how, settings, overflow=name == "fp16")


def _add_objective(runs, name):
    objective, settings = OBJECTIVES[name]
    rows = runs.root / f"{objective}.json"
    rows.write_text(json.dumps(ROWS[objective]))
    settings = {"objective": objective, "data.path": str(rows), "data.eval_size": 3} | settings
    _add_learning(runs, name, settings)
    runs.add(f"{name}-resumed", "one", settings, stop_at=2)
    runs.add(f"{name}-resumed", "fsdp", settings)


def _add_resume(runs, name, first, then):
    settings = (LEARNING | ROUNDING)[name]
    runs.add(f"{name}-{first}-{then}", first, settings, stop_at=2)
    runs.add(f"{name}-{first}-{then}", then, settings, later=then == "one")


def _add_first_cases(runs):
    for name in ("lora", "qlora"):
        _add_learning(runs, name, LEARNING[name])
    _add_resume(runs, *RESUMES[0])
    runs.add("dropout", "ddp", {"lora.dropout": 0.5})
    runs.add("tight", "ddp", {"fit.micro_tokens": 4096}, room=90)
    runs.add("too-long", "ddp", {}, room=10)
    runs.add("int8", "fsdp", {"model.quant": "8bit"})
    runs.add("other-data", "ddp", {}, last_rank={"data.limit": 17})
    runs.add("missing", "ddp", {}, last_rank={"data.path": "nowhere.jsonl"})
    runs.add("diverged", "fsdp", FULL | {"train.weight_decay": 1e40})
    runs.add("signal", "fsdp", {}, fault="terminate")


def _add_further_cases(runs):
    for name, settings in (LEARNING | ROUNDING).items():
        if name not in ("lora", "qlora"):
            _add_learning(runs, name, settings)
    for name in OBJECTIVES:
        _add_objective(runs, name)
    for family, settings in FAMILIES.items():
        base = {"model.name": save_published(runs.root / family, published_model(family))}
        for how in ("one", "fsdp"):
            runs.add(f"{family}-{how}", how, base | settings)
    seer = {"model.name": save_seeing(runs.root / "seer", "gemma3"), "data.path": _some_with_pictures(runs.root)}
    for name, settings in PICTURES.items():
        _add_learning(runs, name, seer | {"data.columns.images": "image", "data.image_size": 64} | settings)
    for resume in [*RESUMES[1:], ("8bit-adam", "one", "fsdp"), ("8bit-adam", "fsdp", "one")]:
        _add_resume(runs, *resume)
    in_bf16 = FULL | {"model.name": "wersa", "model.precision": "bf16", "data.path": str(runs.root / "grpo.json")}
    for how in ("one", "fsdp"):
        runs.add(f"wersa-grpo-{how}", how, in_bf16 | {"objective": "grpo", "preference": SAMPLING})
    runs.add("offload", "fsdp", FULL | {"fit.cpu_offload": True})
    runs.add("widened", "fsdp", {"model.precision": "fp16"}, fault="nan")
    runs.add("limit", "fsdp", {"train.steps": 10_000, "run.time_limit": "3s"}, slow=0.05)


def _run_on_two_ranks(runs):
    """Runs the cases that were added since the last time, and gives what was printed."""
    done = runs.start("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0").finish()
    assert done.returncode == 0, done.stderr[-6000:]
    for case in runs.afterwards:
        run_case(**case)
    runs.for_ranks.clear()
    runs.afterwards.clear()
    return done.stdout


@pytest.fixture(scope="module")
def _first_runs(tmp_path_factory, tiny, sums):
    runs = Runs(tmp_path_factory.mktemp("ranks"), tiny, sums)
    _add_first_cases(runs)
    runs.printed = _run_on_two_ranks(runs)
    return runs


@pytest.fixture(scope="module")
def _further_runs(_first_runs):
    _add_further_cases(_first_runs)
    _run_on_two_ranks(_first_runs)


@pytest.fixture
def runs(_first_runs, request):
    """Only an extended test has the further cases."""
    if request.node.get_closest_marker("extended"):
        request.getfixturevalue("_further_runs")
    return _first_runs


@pytest.mark.parametrize("how", STRATEGIES)
@pytest.mark.parametrize("name", LEARNING | PICTURES)
@pytest.mark.extended_except("lora", "qlora")
def test_two_ranks_learn_what_one_does(runs, name, how):
    runs.assert_same(f"{name}-{how}", f"{name}-one")
    (start,), (alone,) = runs.events(f"{name}-{how}", "start"), runs.events(f"{name}-one", "start")
    assert (start["devices"], start["strategy"]) == (2, how)
    for key in ("path", "parameters", "trainable_parameters", "first_rows"):
        assert start[key] == alone[key]
    assert runs.seen(f"{name}-{how}", 0)["checksum"] == runs.seen(f"{name}-{how}", 1)["checksum"]


@pytest.mark.parametrize("how", STRATEGIES)
def test_those_runs_were_uneven_and_moved_the_weights(runs, how):
    first, second = (runs.seen(f"lora-{how}", rank)["passes"] for rank in (0, 1))
    assert (first[4], second[4]) == (1, 0)
    assert any(a != b and a and b for a, b in zip(first, second, strict=True))
    assert max(weight.abs().max() for name, weight in runs.weights(f"lora-{how}").items() if "lora_B" in name) > 2e-3


@pytest.mark.parametrize("how", STRATEGIES)
@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.extended
def test_sixteen_bits_and_eight_bit_adam_differ_only_by_rounding(runs, name, how):
    runs.assert_same(f"{name}-{how}", f"{name}-one", tolerance=0.02)
    assert {weight.dtype for weight in runs.weights(f"{name}-{how}").values()} == {torch.float32}


@pytest.mark.parametrize("how", STRATEGIES)
@pytest.mark.extended
def test_an_overflow_on_one_rank_lowers_the_scale_on_both(runs, how):
    first, second = (runs.seen(f"fp16-{how}", rank)["scales"] for rank in (0, 1))
    assert first == second and first[1] < first[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extended
def test_packed_experts_shared_keys_towers_and_mixers_can_be_sharded(runs, family):
    runs.assert_same(f"{family}-fsdp", f"{family}-one", tolerance=0.02)
    (start,), (alone,) = (runs.events(f"{family}-{how}", "start") for how in ("fsdp", "one"))
    assert (start["path"], start["parameters"]) == ("tuned", alone["parameters"])


@pytest.mark.extended
def test_a_forward_overflow_on_one_rank_moves_both_to_fp32(runs):
    starts = [(event["step"], event["precision"]) for event in runs.events("widened", "start")]
    assert starts == [(0, "fp16"), (2, "fp16"), (2, "fp32")]  # the second is scaled
    runs.assert_same("widened", "lora-one", tolerance=0.02)


@pytest.mark.parametrize("name", ["lora", "qlora", "full", "qlora-bf16"])
@pytest.mark.extended_except("lora", "qlora")
def test_a_sharded_rank_holds_half_of_all_but_a_frozen_embedding_and_head(runs, name, tiny):
    alone, config = runs.seen(f"{name}-one", 0), AutoConfig.from_pretrained(tiny)
    frozen = 0 if name == "full" else (2 * config.vocab_size + 1) * config.hidden_size * (2 if "bf16" in name else 4)
    for seen in (runs.seen(f"{name}-fsdp", rank) for rank in (0, 1)):
        assert seen["weight_bytes"] == pytest.approx((alone["weight_bytes"] + frozen) / 2, rel=0.01)
        assert seen["state_bytes"] == pytest.approx(alone["state_bytes"] / 2, rel=0.01)


@pytest.mark.parametrize("how", [*STRATEGIES, "resumed"])
@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.extended
def test_so_they_do_with_every_objective(runs, name, how):
    runs.assert_same(f"{name}-{how}", f"{name}-one")


@pytest.mark.extended
def test_shards_in_bf16_sample_from_wersas_state_as_one_process_does(runs):
    sharded, alone = (runs.events(f"wersa-grpo-{how}", "step") for how in ("fsdp", "one"))
    assert len(sharded) == 6
    assert sharded[0]["reward"] == pytest.approx(alone[0]["reward"], rel=0.1)


@pytest.mark.extended
def test_cpu_offload(runs):
    runs.assert_same("offload", "full-one")


@pytest.mark.parametrize("name, first, then", RESUMES)
@pytest.mark.extended_except_first
def test_a_resume_on_other_devices_matches_an_unbroken_run(runs, name, first, then):
    assert [start["step"] for start in runs.events(f"{name}-{first}-{then}", "start")] == [0, 2]
    runs.assert_same(f"{name}-{first}-{then}", f"{name}-one")


@pytest.mark.parametrize("name", ["8bit-adam-one-fsdp", "8bit-adam-fsdp-one"])
@pytest.mark.extended
def test_eight_bit_adam_is_replaced_with_a_notice_and_its_state_converted(runs, name):
    runs.assert_same(name, "8bit-adam-one", tolerance=2e-3)
    assert sum("adamw takes its place" in text for text in runs.notices(name)) == 1


@pytest.mark.extended
def test_stock_libraries_load_what_shards_saved(runs, tiny):
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), runs.root / "lora-fsdp/adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    tied = AutoModelForCausalLM.from_pretrained(runs.root / "tied-fsdp/checkpoints/step-6")
    assert tied.lm_head.weight is tied.model.embed_tokens.weight and tied.config.architectures == ["Qwen2ForCausalLM"]
    kinds = {path.suffix for path in (runs.root / "tied-fsdp/checkpoints").rglob("*") if path.is_file()}
    assert kinds <= {".safetensors", ".json", ".yaml", ".jinja"}


def test_ranks_draw_different_dropout(runs):
    assert not set(runs.seen("dropout", 0)["noise"]) & set(runs.seen("dropout", 1)["noise"])


def test_one_rank_out_of_memory_cuts_its_share_again(runs):
    runs.assert_same("tight", "lora-one")
    assert any(text.startswith("Rank 1: Out of memory") for text in runs.notices("tight"))


def test_an_example_too_long_for_one_rank_saves_and_is_named(runs):
    assert "The example at" in runs.seen("too-long", 0)["error"]
    status = RunFolder(runs.root / "too-long").status()
    assert (status.state, status.checkpoint) == ("failed", 2)


@pytest.mark.parametrize(
    "name, message",
    [
        ("int8", "int8 weights can't be sharded"),
        ("other-data", "Ranks 0 and 1 differ in the data"),
        ("missing", "nowhere.jsonl"),
        ("diverged", "no longer finite"),
    ],
)
def test_the_leader_refuses_and_the_other_exits_with_2(runs, name, message):
    assert message in runs.seen(name, 0)["error"]
    assert runs.seen(name, 1)["error"] == 2


@pytest.mark.parametrize("name, reason", [("limit", "the time limit is near"), ("signal", "asked to terminate")])
@pytest.mark.extended_except("signal")
def test_both_ranks_pause_at_the_same_step(runs, name, reason):
    status = RunFolder(runs.root / name).status()
    assert (status.state, status.reason) == ("paused", reason)
    assert runs.seen(name, 0)["step"] == runs.seen(name, 1)["step"] == status.checkpoint


def test_one_rank_reports_for_both(runs):
    assert runs.printed.count(f"Saving to {runs.root / 'lora-ddp'}\n") == 1
    assert [event["step"] for event in runs.events("lora-ddp", "step")] == [1, 2, 3, 4, 5, 6]
    assert {event["rank"] for event in runs.events("lora-ddp", "memory")} == {0, 1}
