"""How a run fits never changes what it learns. cuda/test_equality_on_cuda.py runs these with another `device`."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import DELTA_HEADS, OTHER_DELTA_NETS, SMALL_EXPERTS, published_model
from hypothesis import given, settings
from hypothesis import strategies as st
from stock import (
    adapted,
    assert_same_step,
    best_on,
    examples_of,
    our_step,
    spec_of,
    stirred,
    stock_step,
    take_gradients,
)
from transformers import CONFIG_MAPPING, masking_utils, modeling_flash_attention_utils
from transformers.models.qwen3_5 import modeling_qwen3_5

from ftnb import Config
from ftnb.data._groups import Example
from ftnb.kernels._compile import Compiler, Fusable
from ftnb.kernels._tree import PackedLayout
from ftnb.models._load import load_model
from ftnb.models._spec import DTYPES
from ftnb.models._tiny import save_tiny, tiny_model
from ftnb.models._towers import drop_towers
from ftnb.scoring._kernels import KERNELS, PLAIN, KernelConfig
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._memory_settings import MemorySettings
from ftnb.scoring._probe import choose_kernels

TUNED = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {
        "sliding_window": 8,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 60, "max_window_layers": 1},
    "qwen3": {},
    "phi3": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.5},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
}
FALLING_BACK = {"mamba": {"state_size": 4}, "bloom": {}}
FITS = [
    MemorySettings(1, 0),
    MemorySettings(100, 1, graph_tokens=4096),
    MemorySettings(4096, 0, share_prefix=False),
    MemorySettings(4096, 2, graph_tokens=4096),
    MemorySettings(4096, 1, tile_tokens=70, offload_activations=1, offload_embeddings=True),
]
EXAMPLES = examples_of([5, 1, 40, 140, 17, 12], prefix=21)


@pytest.fixture(scope="module")
def device():
    return torch.device("cpu")


@pytest.fixture(scope="module")
def tuned(device):
    return best_on(device)


def probed(model, best, dtype=torch.float32):
    notices = []
    return choose_kernels(model, dtype, best, np.arange(30, 70), notices.append), notices


def assert_equal_at_every_fit(model, kernels, examples=EXAMPLES, fits=FITS):
    expected = stock_step(model.eval(), examples)
    with closing(LogProbModel(model, torch.float32, kernels)) as computed:
        for fit in fits:
            assert_same_step(our_step(model, computed, examples, fit), expected)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", [*TUNED, *FALLING_BACK])
def test_architectures(kind, method, device, tuned):
    model = tiny_model(kind, **(TUNED | FALLING_BACK)[kind]).to(device)
    model = adapted(model) if method == "lora" else model
    kernels, notices = probed(model, tuned)
    expected = tuned.suiting(model)
    assert (kernels, len(notices)) == ((expected, 0) if kind in TUNED else (expected.without("flat_rows", "graphs"), 1))
    assert_equal_at_every_fit(model, kernels)
    if not kernels.gpu:
        assert_equal_at_every_fit(
            model, replace(kernels, gpu=True), fits=[MemorySettings(1, 0), MemorySettings(4096, 1)]
        )


@pytest.mark.parametrize(
    "kernels", [KernelConfig(), KernelConfig(gpu=True), PLAIN], ids=["as on a CPU", "as on a GPU", "plain"]
)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.extended_except("llama")
def test_a_long_example_on_each_path(kind, kernels, device):
    model = adapted(tiny_model(kind, **TUNED[kind]).to(device))
    assert_equal_at_every_fit(model, kernels, [*EXAMPLES, *examples_of([530], 21)])


@pytest.mark.parametrize(
    "lora",
    [{"dora": True}, {"rslora": True}, {"bias": "all"}, {"targets": ["q_proj", "lm_head", "embed_tokens"]}],
    ids=str,
)
def test_kinds_of_adapter(lora, device, tuned):
    assert_equal_at_every_fit(adapted(tiny_model("qwen2").to(device), **lora), tuned)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 30, 300]), st.lists(st.integers(1, 300), min_size=1, max_size=4)),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 900),
    st.booleans(),
)
def test_any_examples_at_any_micro_batch_size(families, budget, gpu):
    examples = [e for seed, (prefix, lengths) in enumerate(families) for e in examples_of(lengths, prefix, seed)]
    model = adapted(tiny_model("mistral", sliding_window=100))
    assert_equal_at_every_fit(model, KernelConfig(gpu=gpu), [*examples, examples[0]], [MemorySettings(budget, 0)])


def branching(seed, depth, longest):
    """The paths of a random tree. Some end inside it, and a shared token may be learned by several."""
    random, paths, examples = np.random.default_rng(seed), [np.array([5])], []
    for _ in range(depth):
        grown = (np.r_[path, random.integers(3, 259, random.integers(1, longest))] for path in paths for _ in range(2))
        paths = [path for at, path in enumerate(grown) if not at or random.random() < 0.7]
        examples += [
            Example(ids, np.where(np.arange(len(ids)) < random.integers(len(ids)), -100, ids)) for ids in paths
        ]
    return examples


@pytest.mark.parametrize("gpu", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize(
    ("kind", "longest"),
    [("llama", 20), ("llama", 250), ("qwen2", 120), ("gemma2", 120), ("lfm2", 60), ("gpt_oss", 120)],
)
def test_a_tree_of_any_depth(kind, longest, gpu, device):
    model, examples = adapted(tiny_model(kind, **TUNED[kind]).to(device)), branching(longest, 4, longest)
    fits = [MemorySettings(2**15, 0), MemorySettings(2**15, 2), MemorySettings(3 * longest, 1)]
    assert_equal_at_every_fit(model, KernelConfig(gpu=gpu), examples, fits)
    if gpu and device.type == "cuda":
        assert_equal_at_every_fit(model, best_on(device).suiting(model), examples, fits)


@pytest.mark.parametrize("flat", [True, False], ids=["flat", "padded"])
@pytest.mark.parametrize("rope", ["longrope", "dynamic"])
def test_rope_that_depends_on_length(rope, flat, device, tuned):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 40}
    parameters = {"rope_type": rope, "factor": 2.0, "rope_theta": 1e4} | (factors if rope == "longrope" else {})
    model = adapted(tiny_model(rope_parameters=parameters, max_position_embeddings=80 if rope == "longrope" else 40))
    model, kernels = model.to(device), tuned.suiting(model) if flat else tuned.without("flat_rows")
    # The stock model remembers its longest row, so it gives each example's own loss only in rising order.
    expected = stock_step(model.eval(), sorted(EXAMPLES, key=lambda example: len(example.ids)))
    with closing(LogProbModel(model, torch.float32, kernels)) as computed:
        for examples in (EXAMPLES, EXAMPLES[::-1]):
            assert_same_step(our_step(model, computed, examples, MemorySettings(4096, 2)), expected)


def test_a_router_that_is_a_linear_layer_gets_no_adapter():
    model = adapted(tiny_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64))
    assert_equal_at_every_fit(model, probed(model, KernelConfig())[0], fits=[MemorySettings(4096, 1)])


def test_an_overflow_leaves_the_probe_with_the_plain_path():
    model = tiny_model("mamba", state_size=4)
    model.get_input_embeddings().weight.data.fill_(torch.inf)
    assert probed(model, KernelConfig())[0] == PLAIN


@pytest.mark.parametrize(("kind", "quant"), [("qwen2", "4bit"), ("qwen2", "8bit"), ("gpt2", "none")])
def test_trained_biases_stay_in_fp32(tmp_path, kind, quant):
    config = Config(
        model={"name": save_tiny(tmp_path, kind), "quant": quant, "precision": "bf16"}, lora={"bias": "all"}
    )
    model = load_model(spec_of(config), torch.device("cpu"))
    _, gradients = our_step(
        model, LogProbModel(model, torch.bfloat16, KernelConfig()), EXAMPLES, MemorySettings(4096, 1)
    )
    assert any(name.endswith("bias") and gradient.any() for name, gradient in gradients.items())
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}


def test_the_experts_balancing_loss_is_kept(device, tuned):
    model = tiny_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5).to(device)
    _, expected = stock_step(model.eval(), EXAMPLES)
    with closing(LogProbModel(model, torch.float32, tuned)) as computed:
        _, gradients = our_step(model, computed, EXAMPLES, MemorySettings(1, 2))
    assert_same_step((1, gradients), (1, expected))


def loaded(folder, device, new_tokens=(), **model):
    config = Config(model={"name": folder, "quant": "none", "precision": "fp32"} | model, lora={"r": 4})
    return stirred(load_model(spec_of(config), device, new_tokens=new_tokens))


def test_a_loaded_model_keeps_its_attention_cap(tmp_path, device, tuned):
    model = loaded(save_tiny(tmp_path, "gemma2", attn_logit_softcapping=1.0), device)
    assert probed(model, tuned) == (tuned.suiting(model), [])


def test_nf4(tiny, device, tuned):
    model = loaded(tiny, device, quant="4bit")
    tuned = tuned.suiting(model)
    assert probed(model, tuned) == (tuned, [])
    assert_equal_at_every_fit(model, tuned)


def test_int8_one_example_at_a_time(tiny, device, tuned):
    """Its outliers depend on the micro-batch, and it rounds its inputs to 8 bits."""
    model = loaded(tiny, device, quant="8bit")
    tuned = tuned.suiting(model)
    assert probed(model, tuned) == (tuned, [])
    expected = stock_step(model.eval(), EXAMPLES)
    with closing(LogProbModel(model, torch.float32, tuned)) as computed:
        assert_same_step(our_step(model, computed, EXAMPLES, MemorySettings(1, 2)), expected, tolerance=0.02)


@pytest.mark.parametrize("tied", [True, False])
def test_the_rows_of_new_tokens(tmp_path, tied, device, tuned):
    model = loaded(save_tiny(tmp_path, tie_word_embeddings=tied), device, new_tokens=[int(EXAMPLES[0].ids[-2]), 280])
    assert sum("trainable_tokens" in name for name, p in model.named_parameters() if p.requires_grad) == 2 - tied
    assert_equal_at_every_fit(model, tuned)


@pytest.mark.parametrize("quant", ["none", "4bit"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_round_no_worse_than_stock(tiny, precision, quant, device, tuned):
    if precision == "bf16" and tuned.gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("ftnb computes in fp16 on a card without native bf16")

    def error(gradients):
        return torch.nn.utils.get_total_norm([gradients[name] - gradient for name, gradient in exact.items()])

    model, dtype = loaded(tiny, device, quant=quant, precision=precision), DTYPES[precision]
    wide = loaded(tiny, device, quant=quant)
    wide.load_state_dict({name: p for name, p in model.named_parameters() if p.requires_grad}, strict=False)
    _, exact = stock_step(wide, EXAMPLES)
    with torch.autocast(device.type, dtype):
        _, stock = stock_step(model, EXAMPLES)
    tuned = best_on(device, dtype).suiting(model)
    assert probed(model, tuned, dtype) == (tuned, [])
    computed = LogProbModel(model, dtype, tuned)
    for fit in (MemorySettings(4096, 1, graph_tokens=4096), FITS[-1]):
        _, ours = our_step(model, computed, EXAMPLES, fit)
        assert error(ours) < 1.2 * error(stock) < 0.3 * torch.nn.utils.get_total_norm(list(exact.values()))


@pytest.fixture
def attention_dropout():
    return 0.1


def test_dropout_is_the_same_when_recomputed(device, tuned, attention_dropout):
    model = adapted(tiny_model("gpt2", attn_pdrop=attention_dropout).to(device), dropout=0.2).train()
    computed, steps = LogProbModel(model, torch.float32, tuned.suiting(model)), []
    for seed, recompute in [(0, 0), (0, 2), (1, 0)]:
        torch.manual_seed(seed)
        steps.append(our_step(model, computed, EXAMPLES, MemorySettings(4096, recompute)))
    assert_same_step(steps[1], steps[0])
    assert steps[2][0] != steps[0][0]


def test_tiles_draw_the_same_dropout_in_both_passes(device, tuned):
    """The gradient must be that of the loss that was reported, which a small step along it tells."""
    model = adapted(tiny_model().to(device), dropout=0.3).train()
    computed, fit = LogProbModel(model, torch.float32, tuned), MemorySettings(4096, 2, tile_tokens=50)
    step = 2e-3
    torch.manual_seed(0)
    loss, gradients = our_step(model, computed, EXAMPLES, fit)
    norm = float(torch.nn.utils.get_total_norm(list(gradients.values())))
    for name, gradient in gradients.items():
        model.get_parameter(name).data.add_(gradient, alpha=step / norm)
    torch.manual_seed(0)
    assert (our_step(model, computed, EXAMPLES, fit)[0] - loss) / step == pytest.approx(norm, rel=0.01)


def test_tiles_in_a_recomputed_layer_add_no_arithmetic():
    model, flops = adapted(tiny_model()).eval(), []
    for tile in (0, 50):
        with (
            torch.profiler.profile(with_flops=True) as profile,
            closing(LogProbModel(model, torch.float32, KernelConfig())) as ours,
        ):
            our_step(model, ours, EXAMPLES, MemorySettings(4096, 2, tile_tokens=tile))
        flops.append(sum(event.flops for event in profile.key_averages() if "mm" in event.key))
    assert flops[1] == pytest.approx(flops[0], rel=0.01)


def test_an_mlp_that_mixes_tokens_is_not_tiled():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: output.cumsum(1))
    kernels, _ = probed(model, KernelConfig())
    assert kernels == KernelConfig().without("tiles", "flat_rows")
    assert_equal_at_every_fit(model, kernels)


def test_a_head_that_cannot_be_chunked_falls_back_to_the_models_own_logits():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.cumsum(1))
    kernels, notices = probed(model, KernelConfig())
    assert (kernels, len(notices)) == (PLAIN, 1)
    assert_equal_at_every_fit(model, kernels)


def attributes_of(model):
    return [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"precision": "bf16"}),
        ("qwen3", {"quant": "4bit", "precision": "fp16", "scaled_fp16": True}),
        ("mixtral", {"quant": "4bit"}),
        ("lfm2", {}),
    ],
    ids=["trained biases", "scaled", "packed experts", "hybrid"],
)
def test_every_kernel_in_the_table_can_be_taken_out(tmp_path, kind, settings):
    lora = {"bias": "all"} if kind == "qwen2" else {}
    spec = spec_of(Config(model={"name": save_tiny(tmp_path, kind, **TUNED[kind])} | settings, lora=lora))
    model = stirred(load_model(spec, torch.device("cpu"))).eval()
    ids = torch.arange(5, 25)[None]
    logits = model(ids).logits
    before = attributes_of(model)
    assert not any("forward" in vars(module) for module in model.modules())
    with closing(LogProbModel(model, spec.dtype, PLAIN.adding(*KERNELS))) as computed:
        computed.keep(2**30)
        computed.offload_embeddings()
        assert attributes_of(model) != before
    assert attributes_of(model) == before
    assert model(ids).logits.equal(logits)


@pytest.fixture
def flash_calls(monkeypatch):
    """flash-attn needs a GPU. This stands in for its kernel, behind transformers' real wrapper."""
    calls = []

    def varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        deterministic=False,
    ):
        sizes, contexts = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert (cu_seqlens_q.dtype, cu_seqlens_k.dtype, causal) == (torch.int32, torch.int32, True)
        assert max(sizes) <= max_seqlen_q and max(contexts) <= max_seqlen_k
        calls.append((sizes, contexts))
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        outputs = []
        for query, key, value in zip(q.split(sizes), k.split(contexts), v.split(contexts), strict=True):
            scores = torch.einsum("qhd,khd->hqk", query, key) * softmax_scale
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            seen = torch.ones(len(key), len(key), dtype=torch.bool).tril()
            seen = seen.triu(-window_size[0]) if window_size[0] >= 0 else seen
            seen = seen[-len(query) :]  # with fewer queries than keys, the last ones are aligned
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value))
        return torch.cat(outputs)

    utils = modeling_flash_attention_utils
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: (varlen, varlen, None, None, None))
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    return calls


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_flash_attention_computes_a_tree_with_fewer_queries_than_keys(kind, flash_calls):
    model, kernels = adapted(tiny_model(kind, **TUNED[kind])), KernelConfig(gpu=True).adding("flash_attn_package")
    assert probed(model, kernels) == (kernels.suiting(model), [])
    flash_calls.clear()
    assert_equal_at_every_fit(model, kernels, examples_of([30, 30], prefix=200), [MemorySettings(4096, 0)])
    assert flash_calls == [([230, 30], [230, 230])] * 2
    assert_equal_at_every_fit(model, kernels, branching(0, depth=4, longest=90))


