"""What a release stored must work in every later one. Add to these fixtures; never change them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import trl

import ftnb
from ftnb.run._identity import name_hash
from ftnb.run._record import read_record

FIXTURES = Path(__file__).parent / "fixtures"


def test_every_module_is_private():
    assert not [path for path in Path(ftnb.__file__).parent.rglob("*.py") if not path.name.startswith("_")]


def test_a_paused_run_of_format_1_resumes():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    paused = ftnb.Run("run")
    assert (paused.status, len(paused.metrics())) == ("paused", 3)
    run = ftnb.train("run/config.yaml", model="model", data="rows.jsonl", run={"output": "run"})
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 3)
    unbroken = json.loads(Path("losses.json").read_text())
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize("output", [None, "moved"])
def test_the_same_call_resumes_format_1_on_the_tokens_that_it_began_with(output):
    """Its rows are cut, dropped, repeated and switched off, and hold a special token and an unknown role."""
    stored = FIXTURES / "format-1-defaults"
    (paused,) = stored.glob("model-chats-*")
    folder = shutil.copytree(paused, Path(output or f"runs/{paused.name}").absolute())
    call = {
        "model": {"name": FIXTURES / "format-1" / "model", "precision": "fp32"},
        "data": {"path": stored / "chats.jsonl", "eval_size": 4},
        "lora": {"r": 2},
        "train": {"lr": 0.03, "epochs": 2},
        "run": {"output": output, "report_time": 0},
    }
    run = ftnb.train(**call)
    assert (run.path, run.metrics("start")[-1]["step"]) == (folder, 2)
    unbroken = json.loads((stored / "losses.json").read_text())
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)
    assert run.evaluate(limit=0)["after"]["loss"] == pytest.approx(run.metrics("eval")[-1]["loss"], rel=1e-4)
    longer = ftnb.train(**call | {"train": {"lr": 0.03, "epochs": 3}})
    assert (longer.path, longer.metrics("start")[-1]["step"]) == (folder, 6)
    with pytest.raises(ftnb.InputError, match=r"data\.roles\.narrator"):
        ftnb.train(**call | {"run": {"output": "new"}})


def test_a_run_of_format_1_is_evaluated_as_it_is():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    run = ftnb.Run("run", model="model")
    assert run.evaluate(limit=0)["before"]["loss"] == pytest.approx(run.metrics("eval")[0]["loss"], rel=1e-4)


def _kind(name):
    for folder in ("format-1", "format-1-kinds"):
        shutil.copytree(FIXTURES / folder, ".", dirs_exist_ok=True)
    shutil.copy(Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja", ".")
    stored = json.loads(Path("runs.json").read_text())[name]
    return stored["call"], stored["losses"]


@pytest.mark.parametrize("name", ["full", "split-chats", "dpo", "kto"])
def test_each_kind_of_run_that_format_1_paused_resumes_to_the_same_losses(name):
    call, unbroken = _kind(name)
    paused_at = ftnb.Run(name).metrics()[-1]["step"]
    run = ftnb.train(**call)
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", paused_at) and paused_at < len(unbroken)
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)


def test_grpo_of_format_1_carries_on_with_samples_of_its_own():
    call, unbroken = _kind("grpo")
    paused_at = ftnb.Run("grpo").metrics()[-1]["step"]
    run = ftnb.train(**call)
    assert (run.status, run.metrics("start")[-1]["step"], len(run.metrics())) == ("finished", paused_at, len(unbroken))


def _family(name):
    for folder in ("format-1", "format-1-families"):
        shutil.copytree(FIXTURES / folder, ".", dirs_exist_ok=True)
    stored = json.loads(Path("runs.json").read_text())[name]
    return stored["call"], stored["losses"]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_moe"])
@pytest.mark.extended_except_first
def test_format_1_resumes_with_a_text_models_names_and_with_experts_unpacked_at_full_rank(name):
    call, unbroken = _family(name)
    paused = ftnb.Run(name, model=call["model"]["name"])
    assert paused.export(unfinished=True, dtype="f32").is_dir()
    run = ftnb.train(**call)
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 2)
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)


def _format_2(name):
    shutil.copytree(FIXTURES / "format-1", ".", ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    return json.loads(Path("runs.json").read_text())[name]


def _base_has_moved(name):
    settings = Path(name, "config.yaml")
    settings.write_text(settings.read_text().replace("/tmp/format-2", str(Path.cwd())))


@pytest.mark.parametrize("lost", ["run", "backup", "backup/run/checkpoints"])
def test_format_2_resumes_from_its_folder_or_its_backup(lost):
    stored = _format_2("run")
    shutil.rmtree(lost)
    run = ftnb.train(**stored["call"])
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 2)
    assert [event["loss"] for event in run.metrics()] == pytest.approx(stored["losses"], rel=1e-4)
    assert [path.name for path in Path("backup").iterdir()] == ["run"] and Path("backup/run/adapter").is_dir()


@pytest.mark.parametrize("name", ["glaive", "tags"])
def test_format_2_resumes_on_a_file_that_a_new_run_would_convert(name):
    """One learned chats in Glaive's text as plain text. The other was told to learn numbered entity tags."""
    shutil.copytree(FIXTURES / "format-1/model", "model")
    shutil.copytree(FIXTURES / "format-2-formats", ".", dirs_exist_ok=True)
    stored = json.loads(Path("runs.json").read_text())[name]
    run = ftnb.train(**stored["call"])
    assert [start["step"] for start in run.metrics("start")] == [0, 2]
    assert [step["loss"] for step in run.metrics()] == pytest.approx(stored["losses"], rel=1e-4)


