"""Starting, pausing and losing ranks. Real processes, over gloo on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from rank_cases import run_case
from rank_runs import Runs

import ftnb
from ftnb.distributed import _spawn
from ftnb.distributed._failure import RankError
from ftnb.run._checkpoints import verified
from ftnb.run._folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny, sums):
    runs = Runs(tmp_path_factory.mktemp("processes"), tiny, sums)
    runs.add("one", "one", {})
    return runs


@pytest.fixture
def misbehave(monkeypatch, forked_children):
    """Has the ranks that ftnb starts run with the given faults."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def misbehave(**faults):
        arguments = ", ".join(f"{key}={value!r}" for key, value in faults.items())
        program = _spawn._RANK.format("rank_cases", "followed_rank").removesuffix("()")
        monkeypatch.setattr(_spawn, "_RANK", f"{program}({arguments})")

    return misbehave


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def assert_failed_with_a_good_checkpoint(folder, reason):
    status = RunFolder(folder).status()
    assert (status.state, status.checkpoint) == ("failed", 2) and reason in status.reason
    assert verified(folder / "checkpoints/step-2")


@pytest.mark.extended
def test_a_cell_restarts_shards_that_ran_out_of_memory_and_an_interrupt_pauses_them(runs, sums, misbehave, capsys):
    misbehave(room=90, slow=0.5)
    changes = {"fit.devices": 2, "fit.micro_tokens": 4096, "run.save_every": 2, "run.start_over": True}
    settings = runs.case("cell", "fsdp", changes)["settings"]
    settings["data"] = settings["data"] | {"path": [json.loads(line) for line in Path(sums).read_text().splitlines()]}
    heard, family, others = [], set(), set(psutil.Process().children(recursive=True))

    def interrupt_at_step_3(event):
        heard.append(event)
        family.update(set(psutil.Process().children(recursive=True)) - others)
        if (event["event"], event.get("step")) == ("step", 3):
            signal.raise_signal(signal.SIGINT)

    run = ftnb.train(settings, listeners=[interrupt_at_step_3])
    assert run.status == "paused" and len(family) >= 6 and not alive(family)
    first, second = (event for event in heard if event["event"] == "start")
    assert (first["step"], second["step"], second["devices"]) == (0, 2, 2) and second["micro_tokens"] < 4096
    assert [event for event in heard if event["event"] == "step"] == run.metrics()
    assert "Paused at step" in capsys.readouterr().out
    assert ftnb.train(settings, fit={"devices": 1, "strategy": "auto"}, run={"start_over": False}).status == "finished"
    runs.assert_same("cell", "one")


def test_offloading_shards_on_one_device_too(runs, monkeypatch, forked_children):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ftnb.train(runs.case("offloaded", "one", {"fit.cpu_offload": True})["settings"])
    assert [(start["devices"], start["strategy"]) for start in runs.events("offloaded", "start")] == [(1, "fsdp")]
    runs.assert_same("offloaded", "one")


def test_a_killed_leader_is_reported_by_the_caller(runs, misbehave):
    misbehave(fault="kill", culprit=0)
    with pytest.raises(RankError, match=r"was killed.*Rank 0 got SIGKILL"):
        ftnb.train(runs.case("killed", "ddp", {"fit.devices": 2, "run.save_every": 2})["settings"])
    assert_failed_with_a_good_checkpoint(runs.root / "killed", "was killed")


@pytest.mark.extended
def test_the_ranks_of_a_killed_command_save_and_leave(runs, tmp_path):
    settings = runs.case("orphans", "ddp", {"fit.devices": 2, "train.steps": 100_000})["settings"]
    Path("run.yaml").write_text(json.dumps(settings))
    folder, environment = RunFolder(runs.root / "orphans"), os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-m", "ftnb", "train", "run.yaml"], env=environment) as command:
        while command.poll() is None and not runs.events("orphans", "step"):
            time.sleep(0.2)
        family = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    deadline = time.monotonic() + 120
    while (left := alive(family)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in left:
        process.kill()
    assert len(family) == 3 and not left
    assert folder.status().state == "paused" and folder.status().checkpoint == folder.status().step


@pytest.mark.extended
def test_two_agents_act_as_two_machines(runs):
    runs.for_ranks.clear()
    runs.add("machines", "fsdp", {}, last_rank={"data.cache_dir": str(runs.root / "its-own-cache")})
    runs.add("unshared", "ddp", {}, last_rank={"run.output": str(runs.root / "its-own-disk")})
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    agents = [runs.start(*options, f"--node-rank={machine}") for machine in (0, 1)]
    first, second = (agent.finish() for agent in agents)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr[-4000:]
    runs.assert_same("machines", "one")
    assert "Finished at step 6" in first.stdout and not second.stdout
    assert "a disk that every machine shares" in runs.seen("unshared", 0)["error"]


FAULTS = {  # of rank 1, at step 3: the exit codes, and what rank 0 shows
    "bug": ([1, 1], "Rank 1 failed with ZeroDivisionError: the real cause"),
    "input": ([2, 2], "Only this rank's file is bad."),
    "kill": ([1, -signal.SIGKILL], "was killed"),
    "stall": ([1, 1], "waited longer than fit.timeout"),
    "freeze": ([1, None], "waited longer than fit.timeout"),
}


def run_alone(runs, name, how, settings, **faults):
    """With no launcher to end the survivor, as when the other rank is on another machine. Gives how they ended."""
    runs.for_ranks.clear()
    runs.add(name, how, settings, **faults)
    done = runs.start().finish()
    assert done.returncode == 0, done.stderr
    errors = [(runs.root / f"{name}.rank{rank}.err").read_text() for rank in (0, 1)]
    return json.loads((runs.root / f"{name}.ended.json").read_text()), *errors


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.extended_except("bug", "kill")
def test_when_one_rank_fails_all_stop_and_its_error_is_the_one_shown(runs, fault):
    codes, message = FAULTS[fault]
    settings = {"run.save_every": 2, "fit.timeout": "8s" if fault in ("stall", "freeze") else "30m"}
    ended, first, second = run_alone(runs, fault, "ddp" if fault == "input" else "fsdp", settings, fault=fault)
    assert ended["codes"] == codes, first + second
    assert ended["time"] - runs.events(fault, "checkpoint")[-1]["time"] < 60
    assert message in first.splitlines()[-1] and "Connection" not in first and not second
    if fault == "input":
        assert first == f"Error: {message}\n"
    assert_failed_with_a_good_checkpoint(runs.root / fault, message)

    run_case(**runs.case(fault, "one", {}))
    runs.assert_same(fault, "one")


@pytest.mark.extended
def test_devices_that_cannot_talk_are_refused_and_do_not_hang(runs):
    ended, first, second = run_alone(runs, "deaf", "ddp", {"fit.timeout": "8s"}, deaf=True)
    assert ended["codes"] == [2, 2], first + second
    assert first.startswith("Error: The 2 devices can't talk to each other") and not second
