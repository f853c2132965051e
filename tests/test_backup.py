"""`run.backup`: a run outlives its disk."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec
import huggingface_hub
import pytest
from fsspec.implementations.local import LocalFileSystem
from processes import python
from transformers import AutoConfig

import ftnb
from ftnb import InputError
from ftnb.monitor._dashboard import RunFollower
from ftnb.run._folder import RunFolder


@pytest.fixture
def settings(tiny, sums):
    return ftnb.Config(
        model={"name": tiny, "precision": "fp32"},
        data={"path": sums, "eval_size": 4},
        lora={"dropout": 0.1},
        train={"steps": 9, "batch_size": 4, "lr": 1e-2},
        run={"output": "run", "backup": "backup", "save_every": 2, "eval_every": 3, "report_time": 0},
    )


@pytest.fixture
def unbroken(settings):
    return ftnb.train(settings, run={"output": "unbroken", "backup": None})


def weights(run):
    return (run.result / "adapter_model.safetensors").read_bytes()


def backed_up(name="run"):
    return Path("backup", name, "adapter/adapter_model.safetensors").read_bytes()


def copies_of(run):
    wanted = weights(run)
    return sum(file.read_bytes() == wanted for file in Path("backup").glob("*/adapter/adapter_model.safetensors"))


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def paused_at(step, config):
    def stop(event):
        if event["event"] == "start":
            stop.folder = RunFolder(event["output"])
        elif event["event"] == "step" and event["step"] == step:
            stop.folder.request_stop()

    return ftnb.train(config, listeners=[stop])


def lose_the_disk():
    for folder in ("runs", "run", os.environ["FTNB_CACHE"]):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("output", [None, "run"])
@pytest.mark.extended_except_first
def test_a_run_whose_disk_is_lost_ends_as_an_unbroken_one(settings, unbroken, output):
    name = paused_at(5, config := settings.replace(run={"output": output})).path.name
    lose_the_disk()
    run = ftnb.train(config)
    assert [start["step"] for start in run.metrics("start")] == [0, 5]
    assert weights(run) == weights(unbroken) == backed_up(name)
    assert [step["loss"] for step in run.metrics()] == [step["loss"] for step in unbroken.metrics()]
    assert len(list(Path("backup", name, "checkpoints").iterdir())) == 2
    (follower := RunFollower(RunFolder(run.path))).update()
    assert "Backup: step 9" in follower.still()["text/plain"]

    lose_the_disk()
    again = ftnb.train(config)
    assert (again.status, len(again.metrics("start")), weights(again)) == ("finished", 2, weights(unbroken))
    assert (again.path / "best").exists() and (again.path / "ftnb-data/ftnb-seal.json").exists()


@pytest.mark.parametrize("is_disk_lost", [True, False])
@pytest.mark.extended_except_first
def test_an_extended_run_never_comes_back_with_its_earlier_result(settings, monkeypatch, is_disk_lost):
    shutil.copytree(ftnb.train(settings).path, "as-it-was")
    opened = LocalFileSystem._open

    def no_result(self, path, mode="rb", **options):
        if "w" in mode and "/adapter/" in path and is_disk_lost:
            raise OSError("gone")
        return opened(self, path, mode, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "_open", no_result)
        extended = weights(ftnb.train(longer := settings.replace(train={"steps": 12})))
    lose_the_disk()
    if not is_disk_lost:
        shutil.move("as-it-was", "run")
    assert weights(ftnb.train(longer)) == extended == backed_up()


def test_only_this_calls_run_is_restored_though_its_reward_is_a_function(settings, sums, monkeypatch):
    Path("own_rewards.py").write_text("def short(completions):\n    return [-len(text) for text in completions]\n")
    preference = {"rewards": ["own_rewards:short"], "generations": 2, "max_new_tokens": 3}
    config = settings.replace(
        objective="grpo", preference=preference, lora={"dropout": 0}, train={"steps": 3}, run={"output": None}
    )
    lines = Path(sums).read_text().splitlines(keepends=True)
    for kept in (lines[:-1], lines):
        Path("mine" + Path(sums).suffix).write_text("".join(kept))
        paused_at(2, config := config.replace(data={"path": "mine" + Path(sums).suffix}))
    lose_the_disk()
    run = ftnb.train(config)
    assert [start["step"] for start in run.metrics("start")] == [0, 2]
    assert (len(list(Path("backup").iterdir())), len(list(Path("runs").iterdir()))) == (2, 1)


def test_a_shorter_run_on_a_new_disk_gets_a_backup_of_its_own(settings):
    first = paused_at(5, config := settings.replace(run={"output": None})).path.name
    lose_the_disk()
    run = ftnb.train(config, train={"steps": 3})
    assert run.path.name != first and backed_up(run.path.name) == weights(run)


def test_what_is_deleted_on_one_side_comes_back_from_the_other_without_training(settings):
    before = weights(ftnb.train(settings))
    shutil.rmtree("run/checkpoints")
    Path("backup/run/adapter/adapter_model.safetensors").unlink()
    run = ftnb.train(settings)
    assert len(run.metrics("start")) == 1 and backed_up() == before and Path("run/checkpoints/step-9").exists()


def test_a_run_that_was_started_over_stays_so_though_it_saved_nothing(settings):
    ftnb.train(settings)
    slower = settings.replace(train={"lr": 1e-3})
    ftnb.train(slower, run={"start_over": True, "backup": None})
    for saved in ("checkpoints", "adapter", "best"):
        shutil.rmtree(Path("run", saved))
    assert weights(ftnb.train(slower)) == backed_up()


def test_a_folder_of_the_users_own_is_left_alone(settings, capsys):
    (mine := Path("backup/run/adapter/mine.bin")).parent.mkdir(parents=True)
    mine.write_text("mine")
    run = ftnb.train(settings)
    assert "is up to date" in capsys.readouterr().out and copies_of(run) == 1
    assert [file for file in Path("backup/run").rglob("*") if file.is_file()] == [mine]


def test_a_copy_whose_files_are_late_is_kept_until_they_come(settings, unbroken):
    paused_at(5, settings)
    files = list(Path("backup/run/checkpoints").glob("*/adapter_model.safetensors"))
    late = {file: file.rename(file.parent.name) for file in files}
    lose_the_disk()
    paused_at(1, settings)
    for file, elsewhere in late.items():
        elsewhere.rename(file)
    run = ftnb.train(settings)
    assert run.metrics("start")[-1]["step"] == 5 and weights(run) == weights(unbroken)


def test_a_damaged_copy_is_passed_over(settings, unbroken, capsys):
    paused_at(3, settings), paused_at(5, settings)
    file = Path("backup/run/checkpoints/step-5/adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\1")
    lose_the_disk()
    run = ftnb.train(settings)
    assert "Skipped the damaged run/checkpoints/step-5" in capsys.readouterr().out
    assert run.metrics("start")[-1]["step"] in (3, 4)
    assert weights(run) == weights(unbroken)


def test_a_failing_backup_leaves_training_and_the_last_good_copy_alone(settings, monkeypatch, capsys):
    paused_at(3, settings)
    opened = LocalFileSystem._open

    def full(self, path, mode="rb", **options):
        if "w" in mode and path.endswith(".safetensors"):
            raise OSError("no room, with hf_" + "a" * 30)
        return opened(self, path, mode, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "_open", full)
        run = ftnb.train(settings)
    said = capsys.readouterr().out
    assert run.status == "finished" and "no room" in said and "not up to date" in said and "hf_a" not in said
    assert run.metrics("backup")[-1]["failing"]
    assert Path("backup/run/checkpoints/step-3/ftnb-seal.json").exists() and not Path("backup/run/adapter").exists()
    ftnb.train(settings)
    assert backed_up() == weights(run)


def test_training_never_waits_for_a_slow_backup(settings, monkeypatch):
    has_ended, opened = threading.Event(), LocalFileSystem._open

    def stalled(self, path, mode="rb", **options):
        assert "w" not in mode or not path.endswith(".safetensors") or has_ended.wait(120)
        return opened(self, path, mode, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", stalled)
    run = ftnb.train(settings, run={"keep": 1}, listeners=[lambda event: event["event"] == "end" and has_ended.set()])
    assert not any(event["failing"] for event in run.metrics("backup"))
    assert backed_up() == weights(run)


def test_another_runs_backup_is_never_replaced_unasked(settings):
    before, slower = weights(ftnb.train(settings)), settings.replace(train={"lr": 1e-3})
    lose_the_disk()
    with pytest.raises(InputError, match=r"train\.lr was"):
        ftnb.train(slower)
    run = ftnb.train(slower, run={"start_over": True})
    assert before == backed_up() != weights(run) and copies_of(run) == 1


@pytest.mark.parametrize("start_over", [False, True])
@pytest.mark.extended_except_first
def test_runs_whose_folders_have_one_name_each_come_back(settings, start_over):
    calls = [settings.replace(run={"output": "a/run"})]
    calls.append(settings.replace(train={"lr": 1e-3}, run={"output": "b/run", "start_over": start_over}))
    for step, call in zip((3, 5), calls, strict=True):
        paused_at(step, call)
    shutil.rmtree("a"), shutil.rmtree("b")
    runs = [ftnb.train(call) for call in calls]
    assert [[start["step"] for start in run.metrics("start")] for run in runs] == [[0, 3], [0, 5]]
    assert [copies_of(run) for run in runs] == [1, 1]


@pytest.mark.extended
def test_start_over_replaces_the_copy_of_its_own_folders_run_and_no_other(settings):
    slower = settings.replace(train={"lr": 1e-3}, run={"start_over": True})
    first = ftnb.train(settings)
    ftnb.train(settings, run={"output": "elsewhere/run"})  # the same call, so it is given the same run
    second = ftnb.train(slower, run={"output": "elsewhere/run"})
    assert (copies_of(first), copies_of(second)) == (1, 1)
    third = ftnb.train(slower, train={"lr": 3e-3})
    assert (backed_up(), copies_of(second), len(list(Path("backup").iterdir()))) == (weights(third), 1, 2)


@pytest.mark.parametrize(("method", "base"), [("full", "model"), ("full", "checkpoints/step-2"), ("lora", "adapter")])
@pytest.mark.extended_except_first
def test_starting_over_never_removes_a_base_that_is_in_the_backup(tiny, sums, method, base):
    call = {"method": method, "data": sums, "train": {"steps": 2}}
    run = {"output": "run", "backup": "backup", "report_time": 0}
    ftnb.train(model=tiny, **call, run=run)
    copy = files_in("backup")
    with pytest.raises(InputError, match=r"would replace it\. Set run\.output to a new folder"):
        ftnb.train(model=f"backup/run/{base}", **call, run=run | {"start_over": True})
    assert files_in("backup") == copy
    further = ftnb.train(model=f"backup/run/{base}", **call, run=run | {"start_over": True, "output": "other/run"})
    assert further.status == "finished" and copy.items() < files_in("backup").items()


@pytest.mark.parametrize("name", ["lr[1]", "lr?"])
def test_a_name_that_a_store_would_read_as_a_pattern_is_refused(settings, name):
    with pytest.raises(InputError, match=r"Rename the folder in run\.output"):
        ftnb.train(settings, run={"output": name, "backup": "memory://runs"})
    assert weights(ftnb.train(settings, train={"steps": 1}, run={"output": name})) == backed_up(name)


def test_a_second_sweep_trains_its_own_runs(settings, sums):
    Path("other.jsonl").write_text("".join(Path(sums).read_text().splitlines(keepends=True)[1:]))
    for data in (sums, "other.jsonl"):
        table = ftnb.sweep(settings.replace(data=data, train={"steps": 2}, run={"output": None}), {"train.lr": [1e-3]})
        (run,) = map(ftnb.Run, table["path"])
        assert (run.config.data.path, copies_of(run)) == (data, 1)


@pytest.mark.parametrize("output", [None, "run"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 50)], ids=["missing", "cut"])
@pytest.mark.extended_except_first
def test_a_checkpoints_record_stands_in_for_the_backups_own(settings, output, damage):
    config = settings.replace(run={"output": output})
    name = paused_at(5, config).path.name
    damage(Path("backup", name, "ftnb-run.json"))
    lose_the_disk()
    run = ftnb.train(config)
    assert run.metrics("start")[-1]["step"] == 5 and backed_up(name) == weights(run)


def test_weights_with_no_record_at_all_stop_a_new_launch(settings):
    paused_at(5, settings)
    for record in Path("backup").rglob("ftnb-run.json"):
        record.unlink()
    before = files_in("backup")
    lose_the_disk()
    with pytest.raises(InputError, match="If it is still syncing"):
        ftnb.train(settings)
    assert files_in("backup") == before
    assert copies_of(ftnb.train(settings, run={"start_over": True})) == 1 and files_in("backup/run") == before


@pytest.mark.parametrize("output", [None, "run"])
@pytest.mark.parametrize("failing", ["hub", "store"])
@pytest.mark.extended_except_first
def test_a_server_error_is_tried_again_and_never_starts_the_run_afresh(settings, publish, monkeypatch, output, failing):
    publish("a" * 40)
    config = settings.replace(model="owner/tiny", run={"output": output})
    paused_at(5, config)
    lose_the_disk()
    owner, name = (AutoConfig, "from_pretrained") if failing == "hub" else (LocalFileSystem, "cat_file")
    working = getattr(owner, name)
    failures = [503] * 100

    def flaky(*arguments, **options):
        if failures:
            response = SimpleNamespace(status_code=failures.pop(), headers={}, request=SimpleNamespace(headers={}))
            raise huggingface_hub.errors.HfHubHTTPError("Service Unavailable", response=response)
        return working(*arguments, **options)

    monkeypatch.setattr(owner, name, flaky)
    monkeypatch.setattr("ftnb._errors.time", SimpleNamespace(sleep=lambda seconds: None))
    with pytest.raises(InputError, match=r"503|Service Unavailable"):
        ftnb.train(config)
    restored = [RunFolder(place).status().checkpoint for place in [*Path().glob("run"), *Path().glob("runs/*")]]
    assert restored == ([5] if failing == "hub" else [])  # telling whose copy it is needs no hub
    failures[:] = [503]
    assert ftnb.train(config).metrics("start")[-1]["step"] == 5 and not failures


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + b"!"], ids=["cut", "altered"])
@pytest.mark.extended_except_first
def test_damaged_files_are_sent_again(settings, damage):
    paused_at(8, settings)
    ftnb.train(settings)
    whole = files_in("backup")
    for file in Path("backup").rglob("*.safetensors"):
        file.write_bytes(damage(file.read_bytes()))
    ftnb.train(settings)
    assert [file for file in whole if file.name != "metrics.jsonl" and file.read_bytes() != whole[file]] == []


def test_cut_checkpoints_are_left_to_finish_syncing_while_the_run_is_backed_up(settings, unbroken):
    paused_at(5, settings)
    whole = files_in("backup/run/checkpoints/step-5")
    for file in Path("backup/run/checkpoints").glob("*/adapter_model.safetensors"):
        os.truncate(file, 100)
    cut = files_in("backup/run/checkpoints")
    lose_the_disk()
    paused_at(1, settings)
    assert cut.items() < files_in("backup/run/checkpoints").items()
    assert Path("backup/run/checkpoints/step-1/ftnb-seal.json").exists()
    for file, content in whole.items():
        file.write_bytes(content)
    run = ftnb.train(settings)
    assert run.metrics("start")[-1]["step"] == 5 and weights(run) == weights(unbroken)
    assert [step["loss"] for step in run.metrics()] == [step["loss"] for step in unbroken.metrics()]


@pytest.mark.parametrize("output", [None, "run"])
@pytest.mark.extended_except_first
def test_a_run_that_another_machine_extended_stays_finished(settings, output, capsys):
    config = settings.replace(run={"output": output})
    run = ftnb.train(config)
    before = weights(run)
    run.path.rename("first-machine")
    extended = weights(ftnb.train(config, train={"steps": 12}))
    shutil.rmtree(run.path)
    Path("first-machine").rename(run.path)
    copy = files_in("backup")
    capsys.readouterr()

    again = ftnb.train(config)
    assert (again.path, again.status, weights(again)) == (run.path, "finished", before)
    assert "extended to 12 steps" in capsys.readouterr().out and files_in("backup") == copy
    assert again.export(check=False).is_dir()
    assert weights(ftnb.train(config, train={"steps": 12})) == extended


@pytest.mark.parametrize("key", ["resume_from", "output"])
def test_an_address_belongs_in_run_backup(settings, key):
    with pytest.raises(InputError, match=r"run\.backup") as refusal:
        ftnb.train(settings, run={key: "file://me:hunter2@/some/backup/run"})
    assert "hunter2" not in str(refusal.value) and not Path("file:").exists()


def test_a_backup_that_cant_be_read_stops_only_a_run_with_nothing_on_this_disk(settings, monkeypatch, capsys):
    paused_at(3, settings)

    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(LocalFileSystem, "ls", unreachable)
    monkeypatch.setattr("ftnb._errors.time", SimpleNamespace(sleep=lambda seconds: None))
    assert ftnb.train(settings).status == "finished" and "Carrying on from this disk" in capsys.readouterr().out
    lose_the_disk()
    with pytest.raises(InputError, match="Can't read the backup in backup: ConnectionError: no route"):
        ftnb.train(settings)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("memory://key:hunter2@bucket/runs", "can't be that. Leave the credentials out"),
        ("nowhere://bucket", "Protocol not known"),
        ("hf://you/model", "must be a bucket"),
        ("run/copy", "lie in it"),
        (".", "the run folder itself"),
    ],
)
def test_bad_addresses(settings, address, message):
    with pytest.raises(InputError, match=message):
        ftnb.train(settings, run={"backup": address})
    assert not Path("run").exists()


def test_a_bucket_is_made_private_and_a_public_one_is_refused(settings, monkeypatch):
    made = []
    monkeypatch.setattr(
        huggingface_hub.HfApi, "create_bucket", lambda _, name, *, private, exist_ok: made.append((name, private))
    )
    monkeypatch.setattr(huggingface_hub.HfApi, "bucket_info", lambda *_: SimpleNamespace(private=False))
    with pytest.raises(InputError, match="you/runs is public"):
        ftnb.train(settings, run={"backup": "hf://buckets/you/runs/first"})
    assert made == [("you/runs", True)]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture
def s3(tmp_path, monkeypatch):
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    (home := tmp_path / "weed").mkdir()
    key = {"accessKey": "tester", "secretKey": "only-on-loopback"}
    (home / "s3.json").write_text(
        json.dumps({"identities": [{"name": "t", "credentials": [key], "actions": ["Admin"]}]})
    )
    command = [
        "weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={home}",
        f"-s3.config={home}/s3.json",
    ]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    server = subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    environment = {
        "AWS_ACCESS_KEY_ID": key["accessKey"],
        "AWS_SECRET_ACCESS_KEY": key["secretKey"],
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in (
        environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "NO_PROXY": "127.0.0.1"}
    ).items():
        monkeypatch.setenv(name, value)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        deadline = time.monotonic() + 120
        while not is_listening():
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        (files := fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)).mkdir("bucket")
        files.pipe("bucket/ready", b"1")
        yield files
    finally:
        server.kill()
        server.wait()


KILLED_IN_AN_UPLOAD = """
import os, signal, sys, time, s3fs, ftnb

