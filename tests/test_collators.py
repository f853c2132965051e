"""`PackingCollator` gives the loss of one row at a time, whatever the model."""

import warnings
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftnb
from ftnb.models._tiny import save_tiny, tiny_model, tiny_tokenizer

ROWS = [{"input_ids": list(range(start, start + length))} for start, length in ((10, 9), (80, 5), (150, 14))]
PACKED = {"llama": {}, "qwen3": {}, "gpt2": {}, "gemma3_text": {"sliding_window": 4}}
PADDED = {
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "falcon": {"alibi": True},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}


def packs(tokenizer, **options):
    """Whether the collator packs, and its batch. One that doesn't pack must say so once."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        collator = ftnb.PackingCollator(tokenizer, max_length=64, **options)
        batch, _ = collator(ROWS), collator(ROWS)
    packed = len(batch["input_ids"]) == 1
    assert sum("PackingCollator pads" in str(warning.message) for warning in said) == (not packed)
    return packed, batch


@pytest.mark.parametrize("kind", PACKED | PADDED)
def test_the_loss_is_that_of_one_row_at_a_time(kind):
    folder = save_tiny("model", kind, **(PACKED | PADDED)[kind])
    model = AutoModelForCausalLM.from_pretrained(folder)
    packed, batch = packs(AutoTokenizer.from_pretrained(folder))
    rows = [torch.tensor([row["input_ids"]]) for row in ROWS]
    total = sum(model(row, labels=row, use_cache=False).loss.item() * (row.numel() - 1) for row in rows)
    assert model(**batch).loss.item() == pytest.approx(total / sum(row.numel() - 1 for row in rows), abs=1e-5)
    assert packed == (kind in PACKED)


def test_a_model_that_is_named_outranks_the_tokenizers(tiny):
    adapted = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear"))
    assert all(packs(tiny_tokenizer(), model=model)[0] for model in (tiny_model(), adapted, adapted.config))
    prompted = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    llamas = ftnb.ChatFormatter(AutoTokenizer.from_pretrained(tiny))
    assert [packs(llamas, model=model)[0] for model in (None, tiny_model("mamba"), prompted)] == [True, False, False]


def test_an_unknown_model_is_padded_and_its_code_is_not_run():
    assert not packs(tiny_tokenizer())[0]
    tokenizer = AutoTokenizer.from_pretrained(save_tiny("own"))
    Path("own/code.py").write_text("open('ran', 'w')")
    for kind in ("llama", "own"):
        Path("own/config.json").write_text(f'{{"model_type": "{kind}", "auto_map": {{"AutoConfig": "code.Own"}}}}')
        assert not packs(tokenizer)[0] and not Path("ran").exists()