def test_the_rewards_of_format_2_are_given_the_text_that_they_began_with():
    """Its template opens the reasoning, and a new run's rewards see that mark. It is resumed twice."""
    shutil.copytree(FIXTURES / "format-1/model", "model")
    shutil.copytree(FIXTURES / "format-2-grpo", ".", dirs_exist_ok=True)
    stored = json.loads(Path("run.json").read_text())

    def pause(event):
        if event["event"] == "step" and event["step"] == 2:
            Path("run/.ftnb/stop").touch()

    assert ftnb.train(**stored["call"], listeners=[pause]).status == "paused"
    run = ftnb.train(**stored["call"])
    assert [start["step"] for start in run.metrics("start")] == [0, 1, 2]
    assert [step["reward"] for step in run.metrics()] == pytest.approx(stored["rewards"])


@pytest.mark.parametrize("place", ["runs", "backup"])
def test_a_special_token_in_the_system_prompt_of_format_2_stays_that_token(place, capsys):
    shutil.copytree(FIXTURES / "format-1", ".", ignore=shutil.ignore_patterns("run"), dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-2-system", ".", dirs_exist_ok=True)
    Path("paused").rename(place)
    stored = json.loads(Path("run.json").read_text())
    call = stored["call"] | {"run": {"backup": "backup", "report_time": 0}}
    run = ftnb.train(**call)
    assert [start["step"] for start in run.metrics("start")] == [0, 1]
    assert [step["loss"] for step in run.metrics()] == pytest.approx(stored["losses"], rel=1e-4)
    longer = ftnb.train(**call | {"train": call["train"] | {"steps": 5}})
    assert (longer.path, longer.metrics("start")[-1]["step"]) == (run.path, 4)
    assert "misread" not in capsys.readouterr().out


def test_format_1_is_backed_up_and_restored():
    call, unbroken = _kind("dpo")
    Path("backup").mkdir()
    Path("dpo").rename("backup/dpo")  # a backup has the run folder's layout
    run = ftnb.train(**call | {"run": call["run"] | {"backup": "backup"}})
    assert run.metrics("start")[-1]["step"] > 0 and Path("backup/dpo/adapter").is_dir()
    assert [event["loss"] for event in run.metrics()] == pytest.approx(unbroken, rel=1e-4)


@pytest.mark.parametrize("name", ["stray", "spans"])
def test_a_run_that_was_misreading_its_data_opens_says_so_and_can_be_gone_on_from(name):
    """One read UTF-8 as another encoding, for a stray byte. The other took a constant column for the answer."""
    call = _format_2(name)["call"]
    with pytest.raises(ftnb.InputError, match="misreading") as refusal:
        ftnb.train(**call)
    paused = ftnb.Run(name, model="model")
    assert paused.status == "paused" and isinstance(paused.chat("Hello", max_new_tokens=2), str)
    assert paused.evaluate(limit=0)["before"]["loss"] == pytest.approx(paused.metrics("eval")[0]["loss"], rel=1e-4)

    weights = re.search(r"add model=(\S+) data\.replay=0", str(refusal.value))[1]
    assert Path(weights) == paused.path / "checkpoints/step-2"
    Path("mended.csv").write_text("question,answer\n" + "".join(f"What is {n}?,Un café {n}\n" for n in range(8)))
    further = ftnb.Config(**call).replace(data={"path": "mended.csv", "replay": 0}, run={"output": "new"})
    _base_has_moved(name)
    run = ftnb.train(further, model=weights)
    assert run.metrics("start")[0]["examples"] == 6
    assert run.metrics("eval")[0]["loss"] != pytest.approx(
        ftnb.train(further, run={"output": "bare"}).metrics("eval")[0]["loss"]
    )


def test_a_wrong_guess_is_not_handed_on_with_the_weights_unless_it_is_named():
    call = _format_2("spans")["call"]
    with pytest.raises(ftnb.InputError, match=r"add data\.columns\.prompt=text data\.columns\.response=answer and"):
        ftnb.train(**call)
    _base_has_moved("spans")
    with pytest.raises(ftnb.InputError, match="The columns are"):
        ftnb.train(model="spans/checkpoints/step-2", data={"path": "spans.jsonl", "replay": 0})
    named = call["data"] | {"columns": {"prompt": "text", "response": "answer"}}
    assert ftnb.train(**call | {"data": named}).metrics("start")[-1]["step"] == 2


def test_a_misread_run_is_named_when_it_is_only_in_the_backup(capsys):
    call = _format_2("stray")["call"]
    Path("stray").rename("backup/stray")
    with pytest.raises(ftnb.InputError):
        ftnb.train(**call | {"run": call["run"] | {"backup": "backup"}})
    assert "model=backup/stray/checkpoints/step-2" in capsys.readouterr().out


def test_a_misread_run_under_a_default_name_is_named_too(capsys):
    call = _format_2("stray")["call"] | {"run": {"report_time": 0}}
    record = read_record(Path("stray"))
    Path("runs").mkdir()
    place = Path("stray").rename(f"runs/model-stray-{name_hash(ftnb.Config(**call), record)}")
    advice = f"model={place}/checkpoints/step-2 data.replay=0"
    with pytest.raises(ftnb.InputError, match=advice):
        ftnb.train(**call)
    Path("stray.csv").write_bytes(Path("stray.csv").read_bytes().replace(b"\x92", b"'"))
    assert ftnb.train(**call).path.name != place.name and advice in capsys.readouterr().out


def test_a_run_of_format_1_still_answers_when_its_data_reads_differently():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().partition("\n")[2])
    with pytest.raises(ftnb.InputError, match=r"misreading(.|\n)*checkpoints/step-3 data\.replay=0"):
        ftnb.train("run/config.yaml", model="model", data="rows.jsonl", run={"output": "run"})
    run = ftnb.Run("run", model="model")
    assert isinstance(run.chat("Hello"), str) and run.status == "paused" and "paused" in run._repr_html_().lower()
    assert run.evaluate("rows.jsonl", limit=1)["answers"] and run.export(unfinished=True).is_dir()


