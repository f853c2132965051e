"""A run keeps its tokenized data, and a resume reads that."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem
from PIL import Image
from processes import fresh_python
from seeing import save_seeing

import ftnb
from ftnb import InputError

ROWS = [{"prompt": f"Question {n}?", "response": f"Answer {n}."} for n in range(12)]


def save(name, rows=ROWS, **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(rows, **options))
    return name


@pytest.fixture
def config(tiny):
    return ftnb.Config(
        model={"name": tiny, "precision": "fp32"},
        data={"path": save("rows.json"), "eval_size": 2},
        train={"steps": 3, "batch_size": 4, "lr": 1e-2},
        run={"output": "run", "report_time": 0},
    )


def pause(config, **changes):
    "With no time to spare, a launch takes one step."
    return ftnb.train(config.replace(**changes), run={"time_limit": "0.001s"})


def losses(run):
    return [step["loss"] for step in run.metrics()]


def starts(run):
    return [start["step"] for start in run.metrics("start")]


@pytest.fixture
def unbroken(config):
    return losses(ftnb.train(config, run={"output": "unbroken"}))


def clear_cache():
    shutil.rmtree(os.environ["FTNB_CACHE"])


@pytest.fixture
def mend_reader(monkeypatch):
    "From the call on, each file loses its first row, as it might under a later release."
    from ftnb.data import _token_cache

    def mend():
        clear_cache()
        rows_in = _token_cache.rows_in
        monkeypatch.setattr(_token_cache, "rows_in", lambda *arguments: iter(list(rows_in(*arguments))[1:]))

    return mend


@pytest.mark.parametrize("output", ["run", None])
@pytest.mark.extended_except_first
def test_a_changed_reader_leaves_a_paused_run_alone(config, unbroken, mend_reader, output):
    config = config.replace(run={"output": output})
    paused = pause(config)
    mend_reader()
    assert starts(pause(ftnb.Config.load(paused.path / "config.yaml"))) == [0, 1]
    Path("rows.json").rename("moved.json")
    run = ftnb.train(config, data="moved.json")
    assert (run.path, starts(run), losses(run)) == (paused.path, [0, 1, 2], unbroken)
    assert losses(ftnb.train(config, data="moved.json", run={"output": "new"})) != unbroken


@pytest.mark.parametrize("output", ["run", None])
@pytest.mark.extended_except_first
def test_a_run_whose_file_is_gone_carries_on_and_says_so(config, unbroken, capsys, output):
    config = config.replace(run={"output": output})
    pause(config)
    Path("rows.json").unlink()
    clear_cache()
    with pytest.raises(InputError, match=r"rows\.jsn does not exist"):
        ftnb.train(config, data="rows.jsn")
    run = ftnb.train(config)
    assert (starts(run), losses(run)) == ([0, 1], unbroken)
    assert "rows.json is gone" in capsys.readouterr().out


@pytest.mark.parametrize("run", [{}, {"output": None}, {"backup": "backup"}])
@pytest.mark.extended_except_first
def test_the_command_carries_on_without_the_file_too(config, cli, run):
    config = config.replace(run=run)
    paused = pause(config)
    Path("rows.json").unlink()
    if config.run.backup:
        shutil.rmtree(paused.path)
    Path("job.yaml").write_text(json.dumps(config.model_dump(exclude_unset=True)))
    resumed = cli("train", "job.yaml")
    assert resumed.returncode == 0, resumed.stderr
    assert starts(paused) == [0, 1]


def test_a_folder_is_the_same_data_whichever_of_its_files_would_be_read_now(config, monkeypatch):
    save("data/first.json", ROWS[:6])
    save("data/second.json", ROWS[6:])
    config = config.replace(data="data")
    pause(config)
    with monkeypatch.context() as mended:
        mended.setattr("ftnb.data.readers._sources._data_files", lambda names, has_pictures: names[:1])
        assert starts(pause(config)) == [0, 1]
    save("data/third.json", [{"prompt": "Anything else?", "response": "No."}])
    with pytest.raises(InputError, match="the data has changed"):
        ftnb.train(config)


@pytest.mark.parametrize("output", ["run", None])
@pytest.mark.extended_except_first
def test_a_run_that_took_over_its_columns_keeps_them_without_its_file(config, output):
    rows = [{"Kunde": f"Why is it {n} today?", "Team": ["red", "blue", "green"][n % 3]} for n in range(48)]
    ftnb.train(config, data=save("first.json", rows[:24]), run={"output": "first"})
    config = config.replace(model="first", data=save("more.json", rows[24:]), run={"output": output})
    paused = pause(config)
    pause(config)
    Path("more.json").unlink()
    run = ftnb.train(config)
    assert (run.path, starts(run)) == (paused.path, [0, 1, 2])


def test_a_kill_while_the_tokens_are_brought_in_loses_nothing(config, unbroken, monkeypatch):
    pause(config)
    Path("rows.json").unlink()
    config = config.replace(run={"output": "elsewhere", "resume_from": "run"})
    with monkeypatch.context() as killed, pytest.raises(SystemExit):
        killed.setattr("ftnb.run_data._tokens.save_data", lambda *_: sys.exit())
        ftnb.train(config)
    assert losses(ftnb.train(config)) == unbroken


@pytest.mark.extended
def test_a_launch_imports_nothing_that_only_a_report_or_a_schema_needs():
    program = "import sys, ftnb.launch._launch; print(*sys.modules)"
    loaded = fresh_python("-c", program).stdout.split()
    assert "ftnb.launch._launch" in loaded and not {"jsonschema", "sklearn.neighbors", "openai"} & set(loaded)


def test_a_run_inside_its_data_folder_is_not_read_as_data(config, unbroken):
    save("data/rows.json")
    config = config.replace(data="data", run={"output": "data/run"})
    pause(config)
    assert losses(ftnb.train(config)) == unbroken
    assert losses(ftnb.train(config, run={"output": "data/another"})) == unbroken
    with pytest.raises(ftnb.InputError, match="is the folder of the data"):
        ftnb.train(config, run={"output": "data"})


def test_an_edited_copy_in_the_cache_is_not_trained_on(config, unbroken, monkeypatch):
    pause(config)
    monkeypatch.setattr("ftnb.run_data._tokens._on_same_disk", lambda *folders: False)
    pause(config)
    ids = next(Path(os.environ["FTNB_CACHE"]).glob("tokens/*/*.ids"))
    ids.write_bytes(bytes(ids.stat().st_size))
    assert losses(ftnb.train(config)) == unbroken


@pytest.mark.extended
def test_two_ranks_carry_on_without_the_file(config, unbroken, forked_children):
    pause(config)
    Path("rows.json").unlink()
    clear_cache()
    run = ftnb.train(config, fit={"devices": 2})
    assert (run.metrics("start")[-1]["devices"], starts(run)) == (2, [0, 1])
    assert losses(run) == pytest.approx(unbroken, rel=1e-4)


def test_a_missing_file_hides_no_edit_of_another(config):
    config = config.replace(data={"path": ["rows.json", save("more.json", [{"q": "Hi?", "a": "Hello."}])]})
    pause(config)
    Path("more.json").unlink()
    save("rows.json", ROWS[1:])
    with pytest.raises(InputError, match="can't be carried on"):
        ftnb.train(config)


def test_a_mix_that_has_moved_keeps_its_columns(config, mend_reader):
    other = [{"question": f"Why {n}?", "answer": f"Because {n}."} for n in range(4)]
    paused = pause(config, data={"path": [save("old/a.json"), save("old/b.json", other)]})
    readings = paused.config.data.readings()
    Path("old").rename("new")
    mend_reader()
    run = ftnb.train(config, data={"path": ["new/a.json", "new/b.json"]})
    assert (starts(run), run.config.data.readings()) == ([0, 1], readings)
    assert run.config.data.entries()[1].path == "new/b.json"


@pytest.mark.parametrize(("output", "name"), [("run", "rows.json"), (None, "rows.json"), (None, "renamed.json")])
@pytest.mark.extended_except_first
def test_a_file_that_was_only_saved_again_is_the_same_data(config, unbroken, mend_reader, output, name):
    config = config.replace(run={"output": output})
    pause(config)
    config = config.replace(data=save(name, indent=2))
    pause(config)
    mend_reader()
    run = ftnb.train(config)
    assert (starts(run), losses(run)) == ([0, 1, 2], unbroken)


@pytest.mark.parametrize("edit", ["a cell", "the template", "a weight"])
def test_an_edit_is_refused(config, tiny, edit):
    template = Path(shutil.copy(Path(tiny, "chat_template.jinja"), "."))
    config = config.replace(data={"template": str(template)})
    pause(config)
    if edit == "a cell":
        save("rows.json", [*ROWS[1:], ROWS[0] | {"response": "Another."}])
    elif edit == "the template":
        template.write_text("Mind this: " + template.read_text())
    else:
        config = config.replace(data={"path": [{"path": "rows.json", "weight": 2}]})
    with pytest.raises(InputError, match="the data has changed"):
        ftnb.train(config)


def test_pictures_are_kept_and_an_edited_one_is_noticed(config):
    def paint(name, colour):
        Image.new("RGB", (64, 64), colour).save(name)

    colours = ["red", "green", "blue", "white"]
    save("old/rows.json", [{"image": f"{colour}.png", "label": colour} for colour in colours])
    for colour in colours:
        paint(f"old/{colour}.png", colour)
    data = {"path": "old/rows.json", "eval_size": 0, "image_size": 64}
    config = config.replace(model=save_seeing(Path("seer").absolute(), "idefics3"), data=data)
    unbroken = losses(ftnb.train(config, run={"output": "unbroken"}))
    pause(config)

    Path("old").rename("new")
    config = config.replace(data="new/rows.json")
    paint("new/red.png", "black")
    with pytest.raises(InputError, match="the data has changed"):
        ftnb.train(config)
    paint("new/red.png", "red")
    pause(config)
    shutil.rmtree("new")
    clear_cache()
    assert losses(ftnb.train(config)) == unbroken


def test_damaged_tokens_are_never_trained_on_though_the_cache_shares_them(config, unbroken):
    pause(config)
    ids = next(Path("run/ftnb-tokens").glob("*.ids"))
    assert ids.stat().st_nlink > 1
    ids.write_bytes(bytes(ids.stat().st_size))
    assert losses(ftnb.train(config)) == unbroken
    assert any(ids.read_bytes())


def test_without_its_tokens_or_its_reading_a_run_says_what_it_lacks(config, mend_reader):
    pause(config)
    shutil.rmtree("run/ftnb-tokens")
    mend_reader()
    with pytest.raises(InputError, match="tokenized data is missing or damaged"):
        ftnb.train(config)


def test_lost_held_out_rows_are_kept_again(config):
    pause(config)
    shutil.rmtree("run/ftnb-data")
    run = ftnb.train(config)
    Path("rows.json").unlink()
    assert run.evaluate(limit=0)["examples"] == 2


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-1"])
@pytest.mark.extended_except_first
def test_the_data_goes_with_a_run_to_another_folder_and_disk(config, unbroken, monkeypatch, source):
    pause(config)
    Path("rows.json").unlink()
    clear_cache()
    monkeypatch.setattr("ftnb.run_data._tokens._on_same_disk", lambda *folders: False)
    config = config.replace(run={"output": "elsewhere", "resume_from": source})
    pause(config)
    shutil.rmtree("run")
    run = ftnb.train(config)
    assert (starts(run), losses(run), run.evaluate(limit=0)["examples"]) == ([0, 1, 2], unbroken, 2)


def test_a_disk_with_room_only_for_checkpoints_does_without(config, unbroken, monkeypatch, capsys):
    monkeypatch.setattr("ftnb.run_data._tokens._bytes_to_copy", lambda data, folder: 2**60)
    pause(config)
    assert "a resume will need the data's files" in capsys.readouterr().out and not Path("run/ftnb-tokens").exists()
    assert losses(ftnb.train(config)) == unbroken


@pytest.mark.parametrize("lost", ["run", "run/ftnb-tokens"])
@pytest.mark.extended_except_first
def test_the_backup_sends_the_tokens_once_and_gives_them_back(config, unbroken, monkeypatch, lost):
    config = config.replace(run={"backup": "backup", "save_every": 1})
    written = []
    really_open = LocalFileSystem._open

    def noting(self, path, mode="rb", **options):
        if "w" in mode and "/ftnb-tokens/" in path:
            written.append(path)
        return really_open(self, path, mode, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", noting)
    pause(config)
    shutil.rmtree(lost)
    clear_cache()
    Path("rows.json").unlink()
    run = ftnb.train(config)
    assert (starts(run), losses(run)) == ([0, 1], unbroken)
    assert len(written) == len(set(written)) == len(list(Path("run/ftnb-tokens").iterdir()))


@pytest.mark.parametrize("what", ["adapter", "merged"])
def test_no_data_is_pushed_or_exported(config, monkeypatch, what):
    from huggingface_hub import HfApi

    run = ftnb.train(config, run={"result_at_top": True})
    uploads = []
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr(HfApi, "model_info", lambda *_: SimpleNamespace(private=True, siblings=[]))
    monkeypatch.setattr(HfApi, "create_repo", lambda self, repo, **_: repo)
    monkeypatch.setattr(HfApi, "create_commit", lambda self, repo, changes, **_: uploads.extend(changes))
    run.push("you/model", what)
    kept = {file.name for file in Path("run").glob("ftnb-*/*")} - {"ftnb-seal.json"}
    sent = {Path(upload.path_in_repo).name for upload in uploads}
    assert "tokenizer.json" in sent and "held-out.jsonl" in kept
    assert kept.isdisjoint(sent | {file.name for file in Path("run/merged").rglob("*")})
