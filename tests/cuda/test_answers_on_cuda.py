"""What only a card shows of the generator: its memory, its graphs, and a second card."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from preferences import letters
from test_generator import PROMPTS, generator_of, stock_answer

import ftnb
from ftnb.generation._generator import Generator
from ftnb.models._tiny import tiny_model
from ftnb.scoring._memory_settings import free_memory

ON_EVERY_CARD = """
import collections, json, sys, torch, ftnb

passes = collections.Counter()

def count(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        passes[inputs[0].device.index] += 1

torch.nn.modules.module.register_module_forward_pre_hook(count)
rows = [{"prompt": f"Ticket {n}: " + "so " * 20, "response": ("yes", "no")[n % 2]} for n in range(100, 180)]
run = ftnb.Run("run")
results = {}
for name, work in {
    "generate": lambda: run.generate([row["prompt"] for row in rows], max_new_tokens=4),
    "predict": lambda: run.predict([{"prompt": row["prompt"]} for row in rows]).to_dict("list"),
    "report": lambda: run.evaluate(rows, max_new_tokens=4)["answers"],
}.items():
    passes.clear()
    results[name] = {"result": work(), "passes": dict(passes)}
json.dump(results, open(sys.argv[1], "w"))
"""


def test_two_cards_answer_as_one_does(settings, mock):
    if not mock and torch.cuda.device_count() < 2:
        pytest.skip("this takes two cards")
    rows = [{"prompt": f"Ticket {n}", "response": ("yes", "no")[n % 2]} for n in range(32)]
    ftnb.train(settings(rows, model={"precision": "fp32"}, fit={"devices": "auto" if mock else 2}))

    def answers(name, **environment):
        subprocess.run([sys.executable, "-c", ON_EVERY_CARD, name], env=os.environ | environment, check=True)
        return json.loads(Path(name).read_text())

    two = answers("two.json", MOCK_T4_COUNT="2")
    one = answers("one.json", CUDA_VISIBLE_DEVICES="0")
    for name in ("generate", "predict", "report"):
        assert (set(one[name]["passes"]), set(two[name]["passes"])) == ({"0"}, {"0", "1"}), name
    assert two["generate"]["result"] == one["generate"]["result"]
    assert two["report"]["result"] == one["report"]["result"]
    assert two["predict"]["result"]["prediction"] == one["predict"]["result"]["prediction"]
    assert two["predict"]["result"]["confidence"] == pytest.approx(one["predict"]["result"]["confidence"], abs=2e-4)


def test_a_card_that_fills_up_halves_the_slots():
    model = tiny_model(head_dim=256).cuda()
    prompts = [[5 + index, 9] for index in range(64)]
    notices = []
    taken = []
    sizes = []

    def fill_the_card(*_):
        """Once the cache has been sized, and before it is allocated."""
        if not taken:
            taken.append(torch.cuda.memory_reserved() + size / 2)
            torch.cuda.set_per_process_memory_fraction(taken[0] / torch.cuda.mem_get_info()[1])

    with generator_of(model, notify=notices.append) as generator:
        expected = generator.generate(prompts, [], 4)
        size = generator.nbytes
        generator.release()
        free_memory()
        failures = torch.cuda.memory_stats()["num_ooms"]
        try:
            with model.get_input_embeddings().register_forward_pre_hook(fill_the_card):
                answers = generator.generate(prompts, [], 4, on_growth=lambda _: sizes.append(generator.nbytes))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert generator.nbytes == 0  # it would have left the card full
    assert answers == expected
    assert 0 < max(sizes) <= size / 2
    assert torch.cuda.memory_stats()["num_ooms"] - failures == len(notices) > 0
    assert "32 answers at a time" in notices[0]


@pytest.mark.parametrize("when", ["in the probe", "later"])
def test_a_failed_capture_costs_only_a_notice(when):
    model = tiny_model().cuda().eval()
    expected = [stock_answer(model, prompt, 11) for prompt in PROMPTS]
    notices = []

    def read_on_the_host(_, inputs):
        inputs[0].sum().item()

    with generator_of(model, notify=notices.append) as generator:
        if when == "later":
            generator.generate(PROMPTS[:1], [], 3)
        with model.model.norm.register_forward_pre_hook(read_on_the_host):
            for _ in range(2):
                assert [answer.ids for answer in generator.generate(PROMPTS, [], 11)] == expected
        assert generator.nbytes
    (notice,) = notices
    assert "without CUDA graphs" in notice


def test_a_capture_that_is_interrupted_is_made_again():
    model = tiny_model().cuda().eval()
    expected = [stock_answer(model, prompt, 11) for prompt in PROMPTS]

    def interrupt(_, inputs):
        if inputs[0].shape[1] == len(PROMPTS):
            raise KeyboardInterrupt

    with generator_of(model) as generator:
        with model.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            generator.generate(PROMPTS, [], 11)
        assert [answer.ids for answer in generator.generate(PROMPTS, [], 11)] == expected


@pytest.mark.parametrize("lora", [{}, {"dora": True}], ids=["lora", "dora"])
def test_grpo_samples_with_graphs_and_trains_in_the_memory_of_their_cache(lora, settings, monkeypatch):
    file = settings(
        [{"prompt": f"Say {n}"} for n in range(9)],
        objective="grpo",
        model={"quant": "4bit", "precision": "fp16"},
        lora=lora,
        data={"eval_size": 0},
        train={"steps": 3, "lr": 1e-2},
        preference={"rewards": letters, "generations": 4, "max_new_tokens": 17},
    )
    generate = Generator.generate
    calls = Counter()
    generators = []
    held = []

    def watched(generator, *args, **options):
        generators.append(generator)
        completions = generate(generator, *args, **options)
        assert generator.nbytes
        return completions

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and generators:
            calls["steps in Python"] += inputs[0].numel() <= 16
            if torch.is_grad_enabled():
                held.append(generators[-1].nbytes)

    monkeypatch.setattr(Generator, "generate", watched)
    monkeypatch.setattr("ftnb.training._policy.free_bytes_on", lambda device: 14 * 2**30)  # as on a T4
    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        run = ftnb.train(file)
    assert run.status == "finished"
    assert not [notice for notice in run.metrics("notice") if "generat" in notice["text"]]
    assert 0 < calls["steps in Python"] < 16
    assert set(held) == {0}
    assert all(0 < step["sampling_gap"] < 0.01 for step in run.metrics())