def test_a_flash_attention_that_gives_wrong_numbers_is_left_out(flash_calls, monkeypatch):
    (right, *_), kernels = modeling_flash_attention_utils._lazy_imports(), KernelConfig().adding("flash_attn_package")

    @wraps(right)
    def wrong(*arguments, **options):
        return right(*arguments, **options).flip(0)

    monkeypatch.setattr(
        modeling_flash_attention_utils, "_lazy_imports", lambda *_, **__: (wrong, wrong, None, None, None)
    )
    found, (notice,) = probed(tiny_model(), kernels)
    assert flash_calls and found == KernelConfig().without("flat_mixers") and "without flash-attn" in notice


@pytest.mark.parametrize(
    "kernels", [KernelConfig(gpu=True), KernelConfig().without("flat_rows"), PLAIN], ids=["flat", "padded", "plain"]
)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.extended_except_first
def test_a_step_leaves_no_tensor_on_the_cpu_and_reads_no_value(kind, kernels):
    """A `meta` tensor has no value to read, and this mode refuses to mix one with a CPU tensor."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class OneDevice(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            tensors = [t for t in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
            assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, operator
            return operator(*args, **kwargs or {})

    model = adapted(tiny_model(kind, **TUNED[kind])).to("meta")
    if not kernels.has("flat_rows"):
        model.set_attn_implementation("eager")  # transformers reads the padding mask to choose SDPA's kernel
    computed = LogProbModel(model, torch.float32, replace(kernels, gpu=True))
    with OneDevice():
        for sequences in (EXAMPLES, EXAMPLES[:1]):
            computed(computed.batch(sequences), memory=MemorySettings(1, 1, tile_tokens=16)).log_probs.sum().backward()
    gradients = take_gradients(model)
    assert len(gradients) == 28
    assert {gradient.device.type for gradient in gradients.values()} == {"meta"}


HYBRIDS = {"qwen3_5": {}, "lfm2": {}, "granitemoehybrid": {"mamba_n_groups": 2, "time_step_limit": (0.01, 1.5)}}


def remembering(model):
    """A random model's states fade within a few tokens, which would hide how they pass between chunks."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-5)
    return model


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_state_is_inherited_along_a_tree(family, method, device, tuned):
    model = remembering(drop_towers(published_model(family, **HYBRIDS[family]))).to(device)
    model = adapted(model) if method == "lora" else model
    kernels, notices = probed(model, tuned)
    assert kernels.has("flat_mixers") and not notices
    fits = [MemorySettings(2**15, 0), MemorySettings(700, 2, graph_tokens=700)]
    assert_equal_at_every_fit(model, kernels, branching(3, 4, 150), fits)


