"""Several runs, and their table."""

import json
import shutil
from pathlib import Path

import pytest

import ftnb


@pytest.fixture
def settings(tiny, sums):
    config = ftnb.Config(model=tiny, data=sums, train={"steps": 3}, run={"report_time": 0})
    config = config.replace(model={"precision": "fp32"})  # some CPUs would take bf16, which blurs small differences
    Path("run.yaml").write_text(config.to_yaml())
    return "run.yaml"


def test_a_sweep_tokenizes_once_pauses_and_carries_on(settings):
    grid = {"train.lr": [1e-5, 1e-2], "train.steps": [2, 3]}
    assert list(ftnb.sweep(settings, grid, run={"time_limit": "0.001s"}).status) == ["paused"]
    table = ftnb.sweep(settings, grid)
    assert list(zip(table["train.lr"], table.step, strict=True)) == [(1e-2, 3), (1e-2, 2), (1e-5, 3), (1e-5, 2)]
    assert list(table.eval_loss) == [ftnb.Run(path).metrics("eval")[-1]["loss"] for path in table.path]
    assert list(table)[-2:] == ["train.steps", "train.lr"] and "lora.r" not in table
    assert len([path for path in Path("ftnb-cache/tokens").iterdir() if path.is_dir()]) == 1
    logs = [Path(path, "metrics.jsonl").read_text() for path in table.path]
    assert ftnb.sweep(settings, grid).equals(table) and ftnb.runs("runs").equals(table)
    assert [Path(path, "metrics.jsonl").read_text() for path in table.path] == logs
    assert len(table.curves().axes[0].get_legend().get_texts()) == 4 and "<img" in table._repr_html_()


def test_a_bad_combination_is_refused_before_any_is_trained(settings):
    with pytest.raises(ftnb.InputError, match="Did you mean 2e-4"):
        ftnb.sweep(settings, {"train.lr": [1e-3, 2e4]})
    assert not Path("runs").exists()


def test_a_run_that_fails_leaves_the_others(settings, capsys):
    table = ftnb.sweep(settings, {"train.weight_decay": [1e40, 0]})
    assert (
        sorted(table.status) == ["failed", "finished"] and "1 of the 2 runs haven't finished" in capsys.readouterr().out
    )


def test_runs_that_were_scored_on_other_rows_are_marked(settings, capsys):
    table = ftnb.sweep(settings, {"train.seed": [1, 2], "lora.r": [2, 4]})
    assert "weren't all scored on the same rows" in capsys.readouterr().out
    assert table.groupby("train.seed").held_out.nunique().tolist() == [1, 1] and set(table.held_out) == {"A", "B"}
    with pytest.raises(ftnb.InputError, match="no runs"):
        ftnb.runs("ftnb-cache")


def test_the_commands(settings, cli):
    done = cli("sweep", settings, "train.lr=1e-5,1e-2", "lora.targets=q_proj,v_proj", "run.output=tries")
    assert done.returncode == 0 and done.stdout.splitlines()[-2].split()[0] == "tries/lr=0.01", done.stderr
    listed = json.loads(cli("runs", "tries", "--json", "--plot", "curves.png").stdout)
    assert [row["train.lr"] for row in listed] == [1e-2, 1e-5] and Path("curves.png").stat().st_size


def test_runs_can_be_swept_over_and_a_run_cant_hold_a_sweep(settings, tiny, tuned):
    shutil.copytree(tuned.path, "earlier")
    assert len(ftnb.sweep(settings, {"model": [tiny, "earlier"]})) == 2
    with pytest.raises(ftnb.InputError, match="is a run"):
        ftnb.sweep(settings, {"train.lr": [1e-3]}, run={"output": "earlier"})
