"""One contender of race.py, in a process and perhaps an environment of its own:  race_lane.py LANE.json

All lanes load together. After its first step each waits until it has the card to itself.
"""

import fcntl
import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

BEGAN = time.perf_counter()
LANE = json.loads(Path(sys.argv[1]).read_text())
LOCK = Path(sys.argv[1]).with_name("card.lock").open("a")  # held until the process ends
KINDS = {"attention": "flash|fmha|cudnn", "unpacking": "[dD]equant", "products": "gemm|gemv|nvjet|cutlass|splitK"}


def by_kind(profile) -> dict:
    """Milliseconds of the card's time, by the kind of kernel and for the costliest kernels."""
    kinds, kernels, count = Counter(), Counter(), 0
    for event in profile.profiler.kineto_results.events():
        if "CUDA" in str(event.device_type()) and not event.is_user_annotation():
            kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.name())), "other")
            kinds[kind] += event.duration_ns() / 1e6
            kernels[re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.name())[:120]] += (
                event.duration_ns() / 1e6
            )
            count += 1
    return {"kinds": dict(kinds), "costliest": dict(kernels.most_common(30)), "kernels": count}


def main() -> None:
    fcntl.flock(LOCK, fcntl.LOCK_SH)
    if LANE["contender"]["tool"] == "Unsloth":
        import unsloth  # noqa: F401
    import torch
    from contenders import Contender, Course, limit_memory, train

    course, found = Course(**LANE["course"]), {"seconds": [], "losses": []}
    steps, began = len(course.rows) // course.batch, BEGAN
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def after_step(loss: float) -> None:
        nonlocal began
        torch.cuda.synchronize()
        found["seconds"].append(time.perf_counter() - began)
        found["losses"].append(loss)
        left = steps - len(found["seconds"])
        if left == steps - 1:
            torch.cuda.empty_cache()
            fcntl.flock(LOCK, fcntl.LOCK_UN)
            fcntl.flock(LOCK, fcntl.LOCK_EX)
        if LANE["profile"] and left == 1:
            profile.start()
        if not left:
            if LANE["profile"]:
                profile.stop()
                found["profile"] = by_kind(profile)
            found["gib"] = torch.cuda.max_memory_reserved() / 2**30
            Path(sys.argv[1]).with_suffix(".result").write_text(json.dumps(found))
            os._exit(0)  # saving and reporting are no part of the race
        began = time.perf_counter()

    if LANE["gib"]:
        limit_memory(LANE["gib"], LANE["contender"]["tool"])
    train(Contender(**LANE["contender"]), course, after_step)


main()