@pytest.mark.parametrize("method", ["lora", pytest.param("full", marks=pytest.mark.extended)])
@pytest.mark.parametrize("kind", OTHER_DELTA_NETS)
def test_delta_nets_that_are_laid_out_otherwise(kind, method, device, tuned):
    model = remembering(tiny_model(kind, **OTHER_DELTA_NETS[kind])).to(device)
    model = adapted(model) if method == "lora" else model
    kernels, notices = probed(model, tuned)
    assert kernels.has("flat_mixers") and not notices
    fits = [MemorySettings(2**15, 0), MemorySettings(700, 2, graph_tokens=700)]
    assert_equal_at_every_fit(model, kernels, branching(3, 4, 150), fits)


def test_a_tree_of_many_short_branches_takes_its_mixers_apart(device, tuned):
    model = adapted(remembering(drop_towers(published_model("qwen3_5")))).to(device)
    examples = examples_of([2] * 60, prefix=70)
    assert PackedLayout(examples, device).chunks is None
    assert_equal_at_every_fit(model, tuned.suiting(model), examples, [MemorySettings(4096, 0, graph_tokens=4096)])


def test_a_mixer_that_loses_its_state_between_chunks_is_left_out(monkeypatch, device, tuned):
    model = adapted(remembering(drop_towers(published_model("qwen3_5")))).to(device)
    monkeypatch.setattr("ftnb.kernels._recurrences._add_carried", lambda *_: None)
    kernels, (notice,) = probed(model, tuned)
    assert kernels.has("flat_rows") and not kernels.has("flat_mixers") and "a sequence at a time" in notice


