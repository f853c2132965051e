"""Whole runs on pictures: what is learned, a kill, each objective, and the model afterwards."""

import os
import shutil
import signal
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest
import torch
from processes import python
from safetensors.torch import load_file
from seeing import SEEING, colour_rows, painted, real_template, save_seeing, stock_pair
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

import ftnb
from ftnb import InputError

QUICK = {"train": {"steps": 3, "batch_size": 4, "lr": 1e-2}, "run": {"output": "run", "report_time": 0}}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("seer"), "idefics3")


@pytest.fixture(scope="module")
def painter(seer, tmp_path_factory):
    """A run that has learned three colours, and whose cache has gone."""
    folder = tmp_path_factory.mktemp("painter")
    data = {"path": colour_rows(36), "image_size": 128, "eval_size": 6, "cache_dir": folder / "cache"}
    run = ftnb.train(
        model={"name": seer, "precision": "fp32", "train_vision": True},
        data=data,
        train={"lr": 3e-3, "epochs": 25},
        run={"output": folder / "run", "report_time": "1m"},
    )
    shutil.rmtree(folder / "cache")
    return run


def weights(run):
    return load_file(*run.result.glob("*model.safetensors"))


@pytest.mark.extended
def test_it_learns_and_every_way_of_asking_takes_pictures(painter):
    found = painter.evaluate()
    assert found["after"]["exact_match"] == 1 > found["before"]["exact_match"]
    assert (painter.path / "report.html").read_text().count("data:image/jpeg") >= 6
    new = colour_rows(3, first=100)
    Path("new").mkdir()
    for at, row in enumerate(new):
        row["image"].save(f"new/{at}.png")
    pd.DataFrame({"file": [f"new/{at}.png" for at in range(3)]}).to_csv("new.csv", index=False)
    wanted = [row["label"] for row in new]
    assert (
        list(painter.predict("new", out="out.xlsx").prediction) == list(painter.predict("new.csv").prediction) == wanted
    )
    assert list(painter.predict(pd.DataFrame(new)).prediction) == painter.generate("new.csv") == wanted
    assert [painter.chat("What is this?", images=one) for one in (["new/0.png"], new[1]["image"])] == wanted[:2]
    assert painter.evaluate(new)["after"]["exact_match"] == 1
    said = python("-m", "ftnb", "chat", painter.path, input="/image new/2.png\nWhat is this?\n")
    assert (said.returncode, said.stdout.strip()) == (0, "blue"), said.stderr


@pytest.mark.extended
def test_the_compare_panel_takes_an_upload(painter):
    _, asking, shown = painter.compare().children
    upload, _, ask = asking.children  # every row had the same prompt, so none is asked for
    painted("green", 200).save("a.png")
    file = {"name": "a.png", "type": "image/png", "size": 1, "last_modified": datetime.now(UTC)}
    upload.value = (file | {"content": memoryview(Path("a.png").read_bytes())},)
    ask.click()
    assert shown.value.partition("After training")[2].count("green") == 1


def test_a_frozen_tower_sees_each_picture_once_in_a_run(seer, monkeypatch):
    seen, forward = [], Idefics3VisionTransformer.forward
    monkeypatch.setattr(
        Idefics3VisionTransformer, "forward", lambda self, **given: seen.append(1) or forward(self, **given)
    )
    rows = [row | {"question": question} for row in colour_rows(12) for question in ("Colour?", "Hue?")]
    ftnb.train(
        model=seer,
        data={"path": rows, "image_size": 64, "eval_size": 4},
        train={"epochs": 3},
        run={"report_time": "1m"},
    )
    assert len(seen) == 12


def test_a_killed_run_resumes_to_the_same_weights_without_its_cache(seer):
    for at, row in enumerate(colour_rows(12)):
        Path("set", row["label"]).mkdir(parents=True, exist_ok=True)
        row["image"].save(f"set/{row['label']}/{at}.png")
    config = ftnb.Config(model=seer, data={"path": "set", "image_size": 64}, **QUICK).replace(
        train={"steps": 6}, run={"save_every": 2}
    )
    Path("run.yaml").write_text(config.to_yaml())
    kill = "lambda event: event['event'] == 'step' and event['step'] == 5 and os.kill(os.getpid(), 9)"
    killed = python("-c", f"import ftnb, os; ftnb.train('run.yaml', listeners=[{kill}])")
    assert killed.returncode == -signal.SIGKILL
    shutil.rmtree(os.environ["FTNB_CACHE"])
    resumed, unbroken = ftnb.train("run.yaml"), ftnb.train("run.yaml", run={"output": "unbroken"})
    assert resumed.metrics("start")[-1]["step"] == 4
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    painted("red", 77).save("set/red/0.png")
    with pytest.raises(InputError, match="the data has changed"):
        ftnb.train("run.yaml", train={"steps": 8})


