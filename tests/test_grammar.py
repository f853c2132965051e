"""Answers that keep to a schema, or have sampling of their own. cuda/test_generator_on_cuda.py runs some on CUDA."""

import json

import numpy as np
import pytest
import torch
from test_generator import OTHERS, PROMPTS, generator_of, loaded, passes_of
from trl import chat_template_utils

from ftnb.data.chat._formatter import ChatFormatter
from ftnb.data.chat._replies import parser_for
from ftnb.generation._answers import Job, Sampling
from ftnb.generation._generator import new_answer
from ftnb.generation._grammar import Grammar
from ftnb.models._tiny import tiny_model, tiny_tokenizer
from ftnb.scoring._kernels import PLAIN

FIELDS = {
    "destination": {"enum": ["Oslo", "Lima", "Ouagadougou"]},
    "note": {"type": ["string", "null"], "maxLength": 4},
    "nights": {"type": "integer", "minimum": 1, "maximum": 99},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@pytest.fixture(scope="module")
def device():
    return torch.device("cpu")


@pytest.fixture(scope="module")
def formatter():
    return ChatFormatter(tiny_tokenizer())


@pytest.mark.parametrize("kind", ["qwen3", "gemma3", "gpt_oss", "qwen3_5", "gemma2", "wersa"])
@pytest.mark.extended_except_first
def test_forced_tokens_change_no_answer(kind, device, formatter):
    model = tiny_model(kind, **OTHERS[kind]).to(device) if kind in OTHERS else loaded(kind, device)
    prompts = [PROMPTS[0][-3:], PROMPTS[2], PROMPTS[3][-20:]]
    options = {"temperature": 1, "uniforms": np.random.default_rng(0).random((3, 120))}
    options["grammar"] = Grammar(formatter, SCHEMA)
    with generator_of(model, kernels=PLAIN) as generator:
        expected = generator.generate(prompts, formatter.stop_ids, 120, **options)
    with generator_of(model) as generator:
        answers = generator.generate(prompts, formatter.stop_ids, 120, **options)
    assert answers == expected
    for answer, plain in zip(answers, expected, strict=True):
        assert answer.end == "stop"
        assert list(json.loads(formatter.tokenizer.decode(answer.ids[:-1]))) == list(FIELDS)
        np.testing.assert_allclose(answer.log_probs, plain.log_probs, atol=2e-3)


def test_forced_tokens_need_few_passes(device, formatter):
    model = tiny_model().to(device)
    grammar = Grammar(formatter, SCHEMA)
    with generator_of(model, graphs=False) as generator:
        generator.generate([[5]], formatter.stop_ids, 2, grammar=grammar)
        with passes_of(model) as sizes:
            (answer,) = generator.generate([[5]], formatter.stop_ids, 120, grammar=grammar)
        (cut,) = generator.generate([[5]], formatter.stop_ids, 9, grammar=grammar)
    assert 2 * len(sizes) < len(answer.ids)
    assert (cut.ids, cut.end) == (answer.ids[:9], "length")


def accepts(grammar, formatter, prompt, text):
    guide = grammar.guide(prompt)
    for token in formatter.tokenizer.encode(text, add_special_tokens=False):
        guide.take(token)
    return guide.is_complete


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "llama3"])
def test_a_model_may_reason_before_its_json_as_it_was_trained_to(template):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = tokenizer.pad_token
    tokenizer.chat_template = getattr(chat_template_utils, f"{template}_chat_template")
    marks = ["<think>", "</think>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    marks += ["<|channel>", "<channel|>", "<|turn>", "<turn|>", "<|eot_id|>"]
    tokenizer.add_tokens([mark for mark in marks if mark in tokenizer.chat_template], special_tokens=True)
    formatter = ChatFormatter(tokenizer)
    parser = parser_for(formatter)
    grammar = Grammar(formatter, SCHEMA, reasons=True)
    prompt = formatter.prompt_ids("Where to?")
    opening = "" if parser.opening(prompt) else tokenizer.decode(parser.opening_ids)
    reasoned = f"{opening}\nNot {{JSON}} yet.{tokenizer.decode(parser.closing_ids)}"
    answer = json.dumps({"destination": "Oslo", "note": "é", "nights": 2}, ensure_ascii=False)
    assert accepts(grammar, formatter, prompt, reasoned + answer)
    assert parser.parse(tokenizer.encode(reasoned + answer, add_special_tokens=False), prompt).answer == answer
    assert not accepts(grammar, formatter, prompt, reasoned + answer.replace("Oslo", "Rome"))
    if opening:
        assert accepts(grammar, formatter, prompt, tokenizer.decode(parser.skip_ids) + answer)


def test_free_spacing_takes_indented_json_but_no_endless_blanks(formatter):
    grammar = Grammar(formatter, SCHEMA, free_spacing=True)
    value = {"destination": "Lima", "note": None, "nights": 2}
    assert accepts(grammar, formatter, [5], json.dumps(value, indent=2))
    assert accepts(grammar, formatter, [5], json.dumps(value, separators=(",", ":")))
    assert not accepts(grammar, formatter, [5], json.dumps(value, indent=200))


@pytest.mark.parametrize("kernels", [None, PLAIN])
def test_answers_that_arrive_later_are_what_they_would_be_alone(kernels, device, formatter):
    model = tiny_model().to(device)
    samplings = [Sampling(), Sampling(1.3), Sampling(0.5), Sampling(1, top_p=0.2, top_logprobs=3), Sampling()]
    grammars = [None, None, Grammar(formatter, SCHEMA), None, None]
    prompts = [*PROMPTS[:4], np.resize(PROMPTS[1], 1100)]  # the last needs longer slots
    uniforms = np.random.default_rng(0).random((5, 24))

    def fresh():
        return list(map(new_answer, prompts, uniforms, samplings, grammars))

    alone = fresh()
    together = fresh()
    coming = together[1:]
    with generator_of(model, kernels=kernels) as generator:
        for answer in alone:
            generator.write([answer], Job(stops=()))
        generator.write(together[:1], Job(stops=(), arrivals=lambda: [coming.pop(0)] if coming else []))
    assert [answer.ids for answer in together] == [answer.ids for answer in alone]
    assert [len(likeliest) for likeliest in together[3].alternatives] == [3] * 24