def test_flash_linear_attention_is_given_whole_sequences(monkeypatch):
    """The package needs a GPU. This stands in for its kernel, with transformers' rule."""
    lengths = []

    def rule(q, k, v, g, beta, scale, cu_seqlens):
        assert (q.dtype, g.dtype, len(q)) == (torch.bfloat16, torch.float32, 1)
        lengths.append(cu_seqlens.diff().tolist())
        parts = zip(*(x.float().split(lengths[-1], 1) for x in (q, k, v, g, beta)), strict=True)
        outputs = [modeling_qwen3_5.torch_chunk_gated_delta_rule(*part)[0] for part in parts]
        return (torch.cat(outputs, 1) * scale * q.shape[-1] ** 0.5).bfloat16(), None

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=rule))
    model, examples = adapted(remembering(drop_towers(published_model("qwen3_5")))).eval(), examples_of([90, 40], 30)
    expected = stock_step(model, examples)
    with closing(LogProbModel(model, torch.float32, KernelConfig().adding("flash_linear_attention"))) as computed:
        assert_same_step(our_step(model, computed, examples, MemorySettings(4096, 0)), expected, tolerance=0.03)
    assert [sorted(each) for each in lengths] == [[70, 120]]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "smollm3", "granite", "mixtral"])
def test_the_fused_layers_as_they_are_written(kind):
    """Uncompiled, so that no GPU is needed."""
    model = adapted(tiny_model(kind, **{"smollm3": {"no_rope_layer_interval": 2}}.get(kind, TUNED.get(kind, {}))))
    assert_equal_at_every_fit(model, KernelConfig().adding("fused_layers", "adapter_copies"), fits=FITS[2:])


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU takes g++")
@pytest.mark.extended
def test_a_compiled_model_is_compiled_once_for_every_length():
    model, kernels = adapted(tiny_model("qwen3")), KernelConfig().adding("compiled", "fused_layers")
    assert probed(model, kernels) == (kernels.suiting(model), [])
    assert_equal_at_every_fit(model, kernels, fits=FITS[1:2])
    with torch.compiler.set_stance("fail_on_recompile"):  # a failure to compile is a notice, which fails the step
        assert_equal_at_every_fit(model, kernels, [*EXAMPLES, *examples_of([1500])])


