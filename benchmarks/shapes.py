"""Published models' shapes, as configs. Those that aren't listed here are read from ../shared/shapes."""

from transformers import AutoConfig, PreTrainedConfig
from workloads import SHARED

import ftnb.models.wersa._model  # noqa: F401

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": True}
LFM2 = {"model_type": "lfm2", "vocab_size": 65536, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
GRANITE = {"model_type": "granitemoehybrid", "vocab_size": 100352, "tie_word_embeddings": True, "num_local_experts": 0}
GRANITE |= {"shared_intermediate_size": 4096, "mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128}
GRANITE |= {"layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)]}
SMOLLM3 = {"model_type": "smollm3", "vocab_size": 128256, "tie_word_embeddings": True}
QWEN_2_5_VL = {"model_type": "qwen2_5_vl", "vocab_size": 151936, "tie_word_embeddings": True}
QWEN_2_5_VL |= {"vision_config": {"out_hidden_size": 2048}}
QWEN_2_5_VL |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
LISTED = {
    "qwen3-0.6b": (QWEN3, (1024, 3072, 28, 16, 8)),
    "qwen3-4b": (QWEN3, (2560, 9728, 36, 32, 8)),
    "llama-3.1-8b": ({"model_type": "llama", "vocab_size": 128256}, (4096, 14336, 32, 32, 8)),
    "mistral-small-2409": (
        {"model_type": "mistral", "vocab_size": 32768, "sliding_window": None},
        (6144, 16384, 56, 48, 8),
    ),
    "1b": ({"model_type": "mistral", "vocab_size": 32768, "sliding_window": None}, (2048, 8192, 16, 32, 8)),
    "lfm2-1.2b": (LFM2, (2048, 12288, 16, 32, 8)),
    "granite-4.0-h-1b": (GRANITE, (1536, 4096, 40, 12, 4)),
    "smollm3-3b": (SMOLLM3, (2048, 11008, 36, 16, 4)),
    "qwen2.5-vl-3b": (QWEN_2_5_VL, (2048, 11008, 36, 16, 2)),
    "olmo-hybrid-7b": ({"model_type": "olmo_hybrid"}, (3840, 11008, 32, 30, 30)),
    "wersa": ({"model_type": "wersa"}, (1600, 6400, 20, 32, 32)),
    "tiny": (QWEN3 | {"vocab_size": 49152, "head_dim": 16}, (64, 128, 2, 4, 2)),
}


def shape_of(name: str) -> PreTrainedConfig:
    """The config, which for a published shape is its text model's. NAME@6 has only its first six layers."""
    name, _, layers = name.partition("@")
    changes = {"num_hidden_layers": int(layers)} if layers else {}
    if name not in LISTED:
        config = AutoConfig.from_pretrained(SHARED / "shapes" / name).get_text_config()
        if layers and getattr(config, "layer_types", None):
            changes["layer_types"] = config.layer_types[: int(layers)]
        config.update(changes)
        return config
    settings, sizes = LISTED[name]
    sizes = dict(zip(SIZES, sizes, strict=True)) | changes
    return AutoConfig.for_model(**settings, **sizes, max_position_embeddings=131072)
