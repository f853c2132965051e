"""Resume decisions, with a stand-in trainer whose whole state is a running hash."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import yaml

from ftnb import Config, InputError
from ftnb.config._config import RECORD
from ftnb.run._checkpoints import save_checkpoint, verified
from ftnb.run._folder import RunFolder
from ftnb.run._identity import Identity, default_output
from ftnb.run._record import checkpoints_in
from ftnb.run._resume import begin, find_start
from ftnb.run._sealed import SEAL

CONFIG = Config(model="owner/tiny", data="chats.jsonl")
SIX = Identity("tokens", examples=48, steps=6)


def launch(path="run", identity=SIX, *, until=None, early=False, search=(), best=None, keep=2, **changes):
    """Trains to the end, or dies after step `until`. Returns the start and the notices."""
    folder, config, notices = RunFolder(path), CONFIG.replace(**changes), []
    with folder.claim():
        start = find_start(folder, config, identity, notices.append, search)
        if start.finished:
            return start, notices
        quant = "4bit" if config.model.quant == "auto" else config.model.quant
        begin(folder, start, config.replace(model={"quant": quant, "precision": "fp16"}), identity)
        state = (start.checkpoint / "shards" / "state").read_text() if start.checkpoint else ""

        def write(path):
            (path / "shards").mkdir()
            (path / "shards" / "state").write_text(state)

        folder.log({"event": "start", "step": start.step})
        last = identity.steps if until is None else until
        for step in range(start.step + 1, last + 1):
            state = hashlib.sha256(f"{state}{step}".encode()).hexdigest()
            folder.log({"event": "step", "step": step})
            if step % 2 == 0:
                save_checkpoint(folder, step, write, keep=keep, best=best)
        if until is None or early:
            folder.publish("adapter", write)
            folder.log({"event": "end", "status": "finished", "step": last})
    return start, notices


def assert_unbroken(path="run", steps=6):
    state = ""
    for step in range(1, steps + 1):
        state = hashlib.sha256(f"{state}{step}".encode()).hexdigest()
    assert Path(path, "adapter/shards/state").read_text() == state
    events = [json.loads(line) for line in Path(path, "metrics.jsonl").read_text().splitlines()]
    assert [event["step"] for event in events if event["event"] == "step"] == list(range(1, steps + 1))
    assert [event["step"] for event in events if event.get("status") == "finished"] == [steps]
    assert RunFolder(path).status().state == "finished"
    assert not list(Path(path).rglob(".ftnb-*"))


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def test_a_resume_keeps_the_id_and_the_resolved_settings():
    launch(until=5)
    run_id = RunFolder("run").record().id
    start, notices = launch(data="moved/chats.jsonl", fit={"micro_tokens": 8}, model={"precision": "bf16"})
    assert (start.step, start.config.model.quant, start.config.model.precision, notices) == (4, "4bit", "fp16", [])
    assert RunFolder("run").record().id == run_id
    assert_unbroken()


HARM = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:10]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("file", ["shards/state", SEAL, RECORD])
@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_checkpoint_is_skipped_and_named(harm, file):
    launch(until=5)
    HARM[harm](Path("run/checkpoints/step-4", file))
    start, [notice] = launch()
    assert start.step == 2 and "step-4" in notice and file in notice
    assert_unbroken()


@pytest.mark.parametrize("file", [RECORD, "config.yaml"])
@pytest.mark.parametrize("harm", HARM)
def test_the_folders_own_record_can_be_lost(harm, file):
    launch(until=5)
    HARM[harm](Path("run", file))
    assert launch()[0].step == 4
    assert_unbroken()


@pytest.mark.parametrize("name", [SEAL, "state"])
def test_a_disk_that_will_not_answer_condemns_no_checkpoint(monkeypatch, name):
    launch(until=5)
    really_open = Path.open

    def flaky(path, *arguments, **options):
        if path.name == name:
            raise OSError(errno.EIO, "Input/output error")
        return really_open(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Check its disk"):
        patch.setattr(Path, "open", flaky)
        launch()
    assert launch()[0].step == 4


def test_with_every_checkpoint_damaged_it_begins_again_and_says_so():
    launch(until=5)
    for path in checkpoints_in(Path("run")).values():
        (path / "shards/state").unlink()
    start, notices = launch()
    assert (start.step, start.config, len(notices)) == (0, None, 3) and "step 0" in notices[-1]
    assert_unbroken()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"train": {"lr": 1e-3}}, "train.lr was 0.0002 and is now 0.001"),
        ({"data": {"shuffle": False}}, "data.shuffle was True and is now False"),
        ({"model": {"quant": "none"}}, "model.quant was 4bit and is now none"),
        ({"model": "owner/other"}, "model.name was owner/tiny and is now owner/other"),
        ({"method": "full"}, "method was lora and is now full"),
        ({"identity": replace(SIX, data="other")}, "still 48 examples"),
        ({"identity": replace(SIX, data="other", examples=9, steps=2)}, "48 examples then and 9 now"),
        ({"identity": replace(SIX, steps=5)}, "planned for 6 steps"),
    ],
)
def test_a_changed_run_is_refused_and_untouched(changes, named):
    launch(until=3)
    before = contents("run")
    with pytest.raises(InputError, match=r"run\.start_over") as refusal:
        launch(**changes)
    assert named in str(refusal.value) and contents("run") == before


def test_local_models_compare_by_weights():
    launch(identity=replace(SIX, weights="a"), model="here/model", until=3)
    with pytest.raises(InputError, match="not the one"):
        launch(identity=replace(SIX, weights="b"), model="here/model")
    assert launch(identity=replace(SIX, weights="a"), model="there/model")[0].step == 2


def test_settings_may_change_before_the_first_checkpoint():
    launch(until=1)
    run_id = RunFolder("run").record().id
    launch(train={"lr": 1e-3})
    assert RunFolder("run").record().id != run_id and RunFolder("run").config().train.lr == 1e-3
    assert_unbroken()


def test_an_edited_config_is_neither_trusted_nor_lost():
    launch(until=3)
    edited = Path("run/config.yaml").read_text().replace("seed: 42", "seed: 1")
    Path("run/config.yaml").write_text(edited)
    with pytest.raises(InputError, match=r"train\.seed was 42"):
        launch(train={"seed": 1})
    launch()
    assert Path("run/config.edited.yaml").read_text() == edited


@pytest.mark.parametrize("ending", [{}, {"until": 4, "early": True}])
def test_a_finished_run_returns_at_once_and_more_steps_extend_it(ending):
    launch(**ending)
    before = contents("run")
    assert launch()[0].finished and contents("run") == before
    start, [notice] = launch(identity=replace(SIX, steps=10))
    assert start.step == ending.get("until", 6) and "from 6 to 10" in notice
    assert_unbroken(steps=10)


def test_an_extension_that_dies_is_not_finished():
    launch()
    launch(identity=replace(SIX, steps=10), until=6)
    assert RunFolder("run").status().state == "died"
    assert not launch(identity=replace(SIX, steps=10))[0].finished


@pytest.mark.parametrize("harm", [lambda: shutil.rmtree("run/adapter"), Path("run/adapter/shards/state").unlink])
def test_a_missing_result_is_made_again(harm):
    launch()
    harm()
    start, _ = launch()
    assert (start.finished, start.step) == (False, 6)
    assert_unbroken()


def test_a_result_without_checkpoints_is_finished_and_never_trained_over():
    launch()
    shutil.rmtree("run/checkpoints")
    assert launch()[0].finished
    with pytest.raises(InputError, match="would replace"):
        launch(identity=replace(SIX, steps=10))
    assert_unbroken()


def test_starting_over_discards_only_what_ftnb_wrote():
    launch()
    for name in ("notes.txt", "adapter/card.md", "checkpoints/step-6/mine.txt", "checkpoints/other.pt"):
        Path("run", name).write_text("mine")
    launch(train={"seed": 1}, run={"start_over": True}, until=3)
    assert sum(content == b"mine" for content in contents("run").values()) == 4
    assert list(checkpoints_in(Path("run"))) == [2] and not Path("run/adapter").exists()
    assert not Config.load("run/config.yaml").run.start_over
    launch(train={"seed": 1})
    assert_unbroken()


@pytest.mark.parametrize("source", ["old", "old/checkpoints", "old/checkpoints/step-4"])
def test_resume_from_brings_history_and_the_best_and_leaves_the_source(source):
    launch("old", until=5, best=2, keep=1)
    before = contents("old")
    for file in before:
        file.chmod(0o444)
    assert launch(run={"resume_from": source}, until=4)[0].step == 4
    assert contents("old") == before and RunFolder("run").record().id == RunFolder("old").record().id
    assert [step for step, path in checkpoints_in(Path("run")).items() if verified(path)] == [4, 2]
    assert Path("run/checkpoints/step-4/shards/state").stat().st_mode & 0o200
    shutil.rmtree("old")
    launch(run={"resume_from": source})
    assert_unbroken()
    assert launch(run={"resume_from": source})[0].finished


def test_a_lone_checkpoint_under_any_name_is_enough():
    launch("old", until=5)
    shutil.copytree("old/checkpoints/step-4", "download")
    assert launch(run={"resume_from": "download"})[0].step == 4
    launch("whole")
    assert Path("run/adapter/shards/state").read_text() == Path("whole/adapter/shards/state").read_text()


def test_repeating_a_call_with_resume_from_carries_on():
    launch("old", until=2)
    launch(run={"resume_from": "old"}, until=5)
    start, notices = launch(run={"resume_from": "old"})
    assert (start.step, notices) == (4, [])


def test_a_wrong_resume_from_is_an_error():
    launch("old", until=3)
    launch(until=3)
    Path("empty").mkdir()
    for source, named in [("typo", "does not exist"), ("empty", "neither a run folder")]:
        for output in ("run", "new"):
            with pytest.raises(InputError, match=named):
                launch(output, run={"resume_from": source})
    with pytest.raises(InputError, match=r"train\.seed"):
        launch("new", run={"resume_from": "old"}, train={"seed": 1})
    Path("old/checkpoints/step-2/shards/state").unlink()
    with pytest.raises(InputError, match="no whole checkpoint"):
        launch("new", run={"resume_from": "old"})


def test_the_furthest_earlier_output_is_found():
    launch("input/notebooks/me/v1/runs/a", until=2)
    launch("input/notebooks/me/v2/runs/a", until=4)
    launch("input/other/runs/b", train={"seed": 1})
    Path("input/newer").mkdir()
    Path("input/newer", RECORD).write_text('{"format": 99}')
    Path("input/loop").symlink_to(Path("input").resolve())
    start, _ = launch(search=[Path("input"), Path("absent")])
    assert start.step == 4 and "v2" in start.checkpoint.parts
    assert_unbroken()


def test_starting_over_acts_once():
    over = {"run": {"start_over": True}}
    launch(until=4)
    assert launch(**over, until=2)[0].step == 0
    assert launch("elsewhere", search=[Path()], **over)[0].step == 2
    assert launch(**over)[0].step == 2
    assert launch(**over)[0].finished
    assert launch(**over, train={"seed": 1})[0].step == 0


def test_an_earlier_output_does_not_undo_starting_over():
    launch("input/a", until=4)
    launch(search=[Path("input")], run={"start_over": True}, until=2)
    assert launch(search=[Path("input")])[0].step == 2


def test_the_default_folder_follows_what_is_learned():
    root = Path("runs")
    launch(first := default_output(CONFIG, SIX, root))
    assert first.name.startswith("tiny-chats-")
    same = [{"data": "x/renamed.csv"}, {"train": {"epochs": 3}}, {"fit": {"devices": 2}}]
    assert {default_output(CONFIG.replace(**change), replace(SIX, steps=18), root) for change in same} == {first}
    changes = [{"train": {"seed": 1}}, {"method": "full"}, {"model": {"quant": "4bit"}}, {"model": "else/tiny"}]
    others = [default_output(CONFIG.replace(**change), SIX, root) for change in changes]
    others += [default_output(CONFIG, replace(SIX, **change), root) for change in ({"data": "x"}, {"steps": 4})]
    assert len({first, *others}) == 7
    assert default_output(CONFIG.replace(model="..", data="../a b:c.csv"), SIX, root).parent == root


def kill_at_every_change(scenario):
    """For each change that a launch makes to the disk, a child dies just before it. Runs in a process of its own."""
    eight = replace(SIX, steps=8)
    before, settings = {
        "fresh": (lambda: None, {}),
        "extended": (lambda: launch(keep=1), {"keep": 1}),
        "brought in": (lambda: launch("old", until=5, best=2), {"run": {"resume_from": "old"}}),
    }[scenario]
    for nth in count():
        Path(str(nth)).mkdir()
        os.chdir(str(nth))
        before()
        if not (child := os.fork()):
            changes = count()

            def die(event, arguments, nth=nth, changes=changes):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(changes) == nth:
                    os._exit(9)

            sys.addaudithook(die)
            try:
                launch(identity=eight, **settings)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 9)
        reached = max([event["step"] for event in RunFolder("run").events()], default=0)
        start, notices = launch(identity=eight, **settings)
        assert start.step >= reached - 2 and not any("damaged" in notice for notice in notices), (nth, start, notices)
        assert_unbroken(steps=8)
        assert scenario != "brought in" or verified(Path("old/checkpoints/step-4"))
        os.chdir("..")
        if code == 0:
            return nth


@pytest.mark.parametrize("scenario", ["fresh", "extended", "brought in"])
@pytest.mark.extended_except_first
def test_a_kill_at_any_change_to_the_disk_loses_no_checkpoint(scenario):
    done = subprocess.run([sys.executable, __file__, scenario], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 30


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # only a power cut would tell, and it takes most of the time
    yaml.safe_dump = partial(yaml.dump, Dumper=yaml.CSafeDumper)  # half of the rest
    print(kill_at_every_change(sys.argv[1]))
