"""WERSA against a plain quadratic reference, and as a transformers model."""

import copy
import math

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from ftnb import WersaConfig, WersaForCausalLM
from ftnb.planner._memory_tracker import MemoryTracker
from ftnb.scoring._kernels import KernelConfig
from ftnb.scoring._probe import choose_kernels

CHUNK = 8
SIZES = {"vocab_size": 40, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 32}


def wersa(**settings):
    """A model in which nothing is at its neutral starting value."""
    torch.manual_seed(0)
    own = {"wersa_random_features": 16, "wersa_chunk_size": CHUNK, "initializer_range": 0.25, "dropout": 0.0}
    model = WersaForCausalLM(WersaConfig(**SIZES | own | settings)).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def tokens(*shape):
    return torch.randint(1, 40, shape, generator=torch.Generator().manual_seed(1))


def reference_head(layer, q, k, v, log_bandwidth):
    """One head, a position at a time, from the definition. It shares no code with the layer."""
    length, width = q.shape

    def average(x, level, t):
        if t < 0:
            return torch.zeros_like(x[0])
        return x[t] if level == 0 else (average(x, level - 1, t) + average(x, level - 1, t - 2 ** (level - 1))) / 2

    def features(x, t):
        smooth = [average(x, level, t) for level in range(layer.levels + 1)]
        bands = [smooth[level] - smooth[level + 1] for level in range(layer.levels)] + [smooth[-1]]
        gains = layer.gate_out(layer.gate_in(q[: t + 1].mean(0)).tanh()).sigmoid() * layer.band_weights
        y = sum(gain * band for gain, band in zip(gains, bands, strict=True)) / log_bandwidth.exp() / width**0.25
        turn, half = torch.eye(width, dtype=y.dtype), width // 2
        for i in range(half):
            angle = t / 10_000 ** (i / half)
            turn[i, i] = turn[i + half, i + half] = math.cos(angle)
            turn[i, i + half], turn[i + half, i] = -math.sin(angle), math.sin(angle)
        positive = (layer.directions @ turn @ y).exp()
        return positive / positive.sum()

    queries, keys = (torch.stack([features(x, t) for t in range(length)]) for x in (q, k))
    weights = (queries @ keys.T).tril()
    return weights @ v / (weights.sum(1, keepdim=True) + 1e-9)


@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (1, {}),
        (CHUNK, {}),
        (2 * CHUNK + 1, {}),
        (CHUNK + 1, {"wersa_decomp_levels": 0}),
        (2 * CHUNK + 3, {"wersa_decomp_levels": 4, "hidden_size": 21}),  # bands longer than a chunk; an odd width
    ],
)
def test_chunked_equals_quadratic_in_outputs_and_gradients(length, settings):
    layer = wersa(**settings).double().model.layers[0].attention
    x = torch.randn(length, layer.q_proj.in_features, dtype=torch.double, requires_grad=True)
    heads = (project(x).chunk(layer.heads, -1) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    outputs = [reference_head(layer, *head) for head in zip(*heads, layer.log_bandwidth, strict=True)]
    expected, actual = layer.o_proj(torch.cat(outputs, -1)), layer(x[None])[0][0]
    torch.testing.assert_close(actual, expected)
    wanted = [x, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in (actual, expected)))


@torch.no_grad()
@pytest.mark.parametrize("levels", [0, 2, 4])
def test_later_tokens_never_change_earlier_logits(levels):
    model, ids = wersa(wersa_decomp_levels=levels), tokens(1, 3 * CHUNK + 2)
    whole = model(ids).logits
    for cut in range(1, ids.shape[1]):
        changed = model(torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 40], 1)).logits
        assert changed[:, :cut].equal(whole[:, :cut])
        assert not changed[:, cut].equal(whole[:, cut])
        torch.testing.assert_close(model(ids[:, :cut]).logits, whole[:, :cut], atol=1e-4, rtol=0)


def test_the_gradient_reaches_every_earlier_token_and_no_later_one():
    model = wersa(wersa_chunk_size=128)
    embedded = model.get_input_embeddings()(tokens(1, 300))
    for at in (127, 128, 256):
        (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded).logits[0, at].square().sum(), embedded)
        assert gradient[0].any(-1).tolist() == [True] * (at + 1) + [False] * (299 - at)


