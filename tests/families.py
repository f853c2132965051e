"""Today's families as tiny random models, each with its published class, config nesting and kinds of layer."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, Gemma3nVisionConfig, PreTrainedModel

from ftnb.models._tiny import tiny_config, tiny_tokenizer

SLIDING = {"num_hidden_layers": 4, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING = SLIDING | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 16}
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VIT = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
DELTA_HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
DELTA_HEADS |= {"linear_num_value_heads": 4}
DELTA_NET = DELTA_HEADS | {"rope_parameters": MROPE | {"mrope_section": [1, 1, 0]}}
# Every token takes them all, so that rounding can't change a router's choice.
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
SMALL_EXPERTS |= {"shared_expert_intermediate_size": 32}
OTHER_DELTA_NETS = {
    "olmo_hybrid": DELTA_HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8},
    "qwen3_next": DELTA_HEADS | SMALL_EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
AUDIO_3N = {
    "hidden_size": 32,
    "conf_num_hidden_layers": 1,
    "conf_num_attention_heads": 2,
    "sscp_conv_channel_size": [8, 8],
}

# The published class's model type: its text model's, the settings of that, and those of the whole.
FAMILIES = {
    "llama": ("llama", {}, {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}, {}),
    "phi3": ("phi3", {}, {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, {}),
    "gemma3": ("gemma3_text", SLIDING, {"vision_config": VIT | {"image_size": 28}, "mm_tokens_per_image": 4}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}, {}),
    "qwen3_5": (
        "qwen3_5_text",
        DELTA_NET | {"layer_types": ["linear_attention", "full_attention"]},
        {"vision_config": QWEN_VIT},
    ),
    "mistral3": ("ministral3", {}, {"vision_config": VIT | {"model_type": "pixtral", "head_dim": 16}}),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}},
        {"vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl_text",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}},
        {"vision_config": QWEN_VIT | {"depth": 2, "fullatt_block_indexes": [1], "patch_size": 16, "window_size": 64}},
    ),
    "gemma3n": (
        "gemma3n_text",
        SHARING | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
        {
            "vision_config": {"hidden_size": 32, "vocab_offset": 264, "vocab_size": 4},
            "audio_config": AUDIO_3N | {"vocab_offset": 268, "vocab_size": 4},
        },
    ),
    "gemma4": (
        "gemma4_text",
        SHARING | {"global_head_dim": 32, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
        {
            "vision_config": VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 32,
            },
        },
    ),
    "gpt_oss": ("gpt_oss", EXPERTS | {"sliding_window": 8}, {}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}),
    "granitemoehybrid": (
        "granitemoehybrid",
        EXPERTS | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64},
        {},
    ),
}
PROCESSOR_FILES = {"preprocessor_config.json": b'{"do_resize": true}', "tokenizer.model": b"pieces"}


class VisionTower(PreTrainedModel):
    """In the place of Gemma 3n's own, which needs timm and torchvision."""

    config_class = Gemma3nVisionConfig

    def __init__(self, config):
        super().__init__(config)
        self.stem = torch.nn.Linear(64, 64)
        self.post_init()


AutoModel._model_mapping._extra_content[Gemma3nVisionConfig] = VisionTower


def published_class(folder):
    return getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])


def published_model(family, vision=None, outer=None, **changes):
    kind, text, whole = FAMILIES[family]
    whole = whole | {"vision_config": whole["vision_config"] | vision} if vision else whole
    text, auto = tiny_config(kind, **text | changes), transformers.AutoModelForCausalLM
    if whole:
        tokens = {"image_token_id": 270, "tie_word_embeddings": True, "initializer_range": 0.1}
        auto = transformers.AutoModelForImageTextToText
    config = (
        AutoConfig.for_model(family, text_config=text.to_dict(), **whole | tokens | (outer or {})) if whole else text
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = auto.from_config(config)
        for weight in model.parameters():  # norms, biases and sinks start alike, which would hide a mistake
            if weight.ndim == 1 or not weight.any():
                weight.data += 0.1 * torch.randn_like(weight)
    return model


def save_published(folder, model):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for name, content in PROCESSOR_FILES.items():
        Path(folder, name).write_bytes(content)
    return str(folder)


def _stored_again(folder, tensors_for, quantization):
    weights, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    stored = {key: t.clone() for name, own in load_file(weights).items() for key, t in tensors_for(name, own).items()}
    save_file(stored, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    return folder


def in_mxfp4(folder):
    """gpt-oss as it is published. Its experts are drawn afresh."""
    generator = torch.Generator().manual_seed(0)

    def tensors_for(name, weight):
        if weight.ndim != 3:
            return {name: weight}
        blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8, generator=generator),
            f"{name}_scales": torch.randint(120, 124, blocks, dtype=torch.uint8, generator=generator),
        }

    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _stored_again(folder, tensors_for, {"quant_method": "mxfp4", "modules_to_not_convert": spared})


def in_fp8(folder, block):
    """With a scale for each block, as Qwen publishes, or for each matrix, as Mistral does."""

    def tensors_for(name, weight):
        if not name.endswith("_proj.weight") or "vision" in name:
            return {name: weight}
        blocks = weight.unflatten(0, (-1, block or len(weight))).unflatten(2, (-1, block or weight.shape[1]))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        packed = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
        static = {} if block else {name.replace("weight", "activation_scale"): torch.tensor(1.0)}
        return {name: packed, f"{name}_scale_inv": scales[:, 0, :, 0] if block else scales.squeeze()} | static

    settings = {"weight_block_size": block and [block] * 2, "activation_scheme": "dynamic" if block else "static"}
    spared = ["vision_tower", "multi_modal_projector", "lm_head"]
    return _stored_again(folder, tensors_for, {"quant_method": "fp8", "modules_to_not_convert": spared} | settings)
