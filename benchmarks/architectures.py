"""Which path each of transformers' causal architectures takes, as a tiny random model with an adapter.

python benchmarks/architectures.py [MODEL_TYPE ...]

Each is probed as a run would probe it, on a CPU. Then a step of a small tree is compared with the model's own forward
pass, one example at a time. It prints the lists in docs/models.md, and exits with 1 if a step differs.
"""

import sys
import textwrap
import warnings
from collections import defaultdict
from contextlib import closing, suppress

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ftnb.config._learning import LoraSettings
from ftnb.diagnosis._measurements import random_examples
from ftnb.kernels._flat_mixers import has_flat_form
from ftnb.models._adapters import add_adapters
from ftnb.models.families._known import decoder_layers, family_of
from ftnb.scoring._kernels import PLAIN, KernelConfig
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._probe import choose_kernels

SMALL = {
    272: "vocab_size vocab_size_per_layer_input",
    128: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff intermediate_size_mlp decoder_ffn_dim mamba_d_ssm",
    64: "hidden_size d_model n_embd lru_width word_embed_proj_dim embedding_size shared_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size mamba_d_head mamba_head_dim global_head_dim q_lora_rank",
    16: "head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size kv_lora_rank "
    "v_head_dim hidden_size_per_layer_input laurel_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads linear_num_value_heads "
    "linear_num_key_heads mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts",
    2: "num_experts_per_tok",
    1: "n_group topk_group n_groups mamba_n_groups",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
TOWER = {"num_hidden_layers": 1, "num_blocks": 1}
KIMI = {"num_experts_per_token": 2, "linear_head_dim": 16, "linear_num_heads": 4}
# What the sizes above don't settle.
SETTINGS = {
    "bailing_hybrid": KIMI | {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"index_topk": 64, "index_n_heads": 2, "shared_experts_intermediate_size": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "kimi_linear": KIMI,
    "kolibri1_1": {"index_num_heads": 1, "index_topk": 64, "mlp_only_intermediate_size": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "mllama_text_model": {"cross_attention_layers": [3]},
    "plbart": {"decoder_attention_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,  # with few, scores tie, and the width of a batch decides
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 64,  # more than the probe's tokens, and fewer than the step's
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 200,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 512},
    "whisper": {"decoder_attention_heads": 4},
    "xlm": {"emb_dim": 64, "causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def candidates(kind: str):
    """Small configs of its text model, with the most changes first."""
    stock = AutoConfig.for_model(kind).get_text_config(decoder=True)
    present = stock.to_dict()
    sizes = {name: size for name, size in SIZES.items() if isinstance(present.get(name), int)}
    unset = {name: size for name, size in SIZES.items() if name in present and present[name] is None}
    tokens = {name: 0 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if name in present}
    if "is_decoder" in present:
        tokens["is_decoder"] = True
    if present.get("max_position_embeddings", 512) in range(1, 512):
        tokens["max_position_embeddings"] = 512
    for name in ("vision_config", "audio_config"):  # towers that a text model builds too
        if name in present:
            tokens[name] = {key: SIZES[key] for key in present[name].keys() & SIZES} | TOWER
    for layers in ({name: 6 for name in LAYERS if name in present}, {}):
        for kept in ((), ("head_dim",), ("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")):
            changes = {name: size for name, size in sizes.items() if name not in kept} | tokens | layers
            for more in ({}, unset):
                with suppress(Exception):
                    yield type(stock)(**changes | more | SETTINGS.get(stock.model_type, {}))


def built(kind: str, config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Only the whole model's config is listed, though the class takes that of its text model.
    return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])._from_config(config, dtype=torch.float32)


def tiny(kind: str):
    for config in candidates(kind):
        with suppress(Exception):
            with torch.device("meta"):
                if built(kind, config).num_parameters() > 1.2e8:
                    continue
            torch.manual_seed(0)
            model = built(kind, config).eval()
            if model(torch.arange(5, 25)[None], use_cache=False).logits.isfinite().all():
                return add_adapters(model, LoraSettings(r=2))
    return None


def step(model, kernels: KernelConfig, batches: list) -> torch.Tensor:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with closing(LogProbModel(model, torch.float32, kernels)) as tuned:
        loss = sum(tuned(tuned.batch(examples)).log_probs.sum() for examples in batches)
        return torch.cat(
            [gradient.flatten() for gradient in torch.autograd.grad(loss, trained, materialize_grads=True)]
        )


def path_of(kind: str) -> str:
    model, notices = None, []
    with suppress(Exception):
        model = tiny(kind)
    if model is None:
        return "Not built at this size"
    kernels = choose_kernels(model, torch.float32, KernelConfig(), np.arange(30, 70), notices.append)
    examples = random_examples([150, 90, 45], prefix=30)
    alone = [[example] for example in examples]
    found = step(model, kernels, [examples] if kernels.pads else alone)
    expected = step(model, PLAIN, alone)
    if not (found - expected).norm() <= 1e-3 * expected.norm():
        return "DIFFERS"
    if not kernels.pads:
        return "One example at a time"
    if not kernels.has("flat_rows"):
        print(f"{kind}:", *notices, file=sys.stderr)
        return "Padded batches" if kernels.has("chunked_head") else "The model's own forward pass"
    mixers = [mixer for layer in decoder_layers(model) for mixer in family_of(model.config).mixers(layer)]
    if not mixers:
        return "Flat rows"
    if not kernels.has("flat_mixers"):
        return "Flat rows, mixers a sequence at a time"
    return f"Flat rows, {'mixers' if all(map(has_flat_form, mixers)) else 'some mixers'} in chunks"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    paths = defaultdict(list)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            paths[path_of(kind)].append(kind)
        except Exception as error:
            print(f"{kind}: {type(error).__name__}: {error}"[:200], file=sys.stderr)
            paths["Stops with an error"].append(kind)
    for path, kinds in sorted(paths.items()):
        print(f"\n{path} ({len(kinds)}):\n{textwrap.fill(', '.join(kinds), 120)}")
    sys.exit("DIFFERS" in paths)