QWEN_4 = DELTA_HEADS | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
QWEN_4 |= {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 32}
N_GRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 200}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}  # with few heads, scores tie
APART = {
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 64, "attention_chunk_size": 48, "floor_scale": 32}
    | {"no_rope_layer_interval": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 40},
    "qwen4_text": QWEN_4,
    "qwen4_exp_text": QWEN_4 | SMALL_EXPERTS | N_GRAMS | INDEXER | {"output_gate_type": "sigmoid"},
}


@pytest.mark.parametrize("kind", APART)
def test_attention_of_an_unusual_kind_is_run_apart_in_a_flat_row(kind, device, tuned):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")
    if kind == "qwen4_exp_text" and not hasattr(masking_utils, "create_compression_mask"):
        pytest.skip("in this version of transformers it has another mask, and takes padded batches")
    model = remembering(tiny_model(kind, **APART[kind]))
    for name, weight in model.named_parameters():
        if name.endswith("ple.conv1d.weight"):  # it begins at zero, and would mix nothing
            weight.data.fill_(0.3)
    model = adapted(model.to(device))
    kernels, notices = probed(model, tuned)
    assert kernels.has("flat_rows") and not notices
    assert kernels.has("flat_mixers") == kind.startswith("qwen4")
    assert_equal_at_every_fit(model, kernels, fits=FITS[1:4])