def by_ids(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
@pytest.mark.extended_except_first
def test_each_objective_depends_on_the_pictures(seer, objective):
    own = {"dpo": {"chosen": "Nice", "rejected": "No"}, "kto": {"completion": "Nice", "label": True}, "grpo": {}}[
        objective
    ]
    sampling = {"rewards": by_ids, "generations": 4, "max_new_tokens": 4} if objective == "grpo" else {}

    def trained(colour):
        rows = [{"image": painted(colour, n), "prompt": "Well?", **own} for n in range(4)]
        settings = QUICK | {"run": {"output": colour, "report_time": 0}}
        return ftnb.train(
            model=seer, objective=objective, data={"path": rows, "image_size": 64}, preference=sampling, **settings
        )

    red, blue = trained("red"), trained("blue")
    assert all(event["grad_norm"] > 0 for event in red.metrics())
    assert red.metrics()[0]["grad_norm"] != pytest.approx(blue.metrics()[0]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "method", "train_vision"),
    [*((one, "lora", True) for one in SEEING), ("idefics3", "full", True), ("qwen3_vl", "full", False)],
)
@pytest.mark.extended_except_first
def test_the_merged_model_is_checked_with_pictures_in_stock_transformers(family, method, train_vision, capsys):
    model = {"name": save_seeing("base", family), "train_vision": train_vision, "precision": "fp32"}
    run = ftnb.train(
        model=model, method=method, data={"path": colour_rows(9), "image_size": 64, "eval_size": 3}, **QUICK
    )
    merged = run.export(dtype="f32")
    assert "the same token ids for 3 of 3 prompts; the same answer to 3 of 3" in capsys.readouterr().out
    (before, _), (after, _) = stock_pair("base"), stock_pair(merged)
    changed = [name for name, weight in after.named_parameters() if not torch.equal(weight, before.get_parameter(name))]
    assert any("vis" in name for name in changed) == train_vision


def test_a_gguf_of_another_family_is_refused():
    run = ftnb.train(model=save_seeing("base", "gemma3"), data={"path": colour_rows(4), "image_size": 64}, **QUICK)
    with pytest.raises(InputError, match="only for SmolVLM"):
        run.export("gguf")


def test_a_run_on_messages_predicts_from_a_column_of_pictures(seer):
    rows = colour_rows(6)
    chats = [
        {"messages": [{"role": "user", "content": "Hue?", "images": [image]}, {"role": "assistant", "content": label}]}
        for image, label in ((row["image"], row["label"]) for row in rows * 4)
    ]
    run = ftnb.train(model=seer, data={"path": chats, "image_size": 64, "eval_size": 0}, **QUICK)
    found = run.predict(pd.DataFrame([{"prompt": "Hue?", "photo": row["image"]} for row in rows[:3]]))
    assert found.confidence.nunique() == 3


@pytest.mark.extended
def test_a_run_that_trained_its_tower_goes_on_with_text(painter):
    further = ftnb.train(model=painter.path, data=[{"q": f"{n}?", "a": "Yes"} for n in range(8)], **QUICK)
    assert further.chat("What is this?", images=painted("red", 300))


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.extended_except_first
def test_four_bits_and_fp16_stay_near_fp32(family, train_vision):
    data = {"path": colour_rows(4), "image_size": 64}
    model = {"name": save_seeing("base", family), "train_vision": train_vision, "quant": "4bit"}
    half, full = (
        ftnb.train(
            model=model | {"precision": precision}, data=data, train={"steps": 1}, run={"report_time": 0}
        ).metrics()[0]
        for precision in ("fp16", "fp32")
    )
    assert (half["loss"], half["grad_norm"]) == pytest.approx((full["loss"], full["grad_norm"]), rel=0.05)


@pytest.mark.extended
def test_the_plan_counts_the_tower_and_a_small_card_gets_smaller_pictures(seer):
    rows = [{"image": painted("red", 0, (512, 512)), "label": "red"}]
    text = ftnb.plan(model=seer, data=[{"prompt": "What is this?", "response": "red"}], gpu="t4")
    frozen, trained = (
        ftnb.plan(model={"name": seer, "train_vision": one}, data=rows, gpu="t4") for one in (False, True)
    )
    tower = sum(
        weight.numel()
        for name, weight in stock_pair(seer)[0].named_parameters()
        if "vision" in name or "connector" in name
    )
    assert (frozen.weights_gib - text.weights_gib) * 2**30 == pytest.approx(2 * tower, rel=0.01)
    assert (
        trained.trainable_parameters > frozen.trainable_parameters
        and trained.peak_gib > frozen.peak_gib > text.peak_gib
    )
    small = ftnb.plan(
        model=seer, data=rows, gpu=1, **{"model.overrides": {"text_config": {"intermediate_size": 2**16}}}
    )
    assert small.fits and any("data.image_size is set to" in note for note in small.notes)


@pytest.mark.extended
def test_a_run_on_pictures_is_trained_further_with_its_own_replayed(painter):
    more = ftnb.train(model=painter.path, data=colour_rows(3, first=300), **QUICK)
    assert (more.config.data.image_size, more.metrics("start")[0]["examples"]) == (128, 33)


@pytest.mark.needs("llama-server")
def test_the_gguf_with_its_projector_sees_in_llama_cpp(painter, capsys):
    assert painter.export("gguf", dtype="f32").with_name("mmproj.gguf").is_file()
    assert "the same token count for 6 of 6 prompts; the same answer to 6 of 6" in capsys.readouterr().out


@pytest.mark.needs("llama-server")
def test_llama_cpp_is_given_a_picture_of_one_tile_once(seer, capsys):
    Path("own.jinja").write_text(real_template("smolvlm").replace("<end_of_utterance>", "<|im_end|>"))
    data = {"path": colour_rows(24), "image_size": 64, "eval_size": 3, "template": "own.jinja"}
    run = ftnb.train(model=seer, data=data, train={"epochs": 15, "lr": 3e-3}, run={"report_time": 0})
    run.export("gguf", dtype="f32")
    said = capsys.readouterr().out
    assert (
        "for 3 of 3 prompts, but for a blank line that it adds before each picture; the same answer to 3 of 3" in said
    )