def test_a_paused_run_on_pictures_of_format_2_resumes_and_is_judged_on_its_pictures():
    """Half of its pictures are in tiles, with other tokens between them."""
    shutil.copytree(FIXTURES / "format-2-pictures", ".", dirs_exist_ok=True)
    stored = json.loads(Path("call.json").read_text())
    paused = ftnb.Run("run", model="seer")
    judged = paused.evaluate(max_new_tokens=2)
    assert judged["before"]["loss"] == pytest.approx(paused.metrics("eval")[0]["loss"], rel=1e-4)
    assert [row["after"] for row in judged["answers"]] == [
        paused.chat("Colour?", images=f"pictures/{int(row['row'].removeprefix('line ')) - 2}.png", max_new_tokens=2)
        for row in judged["answers"]
    ]
    run = ftnb.train(**stored["call"])
    assert (run.status, run.metrics("start")[-1]["step"]) == ("finished", 2)
    assert [event["loss"] for event in run.metrics()] == pytest.approx(stored["losses"], rel=1e-4)
    assert run.evaluate(limit=0)["after"]["loss"] == pytest.approx(stored["held_out_loss"], rel=1e-4)


@pytest.mark.parametrize("has_file", [True, False])
def test_format_3_resumes_on_the_tokens_that_it_keeps(has_file, monkeypatch):
    shutil.copytree(FIXTURES / "format-1/model", "model")
    shutil.copytree(FIXTURES / "format-3", ".", dirs_exist_ok=True)
    stored = json.loads(Path("run.json").read_text())
    if not has_file:
        Path("rows.csv").unlink()
    monkeypatch.setattr("ftnb.run_data._config_data.prepare_data", lambda *_: pytest.fail("Its file was read again."))
    run = ftnb.train(**stored["call"])
    assert [start["step"] for start in run.metrics("start")] == [0, 1]
    assert [step["loss"] for step in run.metrics()] == pytest.approx(stored["losses"], rel=1e-4)
