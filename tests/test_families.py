"""Each of today's families, against stock libraries on its published class. cuda/ runs these with another `device`."""

import json
import re
import sys
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb
from families import FAMILIES, PROCESSOR_FILES, VIT, in_fp8, in_mxfp4, published_class, published_model, save_published
from peft import PeftModel
from safetensors.torch import load_file
from stock import assert_same_step, best_on, examples_of, our_step, spec_of, stirred, stock_step
from transformers import (
    AutoTokenizer,
    FineGrainedFP8Config,
    Llama4Config,
    Llama4ForConditionalGeneration,
    LlamaForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
    Mxfp4Config,
)

import ftnb
from ftnb.diagnosis._measurements import random_examples, real_peak
from ftnb.hardware._machine import detect
from ftnb.models._load import load_model, save_model
from ftnb.models._pretrained import quantisation
from ftnb.models._spec import meta_model
from ftnb.models._tiny import tiny_model, tiny_tokenizer
from ftnb.models._towers import in_whole_model
from ftnb.planner._memory import Estimator
from ftnb.planner._worst_case import WorstCaseBatch
from ftnb.run._folder import RunFolder
from ftnb.run_data._kept import own_held_out
from ftnb.scoring._log_probs import LogProbModel
from ftnb.scoring._memory_settings import MemorySettings
from ftnb.scoring._probe import choose_kernels
from ftnb.training._setup import Setup

EXAMPLES = examples_of([5, 1, 40, 140, 17, 12], prefix=21) + examples_of([30, 28], seed=1)
FITS = [
    MemorySettings(100, 1, graph_tokens=4096),
    MemorySettings(4096, 0, share_prefix=False),
    MemorySettings(4096, 4, True, 90, 3, True),
]


@pytest.fixture(scope="module")
def device():
    return torch.device("cpu")


@pytest.fixture(scope="module", params=FAMILIES)
def base(request, tmp_path_factory):
    return save_published(tmp_path_factory.mktemp(request.param), published_model(request.param))


def spec(base, method="lora", **model):
    settings = {"name": base, "quant": "none", "precision": "fp32"} | model
    return spec_of(ftnb.Config(method=method, model=settings, **{"lora": {"r": 4}} if method == "lora" else {}))


def tuned_steps(model, dtype, fits=FITS):
    best = best_on(model.device, dtype).suiting(model)
    assert choose_kernels(model, dtype, best, np.arange(30, 70), pytest.fail) == best
    with closing(LogProbModel(model.eval(), dtype, best)) as computed:
        return [our_step(model, computed, EXAMPLES, fit) for fit in fits]


def stock_model(folder, device, adapter=None, **options):
    """The published class, with every weight in place."""
    options = {"dtype": torch.float32, "output_loading_info": True} | options
    model, report = published_class(folder).from_pretrained(folder, **options)
    assert not any(report.values()), report
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match)")
        return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).to(device).eval()


def as_stock(model, base, device, **options):
    save_model(model, Path("saved"), [2])
    is_adapter = isinstance(model, PeftModel)
    return stock_model(base, device, "saved", **options) if is_adapter else stock_model("saved", device)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_it_trains_unpadded_as_stock_does(base, method, device):
    model = stirred(load_model(spec(base, method), device))
    assert not [name for name, _ in model.named_parameters() if "tower" in name or "visual" in name]
    loss, gradients = stock_step(as_stock(model, base, device), EXAMPLES)
    text = {name: gradient for name, gradient in gradients.items() if gradient.any()}  # Gemma 3n's embedders get zeros
    for own_loss, own in tuned_steps(model, torch.float32):
        assert_same_step((own_loss, {name: each for name, each in own.items() if each.any()}), (loss, text))


def held_out_loss(model, run):
    return stock_step(model, [group.sequences[0] for group in own_held_out(RunFolder(run.path), 32).groups["sft"]])[0]


