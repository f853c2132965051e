"""The generator against stock `generate`. cuda/test_generator_on_cuda.py runs these with another `device`."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from families import FAMILIES, OTHER_DELTA_NETS, published_model, save_published
from stock import adapted, best_on, spec_of, stirred

import ftnb
from ftnb.generation._answers import Answer, Job, Sampling
from ftnb.generation._generator import Generator
from ftnb.generation._lanes import Options
from ftnb.kernels._slots import Step
from ftnb.models._load import load_model
from ftnb.models._spec import DTYPES
from ftnb.models._tiny import tiny_model
from ftnb.scoring._kernels import PLAIN
from ftnb.scoring._log_probs import LogProbModel

RANDOM = np.random.default_rng(0)
OPENING = RANDOM.integers(3, 259, 66)
PROMPTS = [np.r_[OPENING, RANDOM.integers(3, 259, size)] for size in (1, 70, 5, 12)]
PROMPTS += [PROMPTS[2], PROMPTS[3][:-4]]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 96}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
OTHERS = {
    "gpt2": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 96},
    "wersa": {},
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "bloom": {},
    **OTHER_DELTA_NETS,
}


@pytest.fixture(scope="module")
def device():
    return torch.device("cpu")


@contextmanager
def generator_of(model, dtype=torch.float32, kernels=None, **options):
    kernels = kernels or best_on(model.device, dtype).suiting(model)
    with closing(LogProbModel(model.eval(), dtype, kernels)) as tuned:
        yield Generator([tuned], Options(**{"notify": pytest.fail} | options))


@contextmanager
def passes_of(model):
    """The number of tokens in each pass that is made from Python."""
    sizes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel())):
        yield sizes


def stock_answer(model, prompt, count, stops=()):
    ids = torch.tensor(prompt[None], device=model.device)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": stops or None, "use_cache": False}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


@torch.no_grad()
def stock_log_probs(model, prompt, answer, temperature=1):
    ids = torch.tensor([[*prompt, *answer]], device=model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()


def loaded(family, device, **model):
    base = save_published("base", published_model(family))
    settings = {"name": base, "quant": "none", "precision": "fp32"} | model
    return stirred(load_model(spec_of(ftnb.Config(model=settings, lora={"r": 4})), device)).eval()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extended_except("llama", "gemma3", "qwen3_moe", "qwen3_5", "lfm2", "gpt_oss")
def test_greedy_tokens_are_those_of_stock(family, device):
    model = loaded(family, device)
    stops = list(range(264, 272)) if family in ("gemma3n", "gemma4") else []  # they take those for pictures and sounds
    expected = [stock_answer(model, prompt, 11, stops) for prompt in PROMPTS]
    for is_frozen in (True, False):
        with generator_of(model, is_frozen=is_frozen, tokens=64) as generator:
            assert [answer.ids for answer in generator.generate(PROMPTS, stops, 11)] == expected
            assert generator.nbytes  # it has a cache of its own


@pytest.mark.parametrize("kind", OTHERS)
def test_other_architectures_too(kind, device):
    model = tiny_model(kind, **OTHERS[kind]).to(device).eval()
    expected = [stock_answer(model, prompt, 11) for prompt in PROMPTS]
    with generator_of(model, kernels=PLAIN if kind in ("mamba", "bloom") else None) as generator:
        assert [answer.ids for answer in generator.generate(PROMPTS, [], 11)] == expected
        assert bool(generator.nbytes) == (kind not in ("mamba", "bloom"))


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5", "qwen3_moe", "gpt_oss"])
def test_log_probabilities_in_4_bits_and_fp16(family, has_room, device, monkeypatch):
    if not has_room:
        monkeypatch.setattr("ftnb.generation._lanes.WEIGHTS_SHARE", 0)
    model = loaded(family, device, quant="4bit", precision="fp16")
    with generator_of(model, DTYPES["fp16"]) as generator:
        answers = generator.generate(PROMPTS[:3], [], 10, temperature=0.7)
    with torch.autocast(device.type, torch.float16, enabled=family == "qwen3"):
        for prompt, answer in zip(PROMPTS, answers, strict=False):
            expected = stock_log_probs(model, prompt, answer.ids, 0.7)
            assert (torch.tensor(answer.log_probs) - expected).abs().mean() < 0.03


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_an_answer_depends_on_its_numbers_and_not_on_its_neighbours(family, device):
    model = loaded(family, device)
    prompts = PROMPTS * 24
    uniforms = np.random.default_rng(1).random((len(prompts), 20))
    stops = range(3, 25)
    with generator_of(model) as generator:
        together = generator.generate(prompts, stops, 20, temperature=1, uniforms=uniforms)
        for index in (0, 57, 143):
            alone = generator.generate([prompts[index]], stops, 20, temperature=1, uniforms=uniforms[index:])
            assert alone == [together[index]]
    with generator_of(model, kernels=PLAIN) as generator:
        assert generator.generate(prompts[-6:], stops, 20, temperature=1, uniforms=uniforms[-6:]) == together[-6:]
    assert len({len(answer.ids) for answer in together}) > 10
    assert {answer.end for answer in together} == {"stop", "length"}


def test_slots_are_kept_busy_while_prompts_wait(device, monkeypatch):
    monkeypatch.setattr("ftnb.generation._generator.MOST_SLOTS", {device.type: 16})
    model = tiny_model(num_hidden_layers=1).to(device)
    prompts = [[5 + index] for index in range(64)]
    lengths = {}
    while_waiting = []
    steps = []

    def watch(answer):
        lengths[answer] = len(answer.ids)
        if len(lengths) < len(prompts):
            while_waiting[:] = sum(lengths.values()) - len(lengths), len(steps)

    def count(_, args, kwargs):
        if isinstance(kwargs["layout"], Step):
            steps.append(None)

    with generator_of(model, graphs=False) as generator:
        generator.generate([[5]], [], 1)
        model.model.layers[0].register_forward_pre_hook(count, with_kwargs=True)
        uniforms = np.random.default_rng(0).random((64, 300))
        answers = generator.generate(prompts, range(3, 7), 300, temperature=1, uniforms=uniforms, on_growth=watch)
    useful, taken = while_waiting
    assert np.std([len(answer.ids) for answer in answers]) > 30
    assert 0.85 <= useful / (16 * taken) <= 1


def test_what_prompts_share_is_computed_once(device):
    model = tiny_model().to(device)
    examples = RANDOM.integers(3, 259, 300)
    prompts = [np.r_[examples, 3 + index, 9] for index in range(200)]
    without_examples = [[260 + index % 10, 3 + index] for index in range(200)]
    with generator_of(model) as generator, passes_of(model) as passes:
        generator.generate([[5]], [], 1)
        passes.clear()
        generator.generate(prompts[:150], [], 1)
        generator.generate(prompts[150:], [], 1)
        assert len(passes) > 2 and sum(passes) == 300 + 200 * 2
        passes.clear()
        generator.generate([prompt for pair in zip(prompts, without_examples, strict=True) for prompt in pair], [], 1)
        assert sum(passes) <= 400 * 2
        passes.clear()
        generator.generate([prompts[0][1:]] * 8, [], 1, temperature=1)
        assert sum(passes) == 301


def test_an_answer_that_outgrows_its_slot_goes_on(device):
    model = tiny_model(num_hidden_layers=1).to(device).eval()
    with generator_of(model) as generator:
        (answer,) = generator.generate([PROMPTS[0]], [], 700, temperature=1)
    assert len(answer.ids) == 700
    torch.testing.assert_close(
        torch.tensor(answer.log_probs), stock_log_probs(model, PROMPTS[0], answer.ids), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kernels", [None, PLAIN])
def test_running_out_of_memory_halves_the_slots_and_loses_nothing(kernels, device):
    model = adapted(tiny_model()).to(device)
    prompts = [[5 + index, 9] for index in range(16)]
    notices, grown = [], []

    def fail(_, inputs):
        if len(grown) > 40 and len(notices) < 2:
            raise torch.OutOfMemoryError

    with generator_of(model, kernels=kernels, graphs=False, notify=notices.append) as generator:
        expected = generator.generate(prompts, range(3, 30), 30)
        with model.get_input_embeddings().register_forward_pre_hook(fail):
            answers = generator.generate(prompts, range(3, 30), 30, on_growth=lambda answer: grown.append(answer.end))
    assert answers == expected
    assert len(grown) - grown.count(None) == 16  # each was finished once
    first, second = (int(notice.split()[-5]) for notice in notices)
    assert 1 <= second == first // 2 <= 4


def test_a_prompt_that_can_never_fit_is_refused_and_the_next_is_answered(device):
    model = tiny_model().to(device)

    def fail(_, inputs):
        if inputs[0].numel() > 100:
            raise torch.OutOfMemoryError

    with generator_of(model, notify=print) as generator, model.get_input_embeddings().register_forward_pre_hook(fail):
        with pytest.raises(ftnb.InputError, match="A prompt of 200 tokens doesn't fit"):
            generator.generate([[5], [6] * 200], [], 3)
        assert len(generator.generate([[5]], [], 3)[0].ids) == 3


def test_a_model_whose_slots_go_wrong_gets_transformers_loop(device):
    model = tiny_model().to(device).eval()
    expected = stock_answer(model, PROMPTS[0], 6)
    notices = []

    def spoil(_, args, kwargs, output):
        return (-output[0], None) if hasattr(kwargs.get("layout"), "attend") else None

    model.model.layers[0].self_attn.register_forward_hook(spoil, with_kwargs=True)
    with generator_of(model, notify=notices.append) as generator:
        assert generator.generate(PROMPTS[:1], [], 6)[0].ids == expected
    assert "transformers' own loop" in notices[-1]


def labels_of(count):
    random = np.random.default_rng(count)
    return {f"label {index}": [*random.integers(3, 259, random.integers(1, 5)).tolist(), 2] for index in range(count)}


@pytest.mark.parametrize(("family", "kernels"), [("qwen3", None), ("qwen3_5", None), ("qwen3", PLAIN)])
@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.extended_except_first
def test_labels_are_chosen_as_by_scoring_them_all(family, kernels, count, device):
    model, labels = loaded(family, device), labels_of(count)
    with generator_of(model, kernels=kernels, tokens=128) as generator:
        chosen = generator.choose(PROMPTS[:2], labels)
    for prompt, (label, confidence, _) in zip(PROMPTS, chosen, strict=False):
        shares = torch.stack([stock_log_probs(model, prompt, ids).sum() for ids in labels.values()]).softmax(0)
        assert label == list(labels)[shares.argmax()]
        assert confidence == pytest.approx(shares.max().item(), abs=1e-5 if count == 10 else 1e-3)


def test_a_thousand_labels_cost_a_few_times_what_ten_do(device):
    model = tiny_model().to(device)
    model.lm_head.weight.data *= 20  # as sure of its own answers as a trained model
    costs = []
    with generator_of(model) as generator, passes_of(model) as passes:
        learned = {str(answer.ids): answer.ids for answer in generator.generate(PROMPTS[:4], [], 4)}
        for count in (10, 1000):
            passes.clear()
            generator.choose(PROMPTS[:4], labels_of(count - 4) | learned)
            costs.append(sum(passes))
    assert costs[1] < 10 * costs[0]


def test_a_prompt_that_overflows_spoils_no_other_answer(device):
    model = tiny_model(tie_word_embeddings=False).to(device).eval()
    model.get_input_embeddings().weight.data[77] = torch.inf
    sound = [[5, 6], [8, 9, 10, 11, 12, 13, 14, 15], [*range(100, 170), 5], [*range(100, 170), 6]]
    expected = [stock_answer(model, np.array(prompt), 4) for prompt in sound]
    overflowing = [[5, 6, 8, 9, 10, 11, 77], [*range(100, 170), 77]]
    with generator_of(model) as generator:
        generator.generate(overflowing * 2, [], 4)
        assert [answer.ids for answer in generator.generate(sound, [], 4)] == expected
    with generator_of(model) as generator:
        assert [answer.ids for answer in generator.generate(sound + overflowing, [], 4)[:4]] == expected
        assert [answer.ids for answer in generator.generate(sound, [], 4)] == expected
        labels = {"yes": [20, 2], "no": [21, 2]}
        chosen = generator.choose(sound + overflowing, labels)[:4]
        for choice, alone in zip(chosen, generator.choose(sound, labels), strict=True):
            assert (choice.label, choice.share) == (alone.label, pytest.approx(alone.share, abs=1e-4))
            np.testing.assert_allclose(choice.state, alone.state, atol=1e-4)


def test_a_number_just_under_one_draws_no_impossible_token(device):
    model = tiny_model().to(device)
    with generator_of(model) as generator:
        (greedy,) = generator.generate([[5, 6]], [], 4)
        assert generator.generate([[5, 6]], [], 4, temperature=1e-6, uniforms=np.full((1, 4), 1 - 1e-9)) == [greedy]


def test_running_out_of_memory_once_does_not_slow_later_calls(device):
    model = loaded("qwen3", device, quant="4bit")
    prompts = [[5 + index, 9] for index in range(16)]
    notices = []

    def fail(_, inputs):
        if len(notices) < 2:
            raise torch.OutOfMemoryError

    with generator_of(model, graphs=False, notify=notices.append) as generator:
        generator.generate(prompts, [], 3)
        size = generator.nbytes
        with model.get_input_embeddings().register_forward_pre_hook(fail):
            generator.generate(prompts[:1], [], 3)
        with passes_of(model) as passes:
            generator.generate(prompts, [], 3)
        assert (passes, generator.nbytes) == ([32, 16, 16], size)


def test_a_cache_that_fills_the_memory_is_not_kept(device, monkeypatch):
    with generator_of(tiny_model().to(device)) as generator:
        expected = generator.generate(PROMPTS, [], 3)
        size = generator.nbytes
        monkeypatch.setattr("ftnb.generation._lanes.free_bytes_on", lambda device: 2 * size)
        assert generator.generate(PROMPTS, [], 3) == expected
        assert generator.nbytes == 0 < size


@pytest.mark.parametrize("last", [0, 1], ids=["prompts", "step"])
def test_a_call_that_is_stopped_midway_leaves_the_next_unchanged(last, device):
    model = loaded("qwen3_5", device, quant="4bit")
    passes = iter(range(2))

    def interrupt(*_):
        if next(passes) == last:
            raise KeyboardInterrupt

    def refuse(answer):
        if len(answer.ids) > last:
            raise ValueError

    with generator_of(model) as generator:
        expected = generator.generate(PROMPTS[2:4], [], 3)
        generator.release()
        with generator.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            generator.generate(PROMPTS[2:4], [], 3)
        assert generator.generate(PROMPTS[2:4], [], 3) == expected
        with pytest.raises(ValueError):
            generator.generate(PROMPTS[:2], [], 3, on_growth=refuse)
        assert generator.generate(PROMPTS[2:4], [], 3) == expected


def test_kernels_that_are_interrupted_going_in_come_out_again(device, monkeypatch):
    """Left in, they would apply the adapter to the answers of the base too."""
    model = adapted(tiny_model()).to(device).eval()
    with model.disable_adapter():
        expected = stock_log_probs(model, [5, 6], [7, 8])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model.get_base_model().model), "set_attn_implementation", interrupt)
        LogProbModel(model, torch.float32, best_on(device).suiting(model))
    with model.disable_adapter():
        torch.testing.assert_close(stock_log_probs(model, [5, 6], [7, 8]), expected)


@pytest.mark.parametrize("options", [{"max_new_tokens": 1e3}, {"max_new_tokens": "9"}, {"temperature": None}])
def test_a_limit_or_a_temperature_of_the_wrong_kind_is_named(options):
    with generator_of(tiny_model()) as generator, pytest.raises(ftnb.InputError, match=next(iter(options))):
        generator.generate([[5]], [], **{"max_new_tokens": 2} | options)


def test_inside_a_callers_autocast_answers_come_from_the_weights_as_they_are(device):
    """Until the outermost autocast ends, torch would reuse its 16-bit copies of the trained weights."""
    model = tiny_model().to(device)
    with generator_of(model, torch.float16, is_frozen=False) as generator:
        with torch.autocast(device.type, torch.float16):
            before = generator.generate(PROMPTS[:2], [], 10)
            model.model.layers[0].mlp.down_proj.weight.data *= -3
            after = generator.generate(PROMPTS[:2], [], 10)
        assert before != after == generator.generate(PROMPTS[:2], [], 10)


@pytest.mark.parametrize(
    ("kind", "settings", "is_kept"),
    [("llama", {}, True), ("gemma2", {"sliding_window": 40}, False), ("wersa", {}, False)],
)
def test_a_later_turn_is_what_stock_gives_and_computes_only_its_new_tokens(kind, settings, is_kept, device):
    model = tiny_model(kind, **settings).to(device).eval()
    random = np.random.default_rng(0)
    job = Job(range(0, 272, 4), arrivals=list, episodes=3)

    def turn(prompt, computed=None):
        return Answer(prompt, random.random(40), sampling=Sampling(1), computed=computed)

    first = [turn(random.integers(3, 259, size)) for size in (50, 44, 61)]
    with generator_of(model) as generator:
        generator.write(first, job)
        generator.write([turn(np.arange(3, 90))], job)  # another takes a slot meanwhile
        later = []
        for answer, size in zip(first, (9, 1, 20), strict=True):
            later.append(turn(np.r_[answer.tokens(), random.integers(3, 259, size)], answer.computed))
        with passes_of(model) as sizes:
            generator.write(later, Job((), arrivals=list, episodes=3))
    assert (sizes[0] == 10 + 2 + 21) == is_kept
    for answer in later:
        assert answer.log_probs == pytest.approx(stock_log_probs(model, answer.prompt, answer.ids).tolist(), abs=1e-4)
