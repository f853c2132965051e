"""The options of real chat templates, from a file to every prompt that is written afterwards."""

import re
from importlib.resources import files
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import ftnb
from ftnb.config._pairs import from_arguments
from ftnb.generation._generator import Generator
from ftnb.models._tiny import tiny_model, tiny_tokenizer

MARKERS = {
    "gptoss": ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|think|>"],
}
# Each template with options that aren't its defaults, and with others again.
CASES = [
    ("gptoss", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
    ("qwen3", {"enable_thinking": False}, {"enable_thinking": True}),
    ("qwen3_5_think", {"enable_thinking": False}, {"enable_thinking": True}),
    ("gemma4", {"enable_thinking": True}, {"enable_thinking": False}),
]
QUESTION = [{"role": "user", "content": "Who?"}]
ROWS = [{"prompt": f"Who is {n}?", "response": f"Number {n}."} for n in range(8)]


def model_with(template):
    tokenizer = tiny_tokenizer()
    markers = MARKERS.get(template, [])
    tokenizer.add_tokens(markers or ["<think>", "</think>"], special_tokens=bool(markers))
    tokenizer.eos_token = markers[0] if markers else tokenizer.eos_token
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer.chat_template = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', '"today"')
    tiny_model(vocab_size=288, eos_token_id=tokenizer.eos_token_id).save_pretrained(template)
    tokenizer.save_pretrained(template)
    return template


def stock_prompt(folder, messages=QUESTION, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def trained(model, **data):
    return ftnb.train(model=model, data={"eval_size": 2} | data, train={"steps": 1}, run={"report_time": 0})


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize(("template", "options", "others"), CASES)
def test_a_rows_options_override_the_setting(template, options, others, objective):
    model = model_with(template)
    row = {"prompt": "Who?"} | ({"chosen": "Me.", "rejected": "You."} if objective == "dpo" else {"response": "Me."})
    data = {"path": [row, row | {"chat_template_kwargs": others}], "template_options": options}
    audit = ftnb.check(model=model, data=data, objective=objective, show=2)
    first, *_, last = (example["text"] for example in audit.to_dict()["examples"])
    assert stock_prompt(model, **options) != stock_prompt(model, **others)
    assert first.startswith(stock_prompt(model, **options)) and last.startswith(stock_prompt(model, **others))
    assert not audit.unused_columns


@pytest.mark.parametrize("in_rows", [False, True])
@pytest.mark.parametrize(("template", "options", "others"), CASES)
@pytest.mark.extended_except_first
def test_the_trained_options_are_the_saved_templates_defaults(template, options, others, in_rows):
    model = model_with(template)
    if in_rows:
        run = trained(model, path=[row | {"chat_template_kwargs": options} for row in ROWS])
    else:
        run = trained(model, path=ROWS, template_options=options)
    formatter = ftnb.ChatFormatter.load(run.result)
    assert stock_prompt(run.result) == stock_prompt(model, **options) != stock_prompt(model)
    assert stock_prompt(run.result, **others) == stock_prompt(model, **others)
    assert formatter.tokenizer.decode(formatter.prompt_ids("Who?")) == stock_prompt(model, **options)
    assert formatter.tokenizer.decode(formatter.prompt_ids("Who?", None, others)) == stock_prompt(model, **others)


def test_options_are_typed_on_a_command_line_and_in_a_table():
    model = model_with("gptoss")
    Path("a.csv").write_text('prompt,response,chat_template_kwargs\nA?,B.,\nC?,D.,"{""reasoning_effort"": ""high""}"\n')
    for pair in ("data.template_options.reasoning_effort=low", "data.template_options={reasoning_effort: low}"):
        audit = ftnb.check(from_arguments([f"model={model}", "data=a.csv", pair]), show=2)
        first, second = (example["text"] for example in audit.to_dict()["examples"])
        assert "Reasoning: low" in first and "Reasoning: high" in second
    assert from_arguments(["data.template_options.a=false"]).data.template_options == {"a": False}


@pytest.mark.parametrize("name", ["enable_thinkng", "messages", "a %}{{ 1"])
def test_an_option_that_the_template_does_not_read_is_refused(name):
    with pytest.raises(ftnb.InputError, match="which the chat template doesn't read"):
        ftnb.check(model=model_with("qwen3"), data={"path": ROWS, "template_options": {name: False}})


def test_a_row_cannot_replace_the_chat_or_write_a_special_token():
    options = {"messages": [], "add_generation_prompt": False, "model_identity": "I am <|call|>."}
    formatter = ftnb.ChatFormatter(AutoTokenizer.from_pretrained(model_with("gptoss")))
    ids = formatter.prompt_ids("Who?", template_options=options)
    assert formatter.tokenizer.decode(ids) == stock_prompt("gptoss", model_identity="I am <|call|>.")
    assert formatter.tokenizer.convert_tokens_to_ids("<|call|>") not in ids


@pytest.mark.parametrize("system", ["Never write <|im_end|>.", '{{ 7 * 7 }} {% raw %} %} "\\n" \\ é 🙂\n<|im_start|>'])
def test_the_system_prompt_is_text_as_it_would_be_in_a_row(tiny, system):
    chat = [{"role": "system", "content": system}, *QUESTION]
    wanted = ftnb.ChatFormatter(AutoTokenizer.from_pretrained(tiny)).prompt_ids(chat)
    run = trained(tiny, path=ROWS, system=system)
    assert ftnb.ChatFormatter.load(run.result).prompt_ids("Who?") == wanted
    assert stock_prompt(run.result) == stock_prompt(tiny, chat)
    formatter = ftnb.ChatFormatter(AutoTokenizer.from_pretrained(tiny), system=system)
    assert (
        formatter.encode([*QUESTION, {"role": "assistant", "content": "Me."}])[0]["input_ids"][: len(wanted)] == wanted
    )


def test_every_later_prompt_has_the_trained_options_or_its_rows_own(monkeypatch):
    generate = Generator.generate

    def recording(generator, prompts, *arguments, **keywords):
        asked.extend(re.search("Reasoning: (\\w+)", decode(ids))[1] for ids in prompts)
        return generate(generator, prompts, *arguments, **keywords)

    first = trained(
        model_with("gptoss"), path=[row | {"chat_template_kwargs": {"reasoning_effort": "low"}} for row in ROWS]
    )
    run = trained(str(first.path), path=[{"prompt": f"Who was {n}?", "response": f"It was {n}."} for n in range(8)])
    asked = []
    decode = AutoTokenizer.from_pretrained(run.result).decode
    monkeypatch.setattr(Generator, "generate", recording)
    rows = [{"prompt": "Who?"}, {"prompt": "Who?", "chat_template_kwargs": {"reasoning_effort": "high"}}]
    run.chat("Who?", max_new_tokens=1)
    run.generate(rows, max_new_tokens=1)
    run.predict(rows, max_new_tokens=1)
    assert asked == ["low", "low", "high", "low", "high"]