def train(base, sums, output, model=None, **changes):
    config = ftnb.Config(
        model={"name": base, "quant": "none", "precision": "fp32"} | (model or {}),
        data={"path": sums, "eval_size": 4},
        train={"steps": 3, "batch_size": 3, "lr": 3e-3, "warmup": 0},
        run={"output": output, "report_time": 0},
        fit={"devices": 1},
    )
    return ftnb.train(config.replace(**changes))


def assert_exported_whole(run, base, device, tolerance):
    merged = run.export(dtype="f32", check=False)
    assert held_out_loss(stock_model(merged, device), run) == pytest.approx(run.metrics("eval")[-1]["loss"], tolerance)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (base, merged))
    assert before.keys() == after.keys()
    assert all(after[name].equal(before[name]) for name in before if "tower" in name or "visual" in name)
    assert {name: (merged / name).read_bytes() for name in PROCESSOR_FILES} == PROCESSOR_FILES


@pytest.mark.extended_except("llama", "qwen3_5")
def test_its_adapter_and_its_merge_have_the_trained_loss_on_the_published_class(base, sums, device):
    run = train(base, sums, "run")
    before, *_, after = (event["loss"] for event in run.metrics("eval"))
    assert after < before - 0.05 and run.metrics("start")[0]["path"] == "tuned"
    stock = stock_model(base, device, run.result)
    assert held_out_loss(stock, run) == pytest.approx(after, 1e-4)
    assert_exported_whole(run, base, device, 1e-4)

    prompts, tokenizer = ["What is 2 + 1?", "And what, after all, is 3 + 1 + 1?"], AutoTokenizer.from_pretrained(base)
    for prompt, answer in zip(prompts, run.generate(prompts, max_new_tokens=6), strict=True):
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
        said = stock.generate(**asked, max_new_tokens=6, do_sample=False, eos_token_id=2)[0, len(asked.input_ids[0]) :]
        assert answer == tokenizer.decode(said[said != 2]).strip()


@pytest.mark.extended_except("llama", "qwen3_moe")
def test_it_trains_in_4_bits_and_fp16_and_resumes(base, sums, device):
    model = {"quant": "4bit", "precision": "fp16"}
    whole = train(base, sums, "whole", model)
    assert train(base, sums, "run", model, **{"run.time_limit": "0.001s"}).status == "paused"
    run = train(base, sums, "run", model)
    assert [event["loss"] for event in run.metrics()] == [event["loss"] for event in whole.metrics()]
    assert {(event["path"], event["precision"]) for event in run.metrics("start")} == {("tuned", "fp16")}
    assert run.metrics("eval")[-1]["loss"] < run.metrics("eval")[0]["loss"] - 0.05
    assert_exported_whole(run, base, device, 3e-3)
    layers = [load_model(spec(base, quant=quant), device).get_decoder().layers for quant in ("4bit", "none")]
    packed, plain = (sum(p.nbytes for p in each.parameters() if not p.requires_grad) for each in layers)
    assert packed < plain / 6


@pytest.mark.parametrize(("quant", "precision", "recompute"), [("none", "fp32", 0), ("4bit", "fp16", 4)])
@pytest.mark.extended_except("llama")
def test_it_is_planned_within_a_twentieth(base, quant, precision, recompute, device):
    setup, memory = Setup(spec(base, quant=quant, precision=precision)), MemorySettings(300, recompute)
    planned = Estimator().memory(setup, detect(), WorstCaseBatch((300, 300), 300, 300), memory).peak
    assert planned == pytest.approx(real_peak(setup, detect(), memory, random_examples([300, 300])), rel=0.05)


def gradient_error(ours, exact):
    errors = [ours[1][name].to(gradient) - gradient for name, gradient in exact[1].items() if gradient.any()]
    return torch.nn.utils.get_total_norm(errors) / torch.nn.utils.get_total_norm(list(exact[1].values()))