def test_an_error_in_a_recomputed_layer_leaves_later_passes_alone(device):
    model = tiny_model().to(device).eval()
    expected = stock_step(model, EXAMPLES)

    def fail(*_):
        raise ZeroDivisionError

    with (
        closing(LogProbModel(model, torch.float32, KernelConfig())) as tuned,
        model.model.layers[0].mlp.register_forward_hook(fail),
        pytest.raises(ZeroDivisionError) as held,
    ):
        tuned(tuned.batch(EXAMPLES), memory=MemorySettings(4096, recompute=2))
    assert_same_step(stock_step(model, EXAMPLES), expected)
    assert held.traceback  # as a notebook keeps the last one


def test_a_compiled_function_outlasts_a_change_in_torchs_settings(monkeypatch):
    """Training switches TF32 on, and the report comes after it is switched off again."""
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph

    def doubled(x):
        return 2 * x

    compile_for_real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda plain, options, **others: compile_for_real(plain, backend=counting_backend, **others)
    )
    fused = Fusable(doubled)
    compiler = Compiler()
    products = torch.backends.cuda.matmul
    for count, (name, value) in enumerate([("fp32_precision", "tf32"), ("allow_fp16_accumulation", True)], 2):
        before = getattr(products, name)
        for setting in (value, before):
            setattr(products, name, setting)
            for rows in range(2, 14):
                fused(torch.ones(rows, 8), compiler=compiler)
        assert compiler.failure is None
        assert 2 <= len(graphs) <= count
