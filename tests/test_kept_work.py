"""Nothing trained is deleted unless its replacement is whole, or the user said to start over."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ftnb
from ftnb.hardware import _platform

WEIGHTS = "adapter_model.safetensors"
ROWS = [{"prompt": f"Question {n}?", "response": f"Answer {n}."} for n in range(20)]


def train(model, steps=4, data=None, pause_at=None, lr=1e-2, **run):
    def pause(event):
        if event["event"] == "start":
            pause.folder = Path(event["output"])
        if event["event"] == "step" and event["step"] == pause_at:
            (pause.folder / ".ftnb" / "stop").touch()

    run = {"output": "run", "report_time": 0} | run
    data = data or {"path": ROWS, "eval_size": 4}
    return ftnb.train(model=model, data=data, train={"steps": steps, "lr": lr}, run=run, listeners=[pause])


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and ".ftnb" not in file.parts}


@pytest.mark.parametrize("lost", ["generation_config.json", "tokenizer.json", "adapter_config.json"])
@pytest.mark.extended_except_first
def test_a_result_that_has_lost_a_file_is_never_trained_over(tiny, lost):
    run = train(tiny)
    shutil.rmtree("run/checkpoints")
    Path("run/adapter", lost).rename("lost")
    before = contents("run")
    for call in (lambda: train(tiny), run.export, lambda: run.chat("Hi")):
        with pytest.raises(ftnb.InputError, match=f"lacks {lost}"):
            call()
    assert contents("run") == before
    Path("lost").rename(Path("run/adapter", lost))
    assert len(train(tiny).metrics("start")) == 1


@pytest.mark.parametrize("arrives_in", ["set-aside", "checkpoints"])
@pytest.mark.extended_except_first
def test_a_checkpoint_whose_file_comes_late_is_used_when_it_has_come(tiny, arrives_in):
    train(tiny, steps=6, pause_at=4)
    late = Path("run/checkpoints/step-4/training/state.json").rename("late")
    weights = Path("run/checkpoints/step-4", WEIGHTS).read_bytes()
    again = train(tiny, steps=6, pause_at=1)
    assert again.metrics("start")[-1]["step"] == 0
    assert Path("run/set-aside/step-4", WEIGHTS).read_bytes() == weights
    Path("run", arrives_in, "step-4/training").mkdir(parents=True, exist_ok=True)
    late.rename(f"run/{arrives_in}/step-4/training/state.json")
    finished = train(tiny, steps=6)
    assert finished.metrics("start")[-1]["step"] == 4
    assert (finished.result / WEIGHTS).read_bytes() == (train(tiny, 6, output="whole").result / WEIGHTS).read_bytes()


def test_an_extension_keeps_the_earlier_result_with_its_report_and_exports(tiny):
    first = train(tiny, result_at_top=True)
    first.export()
    answer, report, merged = (
        first.chat("Question 1?", max_new_tokens=8),
        Path("run/report.html").read_bytes(),
        contents("run/merged"),
    )
    loss, weights = first.evaluate(limit=0)["after"]["loss"], (first.result / WEIGHTS).read_bytes()
    longer = train(tiny, steps=12)
    assert Path("run", WEIGHTS).read_bytes() == (longer.result / WEIGHTS).read_bytes() != weights
    assert not Path("run/merged").exists()
    assert list(contents("run/results/step-4/merged").values()) == list(merged.values())
    assert Path("run/results/step-4/report.html").read_bytes() == report != Path("run/report.html").read_bytes()
    earlier = ftnb.Run("run/results/step-4")
    assert (earlier.result / WEIGHTS).read_bytes() == weights
    assert (earlier.chat("Question 1?", max_new_tokens=8), earlier.evaluate(limit=0)["after"]["loss"]) == (answer, loss)
    assert (earlier.export(), longer.export()) == (
        Path("run/results/step-4/merged").resolve(),
        Path("run/merged").resolve(),
    )


def test_starting_over_keeps_exports_apart_from_the_new_run(tiny):
    train(tiny, result_at_top=True).export()
    merged = Path("run/merged/model.safetensors").read_bytes()
    train(tiny, lr=1e-3, start_over=True, pause_at=1)
    assert [path.parent.name for path in Path("run").rglob(WEIGHTS)] == ["step-1"]
    assert not Path("run/merged").exists()
    assert Path("run/results/discarded/merged/model.safetensors").read_bytes() == merged


OVERFITTING = {
    "path": ROWS,
    "eval_path": [{"prompt": f"Other {n}?", "response": "Answering"} for n in "ab"],
}


@pytest.mark.report
def test_the_best_weights_are_kept_and_the_last_are_the_result(tiny, cli):
    train(tiny, 40, OVERFITTING, lr=1e-2, eval_every=2, pause_at=30)
    run = train(tiny, 40, OVERFITTING, lr=1e-2, eval_every=2)
    losses = {event["step"]: event["loss"] for event in run.metrics("eval")[1:]}
    step = min(losses, key=losses.get)
    assert losses[step] < 0.95 * losses[40]
    assert run.evaluate(limit=0)["after"]["loss"] == pytest.approx(losses[40], rel=1e-2)
    assert ftnb.Run("run/best").evaluate(limit=0)["after"]["loss"] == pytest.approx(losses[step], rel=1e-2)
    assert "ftnb export RUN/best" in Path("run/report.html").read_text()
    assert f"results/step-{step}/merged" in cli("export", "run/best").stdout
    assert not Path("run/merged").exists()


def test_a_best_result_outlasts_an_extension_without_the_key(tiny):
    weights = (train(tiny, 20, OVERFITTING, lr=1e-2, eval_every=2, keep_best=True).result / WEIGHTS).read_bytes()
    assert (train(tiny, 30, OVERFITTING, lr=1e-2, eval_every=2, save_every=2).result / WEIGHTS).read_bytes() != weights
    assert [path.read_bytes() for path in Path("run").glob(f"results/*/adapter/{WEIGHTS}")] == [weights]
    assert Path("run/best", WEIGHTS).read_bytes() == weights


def test_data_from_memory_goes_with_the_run(tiny):
    train(tiny, data={"path": ROWS[:16], "eval_path": ROWS[16:]}, pause_at=2)
    shutil.rmtree(os.environ["FTNB_CACHE"])
    Path("run").rename("moved")
    run = ftnb.train("moved/config.yaml", run={"output": "moved"})
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 2)
    assert [row["wanted"] for row in run.evaluate(max_new_tokens=1)["answers"]] == [
        row["response"] for row in ROWS[16:]
    ]


def test_a_run_is_evaluated_and_checked_without_its_files(tiny, capsys):
    Path("rows.json").write_text(json.dumps(ROWS))
    Path("template.jinja").write_text(Path(tiny, "chat_template.jinja").read_text())
    run = train(tiny, data={"path": "rows.json", "eval_size": 4, "template": "template.jinja"})
    expected = run.evaluate(max_new_tokens=4)
    for path in ("rows.json", "template.jinja"):
        Path(path).unlink()
    shutil.rmtree(os.environ["FTNB_CACHE"])
    assert run.evaluate(max_new_tokens=4) == expected
    assert run.evaluate([{"prompt": "A longer question than any before?", "response": "Yes"}], limit=0)["examples"] == 1
    run.export()
    assert "on 4 held-out rows" in "".join(capsys.readouterr())


def test_a_launch_on_edited_data_names_the_run_that_it_leaves(tiny, capsys):
    Path("rows.json").write_text(json.dumps(ROWS))
    paused = train(tiny, data="rows.json", output=None, pause_at=2)
    Path("rows.json").write_text(json.dumps(ROWS[1:]))
    capsys.readouterr()
    assert train(tiny, data="rows.json", output=None).path != paused.path
    assert f"{paused.path.name} unfinished, at step 2 of 4, because the data has changed" in "".join(
        capsys.readouterr()
    )
    Path("rows.json").write_text(json.dumps(ROWS))
    assert train(tiny, data="rows.json", output=None).metrics("start")[-1]["step"] == 2


@pytest.fixture
def colab(monkeypatch, tmp_path):
    """A Colab whose user may agree to mount Drive."""
    user, drive = SimpleNamespace(agrees=False, asked=0), tmp_path / "drive"

    def mount(place):
        user.asked += 1
        if not user.agrees:
            raise RuntimeError("credential propagation was unsuccessful")
        Path(place, "MyDrive").mkdir(parents=True)

    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=SimpleNamespace(mount=mount)))
    monkeypatch.setattr(_platform, "DRIVE", str(drive))
    monkeypatch.setattr(os.path, "ismount", lambda place: Path(place) == drive and drive.exists())
    return user


def test_on_colab_a_run_goes_to_drive(tiny, colab, tmp_path):
    colab.agrees = True
    assert train(tiny, steps=5000, output=None, pause_at=1).path.parent == tmp_path / "drive/MyDrive/ftnb-runs"
    assert colab.asked == 1


def test_without_drive_only_a_short_run_or_a_chosen_folder_trains(tiny, colab, tmp_path):
    for output in (None, tmp_path / "drive/MyDrive/run"):
        with pytest.raises(ftnb.InputError, match=r"drive\.mount"):
            train(tiny, steps=5000, output=output)
    assert not list(tmp_path.rglob(WEIGHTS)) and not (tmp_path / "drive").exists()
    assert (train(tiny, steps=5000, output="mine", pause_at=1).status, colab.asked) == ("paused", 2)
    assert train(tiny, output=None, pause_at=2).status == "paused"
    colab.agrees = True
    on_drive = train(tiny, output=None)
    assert "MyDrive" in on_drive.path.parts and on_drive.metrics("start")[-1]["step"] == 2


@pytest.mark.parametrize("late", ["ftnb-data", "best"])
@pytest.mark.extended_except_first
def test_a_seal_that_comes_late_does_not_stop_a_resume(tiny, late):
    train(tiny, pause_at=2, eval_every=1)
    Path("run", late, "ftnb-seal.json").unlink()
    assert train(tiny).metrics("start")[-1]["step"] == 2


@pytest.mark.parametrize("output", [None, "run"])
@pytest.mark.extended_except_first
def test_a_runs_own_config_file_carries_it_on_even_after_a_move(tiny, output):
    folder = train(tiny, pause_at=2, output=output).path
    folder = folder.rename(folder.with_name("moved")) if output else folder
    run = ftnb.train(folder / "config.yaml")
    assert (run.path, run.status, run.metrics("start")[-1]["step"]) == (folder, "finished", 2)


def test_starting_over_again_takes_nothing_from_the_discarded_run(tiny):
    train(tiny, start_over=True)
    bad = {"path": ROWS[:4] + [{"prompt": "?", "response": ""}] * 9}
    with pytest.raises(ftnb.InputError, match=r"data\.max_bad"):
        train(tiny, data=bad, start_over=True)


def test_an_unfinished_export_never_lies_beside_an_earlier_result(tiny):
    train(tiny)
    run = train(tiny, steps=8, pause_at=6)
    assert run.export(unfinished=True, check=False) == run.path / "results/step-6/merged"
    assert repr(ftnb.Run("run/adapter")).startswith("The model of step 4")