def overflowing(model):
    """The same kind of model, in which a later layer's MLP gives activations far past fp16's range."""
    for name, weight in model.get_decoder().layers[1].named_parameters():
        if weight.ndim > 1 and re.search(r"down_proj|w2|output_linear", name):
            weight.data *= 2**16
        elif weight.ndim > 1 and re.search(r"up_proj|w3|input_linear", name):
            weight.data *= 2**3
    return model


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.extended_except("llama", "gemma3", "qwen3_moe")
def test_scaled_fp16_is_closer_to_fp32_than_bf16_is_where_plain_fp16_overflows(family, method, device):
    base = save_published("base", overflowing(published_model(family)).half().float())
    ids = torch.tensor(EXAMPLES[3].ids[None], device=device).long()
    assert not stock_model(base, device, dtype=torch.float16)(ids, labels=ids).loss.isfinite()
    model = stirred(load_model(spec(base, method, precision="fp16", scaled_fp16=True), device))
    exact, (ours,) = (
        stock_step(stock := as_stock(model, base, device), EXAMPLES),
        tuned_steps(model, torch.float16, FITS[2:]),
    )
    assert ours[0] == pytest.approx(exact[0], rel=1e-3)
    assert gradient_error(ours, exact) < gradient_error(stock_step(stock.cpu().bfloat16(), EXAMPLES), exact) / 2