(step, file), commit = sys.argv[1:], s3fs.S3File.commit

def commit_or_die(self):
    if f"checkpoints/step-{step}/" in self.path and self.path.endswith(file):
        self.fs.call_s3("create_multipart_upload", Bucket=self.bucket, Key=self.key)  # as a large file leaves behind
        os.kill(os.getpid(), signal.SIGKILL)
    commit(self)

def in_step_with_the_backup(event):
    if event["event"] == "step" and event["step"] % 2 and event["step"] > 1:
        seal = f"bucket/runs/run/checkpoints/step-{event['step'] - 1}/ftnb-seal.json"
        while not s3fs.S3FileSystem(use_listings_cache=False).exists(seal):
            time.sleep(0.05)

s3fs.S3File.commit = commit_or_die
ftnb.train("run.yaml", listeners=[in_step_with_the_backup])
"""


@pytest.mark.needs("weed")
@pytest.mark.report
def test_kills_during_uploads_to_a_real_s3_server(settings, unbroken, s3):
    Path("run.yaml").write_text(settings.replace(run={"backup": "s3://bucket/runs"}).to_yaml())
    for step, file in [(4, "adapter_model.safetensors"), (8, "ftnb-seal.json.partial")]:
        killed = python("-c", KILLED_IN_AN_UPLOAD, step, file)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        lose_the_disk()
    assert s3.list_multipart_uploads("bucket")
    run = ftnb.train("run.yaml")
    assert [start["step"] for start in run.metrics("start")] == [0, 2, 6]
    assert weights(run) == weights(unbroken) == s3.cat("bucket/runs/run/adapter/adapter_model.safetensors")
    assert len({path.split("/")[4] for path in s3.find("bucket/runs/run/checkpoints")}) == 2
    assert not s3.list_multipart_uploads("bucket")
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"only-on-loopback" in file.read_bytes()]
