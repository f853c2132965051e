"""Running out of memory in torch's own allocator."""

import gc

import pytest
import torch
from stock import adapted, examples_of, our_step

import ftnb
from ftnb.models._tiny import save_tiny, tiny_model
from ftnb.scoring._kernels import KernelConfig
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._memory_settings import MemorySettings, free_memory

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


def test_each_setting_frees_the_card_of_what_it_should():
    layers, tokens, width = 6, 1024, 128
    model = tiny_model(num_hidden_layers=layers, hidden_size=width, intermediate_size=8 * width, vocab_size=1024)
    model, peaks = adapted(model.cuda()).eval(), []
    computed = LogProbModel(model, torch.float32, KernelConfig(gpu=True))
    for rest in [(0,), (0,), (64,), (64, layers), (64, layers, True)]:  # the first warms up
        torch.cuda.reset_peak_memory_stats()
        if rest[2:]:
            computed.offload_embeddings()
            torch.cuda.reset_peak_memory_stats()
        our_step(model, computed, examples_of([tokens]), MemorySettings(tokens, layers, True, *rest))
        peaks.append(torch.cuda.max_memory_allocated())
    _, recomputed, tiled, offloaded, without_table = peaks
    assert recomputed - tiled > 2 * tokens * 8 * width * 4
    assert tiled - offloaded > (layers - 3) * tokens * width * 4
    assert offloaded - without_table == pytest.approx(1024 * width * 4, rel=0.05)
    computed.close()
    assert {weight.device.type for weight in model.parameters()} == {"cuda"}


def test_a_row_that_is_too_long_with_every_layer_recomputed_is_offloaded(settings, assert_same_run, tmp_path):
    sizes = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 64}
    file = settings(
        [{"prompt": f"{n}?", "response": "and " * 490} for n in range(2)],
        model={"name": save_tiny(tmp_path / "deep", **sizes), "precision": "fp32"},
        data={"eval_size": 0},
        train={"batch_size": 1, "steps": 1},
        fit={"recompute": "all"},
    )
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    large = ftnb.train(file, run={"output": "large"})
    inputs, peak = 24 * 1980 * 512 * 4, torch.cuda.max_memory_reserved()
    free_memory()
    torch.cuda.set_per_process_memory_fraction((peak - inputs / 2) / torch.cuda.mem_get_info()[1])
    try:
        small = ftnb.train(file, run={"output": "small"})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "inputs on the host" in small.metrics("notice")[-1]["text"]
    assert_same_run(small, large)


def test_a_step_of_many_micro_batches_takes_the_memory_of_one(settings, tmp_path):
    """The next step's rows are laid out early. Capped attention makes masks for each, which must not pile up."""
    peaks = []

    def listen(event):
        if event["event"] in ("start", "step"):
            peaks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

    model = save_tiny(tmp_path / "capped", "gemma2", num_hidden_layers=1, max_position_embeddings=1024)
    file = settings(
        [{"text": f"{n:03} " * 250} for n in range(26)],
        model={"name": model, "precision": "fp32"},
        train={"batch_size": 12, "steps": 2},
        fit={"micro_tokens": 1024},
    )
    ftnb.train(file, listeners=[listen])
    assert peaks[2] - peaks[1] < 2**21
