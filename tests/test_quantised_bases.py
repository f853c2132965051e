"""Bases that are published in 4 or 8 bits with some modules left in 16, as Unsloth's dynamic quants are."""

import json
from pathlib import Path

import pytest
import torch
from families import published_class, published_model, save_published
from transformers import BitsAndBytesConfig

import ftnb
from ftnb.models._load import load_model
from ftnb.models._spec import meta_model, model_spec, weight_bytes
from ftnb.models._tiny import save_tiny, tiny_tokenizer

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}
SPARED = ["lm_head", "model.layers.2.mlp", "model.layers.3.self_attn", "model.layers.4.mlp.down_proj"]


def quantised(source, settings, spared):
    settings = BitsAndBytesConfig(**settings, llm_int8_skip_modules=spared)
    model = published_class(source).from_pretrained(source, quantization_config=settings, dtype=torch.bfloat16)
    model.save_pretrained("small")
    tiny_tokenizer().save_pretrained("small")
    return model


@pytest.mark.parametrize(
    "settings", [NF4, NF4 | {"bnb_4bit_use_double_quant": False}, {"load_in_8bit": True}], ids=["nf4", "single", "int8"]
)
@pytest.mark.extended_except_first
def test_the_plan_counts_what_is_stored(settings):
    quantised(save_tiny("whole", **SIZES), settings, SPARED)
    stored = Path("small/model.safetensors").stat().st_size
    config = ftnb.Config(model={"name": "small", "precision": "bf16"})
    plan = ftnb.plan(config)
    spec = model_spec(config.model, config.method, config.lora)
    assert plan.weights_gib * 2**30 == pytest.approx(stored, rel=0.025)
    assert weight_bytes(meta_model(spec), spec) == pytest.approx(stored, rel=0.025)


@pytest.mark.extended
def test_modules_listed_under_their_stored_names_are_planned_and_loaded(sums):
    source = save_published("whole", published_model("gemma3", hidden_size=256, intermediate_size=512))
    others = ["lm_head", "model.vision_tower", "model.multi_modal_projector"]
    stock = quantised(source, NF4, [*others, "model.language_model.layers.1.mlp"])
    planned = ftnb.plan(model="small").weights_gib
    values = json.loads(Path("small/config.json").read_text())
    spared = ["lm_head", "vision_tower", "multi_modal_projector", "language_model.model.layers.1.mlp"]
    values["quantization_config"]["llm_int8_skip_modules"] = spared
    Path("small/config.json").write_text(json.dumps(values))
    assert ftnb.plan(model="small").weights_gib == planned

    config = ftnb.Config(model={"name": "small", "precision": "fp32"})
    model = load_model(model_spec(config.model, config.method, config.lora), torch.device("cpu"))
    loaded = model.get_base_model().model.language_model.layers[1].mlp.up_proj.base_layer
    assert type(loaded) is torch.nn.Linear
    assert loaded.weight.equal(stock.model.language_model.layers[1].mlp.up_proj.weight.float())
    run = ftnb.train(config, data={"path": sums, "eval_size": 2}, train={"steps": 2}, run={"report_time": 0})
    assert run.export("merged").exists()