def test_a_model_that_turns_out_to_overflow_stays_in_fp16(sums, device):
    base = save_published("base", overflowing(published_model("llama")))
    run, wide = train(base, sums, "run", {"precision": "fp16"}), train(base, sums, "wide")
    assert (run.config.model.precision, run.config.model.scaled_fp16) == ("fp16", True)
    assert [each["loss"] for each in run.metrics()] == pytest.approx([each["loss"] for each in wide.metrics()], 2e-3)
    assert run.generate(["1 + 1?"], max_new_tokens=3) == wide.generate(["1 + 1?"], max_new_tokens=3)
    assert stock_model(run.export(), device, dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize("model", [{"quant": "none"}, {"quant": "4bit"}, {"quant": "8bit"}], ids=str)
@pytest.mark.parametrize("lora", [{"dora": True}, {"bias": "all"}, {"targets": ["embed_tokens", "lm_head"]}], ids=str)
@pytest.mark.extended_except_first
def test_scaled_fp16_with_every_kind_of_adapter(model, lora, device):
    base, steps = save_published("base", tiny_model("qwen2").half()), []
    for precision, dtype in [("fp16", torch.float16), ("fp32", torch.float32)]:
        config = ftnb.Config(model={"name": base, "precision": precision, "scaled_fp16": True} | model, lora=lora)
        loaded = stirred(load_model(spec_of(config), device, new_tokens=[int(EXAMPLES[0].ids[-2])]))
        steps += tuned_steps(loaded, dtype, FITS[:1])
    assert gradient_error(*steps) < (0.15 if model["quant"] == "8bit" else 0.02)  # plain int8 rounds its inputs too


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "granitemoehybrid"])
def test_experts_in_nf4_are_those_of_bitsandbytes(family, device):
    base = save_published("base", published_model(family))
    model = stirred(load_model(spec(base, quant="4bit"), device))
    stock = as_stock(model, base, device)
    for name, module in stock.named_modules():
        if type(module) is torch.nn.Linear and re.search(r"(proj|linear)\b", name) and "lora_" not in name:
            module.weight.data = bnb.dequantize_4bit(
                model.get_submodule(name).weight.data, model.get_submodule(name).quant_state
            )
        for stack in (
            weight.data for weight in module.parameters(recurse=False) if weight.ndim == 3 and "experts" in name
        ):
            rows = stack.mT if module.is_transposed else stack
            rows.copy_(bnb.dequantize_4bit(*bnb.quantize_4bit(rows.contiguous(), blocksize=64, quant_type="nf4")))
    held = [
        sum(p.nbytes for name, p in each.named_parameters() if re.search(r"experts.*_proj$", name))
        for each in (model, stock)
    ]
    assert held[0] == held[1] * 4.5 / 32
    expected = stock_step(stock, EXAMPLES)
    for step in tuned_steps(model, torch.float32):
        assert_same_step(step, expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_many_experts_at_once_learn_what_they_do_one_at_a_time(family, precision, device):
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("ftnb computes in fp16 on a card without native bf16")
    count = {"num_experts" if family == "qwen3_moe" else "num_local_experts": 48}
    own = spec(save_published("base", published_model(family, **count)), quant="4bit", precision=precision)
    model, steps = stirred(load_model(own, device)).eval(), []
    alone = best_on(device, own.dtype).suiting(model).without("expert_bands", "graphs")
    ways = [alone, alone.adding("expert_bands")]
    if precision == "bf16":
        ways.append(
            ways[1].adding("grouped_experts", "graphs").suiting(model)
            if alone.gpu
            else ways[1].adding("grouped_experts")
        )
    for kernels in ways:
        with closing(LogProbModel(model, own.dtype, kernels)) as computed:
            steps.append(our_step(model, computed, EXAMPLES, MemorySettings(4096, 1, graph_tokens=4096)))
    for step in steps[1:]:
        assert gradient_error(step, steps[0]) < {"fp32": 1e-5, "fp16": 0.03, "bf16": 0.15}[precision]


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe"])
def test_experts_share_the_rank_also_beside_a_shared_expert(kind, device):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 3}
    base = save_published(
        "base", tiny_model(kind, **sizes, **{"shared_expert_intermediate_size": 64} if kind == "qwen2_moe" else {})
    )
    model = stirred(load_model(spec(base), device))
    assert model.get_decoder().layers[0].mlp.experts.lora_A["default"].weight.shape == (4 * 4 // 2, 64)
    assert_same_step(*tuned_steps(model, torch.float32, FITS[:1]), stock_step(as_stock(model, base, device), EXAMPLES))


STORED = {
    "mxfp4": lambda: in_mxfp4(save_published("base", published_model("gpt_oss"))),
    "fp8 in blocks": lambda: in_fp8(save_published("base", published_model("qwen3_moe")), block=32),
    "fp8 by tensor": lambda: in_fp8(save_published("base", published_model("mistral3")), block=None),
}


def dequantized(folder):
    """Stock transformers' way to read such a checkpoint without special kernels."""
    stored = json.loads(Path(folder, "config.json").read_text()).get("quantization_config")
    kind = stored and {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}[stored["quant_method"]]
    return {"quantization_config": kind(dequantize=True)} if stored else {}


@pytest.mark.parametrize("stored", STORED)
def test_a_quantised_base_is_read_as_stock_reads_it(stored, device):
    model = stirred(load_model(spec(base := STORED[stored]()), device))
    expected = stock_step(as_stock(model, base, device, **dequantized(base)).float(), EXAMPLES)
    assert_same_step(*tuned_steps(model, torch.float32, FITS[:1]), expected)


@pytest.mark.parametrize(("method", "quant"), [("lora", "none"), ("lora", "4bit"), ("full", "none")])
@pytest.mark.parametrize("stored", STORED)
@pytest.mark.extended_except_first
def test_a_quantised_base_trains_and_exports(stored, method, quant, sums, device):
    run = train(STORED[stored](), sums, "run", {"quant": quant}, method=method)
    merged = run.export(dtype="f32")
    assert bool(dequantized(merged)) == (stored == "mxfp4" and method == "lora")
    loss = held_out_loss(stock_model(merged, device, **dequantized(merged)), run)
    assert loss == pytest.approx(run.metrics("eval")[-1]["loss"], 1e-4)


def test_a_whole_multimodal_model_keeps_its_towers_through_a_resume(sums, device):
    base = save_published("base", published_model("gemma4"))
    assert train(base, sums, "run", method="full", **{"run.time_limit": "0.001s"}).status == "paused"
    assert_exported_whole(train(base, sums, "run", method="full"), base, device, 1e-4)


def test_an_unknown_multimodal_family_is_trained_as_its_published_class(sums, device):
    text, vision = tiny_model().config, {"model_type": "clip_vision_model", "image_size": 32, **VIT}
    config = LlavaConfig(text_config=text, vision_config=vision, image_token_id=270)
    run = train(base := save_published("base", LlavaForConditionalGeneration(config)), sums, "run")
    loss = held_out_loss(stock_model(base, device, run.result), run)
    assert loss == pytest.approx(run.metrics("eval")[-1]["loss"], 1e-4)


def test_an_adapter_that_the_published_class_would_ignore_is_refused_before_training(tiny, sums, monkeypatch):
    class Nested(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.language_model = self._modules.pop("model")

    monkeypatch.setattr(sys.modules["transformers"], "Nested", Nested, raising=False)
    with pytest.raises(ftnb.InputError, match=r"published as Nested.*would do nothing"):
        train(tiny, sums, "run", {"overrides": {"architectures": ["Nested"]}})
    assert not Path("run").exists()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss", "granitemoehybrid"])
@pytest.mark.extended_except("qwen3_5")
def test_grpo_is_planned_and_trains_in_4_bits(family, config):
    model = {"name": save_published("base", published_model(family)), "quant": "4bit", "precision": "fp16"}
    settings = config("grpo", model=model, train={"steps": 2})
    assert ftnb.plan(settings).fits
    assert all(np.isfinite(step["loss"]) for step in ftnb.train(settings).metrics())


@pytest.mark.parametrize("family", ["qwen3_moe", "mistral3", "gemma3n"])
@pytest.mark.extended_except("mistral3")
def test_a_base_stored_in_4_bits_and_bf16_trains_in_fp16(family, sums, device):
    whole = save_published("whole", published_model(family))
    settings = quantisation(own := spec(whole, quant="4bit", precision="bf16"), meta_model(own))
    packed = published_class(whole).from_pretrained(whole, dtype=torch.bfloat16, quantization_config=settings)
    run = train(save_published("base", packed), sums, "run", {"quant": "auto", "precision": "fp16"})
    loss = held_out_loss(stock_model(run.export(dtype="f32", check=False), device), run)
    assert run.metrics("start")[0]["path"] == "tuned" and loss == pytest.approx(run.metrics("eval")[-1]["loss"], 5e-3)


def test_trl_saves_a_whole_multimodal_model_with_its_towers(sums, device):
    base = save_published("base", published_model("gemma3"))
    ftnb.trl_trainer(model=base, method="full", data=sums).save_model("saved")
    tower, stored = (stock_model(folder, device).model.vision_tower.state_dict() for folder in ("saved", base))
    torch.testing.assert_close(tower, stored)


def test_a_router_that_is_a_linear_layer_is_left_to_itself_in_scaled_fp16(sums):
    base = save_published("base", overflowing(tiny_model("phimoe", num_local_experts=2)))
    assert train(base, sums, "run", {"precision": "fp16"}).config.model.precision == "fp16"


def test_new_tokens_reach_gemma_4s_export_and_are_refused_by_3n(sums, device):
    def with_chatml(family):
        base, vocabulary = save_published(family, published_model(family)), tiny_tokenizer().get_vocab()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            Path(base, name).write_text(Path(base, name).read_text().replace("<|im_", "<|own_"))
        (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens([f"<{n}>" for n in range(272 - len(vocabulary))])
        tokenizer.save_pretrained(base)
        return train(base, sums, f"{family}-run", **{"data.template": "chatml"})

    run = with_chatml("gemma4")
    merged = stock_model(run.export(dtype="f32"), device)
    assert merged.config.text_config.vocab_size > 272
    assert held_out_loss(merged, run) == pytest.approx(run.metrics("eval")[-1]["loss"], 1e-4)
    with pytest.raises(ftnb.InputError, match="can't be given new tokens"):
        with_chatml("gemma3n")


def test_a_text_models_names_are_found_in_llama_4_and_qwen3_5(sums):
    with torch.device("meta"):
        llama4 = Llama4ForConditionalGeneration(Llama4Config(text_config=tiny_model("llama4_text").config.to_dict()))
    names = ["model.layers.0.self_attn.q_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
    assert {in_whole_model(llama4, name) for name in names} <= llama4.state_dict().keys()
    base = save_published("base", published_model("qwen3_5"))
    run = train(base, sums, "run", lora={"targets": ["model.layers.1.self_attn.q_proj"], "r": 1})
    assert run.metrics("start")[0]["trainable_parameters"] == 64 + 128
