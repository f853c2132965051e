"""Running out of memory in torch's own allocator."""

import gc

import torch

import ftnb

ROWS = [{"prompt": f"{n}?", "response": f"{n} and " * (90 + n)} for n in range(18)]


def test_a_run_that_runs_out_of_memory_learns_what_it_does_on_a_large_card(settings, assert_same_run):
    file = settings(
        ROWS,
        model={"quant": "4bit", "precision": "fp32"},
        data={"max_length": 1024},
        train={"batch_size": 16, "steps": 3},
        fit={"micro_tokens": 16384, "recompute": 0},
    )
    torch.cuda.reset_peak_memory_stats()
    large = ftnb.train(file, run={"output": "large"})
    gc.collect()
    torch.cuda.empty_cache()
    held, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()
    failures = torch.cuda.memory_stats()["num_ooms"]

    # The planner still sees the whole card, so the shortage comes as a surprise in the middle of a step.
    torch.cuda.set_per_process_memory_fraction((held + (peak - held) / 2) / torch.cuda.mem_get_info()[1])
    try:
        small = ftnb.train(file, run={"output": "small"})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    def retries(run):
        return [notice for notice in run.metrics("notice") if notice["text"].startswith("Out of memory")]

    assert not retries(large)
    assert torch.cuda.memory_stats()["num_ooms"] - failures == len(retries(small)) > 0
    assert_same_run(small, large)