@torch.no_grad()
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_text_in_pieces_equals_the_whole_from_a_state_that_does_not_grow(name):
    model, ids, cache, logits, sizes = wersa(), tokens(2, 40), None, [], set()
    for piece in ids.split([1, 1, 2, CHUNK + 1, 1, 26], dim=1):
        output = model(piece, use_cache=True, **{name: cache})
        cache = output.get("cache") or output.get("past_key_values")
        logits.append(output.logits)
        sizes.add(sum(tensor.untyped_storage().nbytes() for state in cache.layers.values() for tensor in state))
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits, atol=1e-4, rtol=0)
    assert len(sizes) == 1


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_generate_reads_each_token_once_and_equals_the_full_forward(options):
    model, ids, read = wersa(), tokens(2, CHUNK + 3), []
    mask = torch.ones_like(ids)
    mask[1, :5] = 0

    def generate(use_cache):
        torch.manual_seed(0)
        settings = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        return model.generate(ids, attention_mask=mask, use_cache=use_cache, **settings, **options)

    plain = generate(use_cache=False)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].shape[1]))
    cached = generate(use_cache=True)
    assert read == [CHUNK + 3] + [1] * 11
    assert cached.sequences.equal(plain.sequences)
    torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=0)


def test_generate_carries_on_from_a_returned_cache():
    model, ids = wersa(), tokens(1, 5)
    first = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
    name = "cache" if "cache" in first else "past_key_values"
    assert model.generate(first.sequences, max_new_tokens=5, **{name: first[name]}).equal(
        model.generate(ids, max_new_tokens=9)
    )


def test_padding_anywhere_changes_neither_logits_nor_gradients():
    model, ids, at = wersa().double(), tokens(5, 20), torch.arange(20)
    mask = torch.stack([at >= 0, at < 9, at >= 11, at % 3 != 1, at < 0])  # none, right, left, holes, all
    padded = model(ids, attention_mask=mask.long()).logits
    alone = torch.cat([model(row[real][None]).logits[0] for row, real in zip(ids[:4], mask, strict=False)])
    assert padded.isfinite().all()
    torch.testing.assert_close(padded[mask], alone)
    wanted = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), wanted) for y in (padded[mask], alone)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_stay_finite_and_close_over_a_long_text(dtype, autocast):
    model, ids = wersa(wersa_chunk_size=128, num_hidden_layers=1, initializer_range=0.1), tokens(1, 2100)
    exact = model(ids).logits
    model = model if autocast else model.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        assert (model(ids).logits - exact)[:, -100:].abs().mean() < 0.02 * exact.abs().mean()
        model.model.layers[0].attention.log_bandwidth.data.fill_(-6)  # e^(w·x) alone would overflow even fp32
        output = model(ids[:, :300], labels=ids[:, :300])
    output.loss.backward()
    assert output.logits.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def loss_gradients_and_peak(model, ids):
    torch.manual_seed(0)
    with MemoryTracker([]) as tracker:
        loss = model(ids, labels=ids).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss, gradients, tracker.peak


def test_recomputation_saves_memory_and_changes_nothing():
    model, ids = wersa(dropout=0.2, num_hidden_layers=4, wersa_chunk_size=64).train(), tokens(2, 128)
    recomputing = copy.deepcopy(model)
    getattr(recomputing, "activation_checkpointing_enable", recomputing.gradient_checkpointing_enable)()
    *plain, more = loss_gradients_and_peak(model, ids)
    *recomputed, less = loss_gradients_and_peak(recomputing, ids)
    torch.testing.assert_close(recomputed, plain)
    assert all(gradient.any() for gradient in plain[1])
    assert less < 0.6 * more


def test_memory_is_linear_in_the_length():
    model = wersa(num_hidden_layers=1, wersa_chunk_size=128).train()
    short, long = (loss_gradients_and_peak(model, tokens(1, length))[2] for length in (512, 2048))
    assert long < 4.1 * short


@pytest.mark.parametrize("tied", [True, False])
def test_the_auto_classes_load_what_was_saved(tmp_path, tied):
    model, ids = wersa(tie_word_embeddings=tied), tokens(1, 12)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is WersaForCausalLM
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    output = model(ids, output_hidden_states=True)
    assert loaded(ids, return_dict=False)[0].equal(output.logits)
    assert len(output.hidden_states) == 3
    assert AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state.equal(output.hidden_states[-1])


def test_what_would_give_wrong_numbers_is_refused():
    model, ids = wersa(), tokens(1, 4)
    for positions in ([0, 1, 0, 1], [0, 0, 1, 2]):
        with pytest.raises(ValueError, match="packed examples"):
            model(ids, position_ids=torch.tensor([positions]))
    with pytest.raises(ValueError, match="packed examples"):
        model(ids, attention_mask=torch.ones(1, 1, 4, 4))
    with pytest.raises(ValueError, match="can't use a DynamicCache"):
        model(ids, past_key_values=DynamicCache())


def test_the_engine_pads_it_and_chunks_its_loss_without_a_notice():
    notices = []
    kernels = choose_kernels(wersa(), torch.float32, KernelConfig(), tokens(40).numpy(), notices.append)
    assert kernels == KernelConfig().without("flat_rows")
    assert notices == []
