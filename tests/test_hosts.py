"""What a host brings with it: memory limits, other programs, and libraries that ftnb doesn't ask for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ftnb.hardware._machine import GIB, total_ram

JOB = "slurm/uid_1000/job_7"
UNLIMITED = 9223372036854771712
CGROUPS = {
    "Slurm, version 2": (
        f"0::/{JOB}/step_0/user/task_0",
        {f"{JOB}/memory.max": GIB, f"{JOB}/step_0/memory.max": 2 * GIB, f"{JOB}/step_0/user/task_0/memory.max": "max"},
    ),
    "Slurm, version 1": (
        f"5:cpu,cpuacct:/other\n4:memory:/{JOB}/step_0/task_0\n0::/",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": GIB // 2,
            f"memory/{JOB}/step_0/memory.limit_in_bytes": GIB,
            f"memory/{JOB}/step_0/task_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
    "a container, version 2": ("0::/", {"memory.max": GIB}),
    "a container that is told its host's path": ("4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": GIB}),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_the_least_limit_above_the_process_is_its_memory(name, tmp_path):
    memberships, limits = CGROUPS[name]
    files = {f"sys/fs/cgroup/{path}": limit for path, limit in limits.items()} | {"proc/self/cgroup": memberships}
    for path, content in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"{content}\n")
    assert total_ram(tmp_path) == GIB


def test_without_cgroups_all_of_the_memory_counts(tmp_path):
    assert total_ram(tmp_path) == psutil.virtual_memory().total


CROWDED_THEN_IDLE = """
import json, os, resource, sys, time, types
import psutil, torch

numbers = torch.ones(2**17)  # OpenMP has read its settings, and made its threads
import ftnb

ftnb.train(model=sys.argv[1], data=sys.argv[2], train={"steps": 1}, run={"report_time": 0})


def threads_once_others_use(share):
    def cpu_times(percpu):
        seconds = share * time.monotonic() + time.process_time() / len(os.sched_getaffinity(0))
        return [types.SimpleNamespace(user=seconds, nice=0, system=0)] * os.cpu_count()

    psutil.cpu_times = cpu_times
    time.sleep(3)
    return psutil.Process().num_threads()


idle = threads_once_others_use(0)
crowded = threads_once_others_use(1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(200):
    numbers.mul_(1)
    sum(range(10_000))  # a gap that a spinning thread would wait out
sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
print(json.dumps([idle, crowded, sleeps, threads_once_others_use(0), torch.get_num_threads()]))
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs")
@pytest.mark.extended
def test_threads_sleep_only_while_the_machine_is_crowded_even_if_torch_came_first(tiny, sums):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", CROWDED_THEN_IDLE, tiny, sums]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    idle, crowded, sleeps, idle_again, team = json.loads(done.stdout.splitlines()[-1])
    assert crowded > idle >= idle_again
    assert sleeps > 100
    assert team == 2  # so results are the same either way
