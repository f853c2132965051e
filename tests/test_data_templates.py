"""The span finder against every text chat template that trl ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from ftnb import ChatFormatter, InputError
from ftnb.config._data import DataSettings
from ftnb.data.chat._templates import Template
from ftnb.data.chat._tokenizing import _by_prefixes
from ftnb.data.shapes._messages import as_messages
from ftnb.models._tiny import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
PICTURES_ONLY = ("idefics", "llava", "smolvlm")
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if "_training" not in path.stem and not path.stem.startswith(PICTURES_ONLY)
)
MARKER = r"<[|｜][^\s<>]+>|<\w+\|>|<(?:start|end)_of_turn>|</?(?:user|assistant|system)>|\[/?INST\]"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": PARAMETERS}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "forecast", "arguments": '{"city": "Oslo"}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def formatter_for(name, **options):
    tokenizer, source = tiny_tokenizer(), (FOLDER / f"{name}.jinja").read_text("utf-8")
    markers = [marker for marker in sorted(set(re.findall(MARKER, source))) if "'" not in marker and "{" not in marker]
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = source
    return ChatFormatter(tokenizer, **options)


def spans(formatter, chat, tools=None, **options):
    """Each trained span as (the ids before it, its ids)."""
    found = []
    for example in formatter.encode(chat, tools, **options):
        mask = "".join("." if label == -100 else "x" for label in example["labels"])
        found += [
            (example["input_ids"][: run.start()], example["input_ids"][slice(*run.span())])
            for run in re.finditer("x+", mask)
        ]
    return found


def trained(formatter, chat, tools=None, **options):
    return [formatter.tokenizer.decode(ids) for _, ids in spans(formatter, chat, tools, **options)]


# With this scope, one template's tests run together, while it is still compiled.
@pytest.mark.parametrize("name", NAMES, scope="module")
def test_each_answer_is_trained_after_its_real_prompt_and_ends_in_a_stop(name):
    formatter = formatter_for(name)
    chat = [
        {"role": "system", "content": "Be Norse."},
        user("First?"),
        assistant("Odin."),
        user("Next?"),
        assistant("Thor."),
    ]
    for at, (before, ids) in zip((2, 4), spans(formatter, chat), strict=True):
        text = formatter.tokenizer.decode(ids)
        assert before == formatter.prompt_ids(chat[:at])
        assert "Be Norse." in formatter.tokenizer.decode(before)
        assert chat[at]["content"] in text and "?" not in text
        assert ids[-1] == formatter.stop_ids[0] and ids.count(ids[-1]) == 1


@pytest.mark.parametrize("name", NAMES, scope="module")
def test_reasoning_and_tools_are_trained_whole_or_refused(name):
    formatter, source = formatter_for(name), (FOLDER / f"{name}.jinja").read_text("utf-8")
    thinking = [
        user("1?"),
        assistant("Odin.", reasoning_content="Ravens."),
        user("2?"),
        assistant("Thor.", thinking="Goats."),
    ]
    calling = [
        user("Cold?"),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "content": "minus3"},
        assistant("Yes."),
    ]
    for chat, wanted, is_supported in (
        (
            thinking,
            [("Ravens.", "Odin."), ("Goats.", "Thor.")],
            name in ("qwen3", "gptoss", "glm4moe", "deepseek_r1_distill"),
        ),
        (calling, [("forecast", "Oslo"), ("Yes.",)], "message.tool_calls" in source and "tool in tools" in source),
    ):
        try:
            found = spans(formatter, chat, TOOLS if chat is calling and "tools" in source else None)
        except InputError as error:
            assert "the template" in str(error) and not is_supported
            continue
        for words, (_, ids) in zip(wanted, found, strict=True):
            text = formatter.tokenizer.decode(ids)
            assert all(word in text for word in words) and "minus3" not in text
            assert ids[-1] in formatter.stop_ids


@pytest.mark.parametrize("name", NAMES, scope="module")
def test_the_text_is_what_stock_transformers_writes(name):
    template = formatter_for(name)._template
    given = {"chat_template": template.source, **template.variables}
    thinking = [user("1?"), assistant("Odin.", reasoning_content="Ravens."), user("2?")]
    calling = [user("Cold?"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "minus3"}]
    for chat, tools, prompt in ((thinking, None, True), (thinking[:2], None, False), (calling, TOOLS, True)):
        chat = template.adapt(as_messages(chat, DataSettings(), []))
        try:
            stock = render_jinja_template([chat], tools, add_generation_prompt=prompt, **given)[0][0]
        except Exception:
            with pytest.raises(InputError, match="refuses"):
                template.render(chat, tools, prompt)
        else:
            assert template.render(chat, tools, prompt) == stock


@pytest.mark.parametrize("source", ["{{ messages.__class__.__name__ }}", "{{ messages.append(1) }}"])
def test_a_template_stays_in_the_sandbox(source):
    for _ in range(2):  # the second verdict is a remembered one
        with pytest.raises(InputError, match="unsafe"):
            Template(source, {}).render([user("Hi")])


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_generation_tags_give_the_same_answers(name):
    formatter, chat = formatter_for(name), [user("First?"), assistant("Odin."), user("Next?"), assistant("Thor.")]
    twin = (FOLDER / f"{name}_training.jinja").read_text("utf-8")
    tagged = formatter.tokenizer.apply_chat_template(chat, chat_template=twin, return_assistant_tokens_mask=True)
    last = list(re.finditer("1+", "".join(map(str, tagged["assistant_masks"]))))[-1]
    theirs = formatter.tokenizer.decode(tagged["input_ids"][slice(*last.span())]).partition("Thor.")[2]
    ours = trained(formatter, chat)[-1].partition("Thor.")[2]
    # Their tags also cover what follows the stop token, and GLM's stop belongs to the next turn.
    if name.startswith("olmo3_instruct"):  # this twin changes the text: the template ends a chat with the end token
        assert (ours, theirs) == ("</s>", "<|im_end|>\n")
        return
    assert theirs.startswith(ours) or (name.startswith("glm") and not theirs.strip())


@pytest.mark.parametrize("name", ["gemma", "qwen3", "llama3_2", "mistral_v3"])
def test_stock_transformers_prompts_the_saved_model_as_it_was_trained(name, tmp_path):
    formatter = formatter_for(name, system='Say "{{ 1 }}" 🙂')
    formatter.save(tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([user("Hi")], add_generation_prompt=True)
    assert stock["input_ids"] == spans(formatter, [user("Hi"), assistant("Hello")])[0][0]
    assert stock["input_ids"] == ChatFormatter.load(tmp_path).prompt_ids("Hi")
    assert formatter.tokenizer.decode(stock["input_ids"]).count('Say "{{ 1 }}" 🙂') == 1


PHRASES = st.sampled_from(
    ["a", " ", "\n", "é", "🙂", "assistant\n", "<|im_start|>assistant\n", "### Response:\n", "{{ x }}"]
)
TEXTS = st.lists(PHRASES, max_size=6).map(lambda phrases: f"x{''.join(phrases)}y")
FORMATTERS = {name: ChatFormatter(tiny_tokenizer(), name) for name in ("auto", "alpaca", "chatml")}


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.sampled_from(sorted(FORMATTERS)), st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), max_size=4), TEXTS)
def test_the_spans_are_the_answers_whatever_the_text(name, turns, last):
    turns = [*turns, ("Last?", last, True)]
    chat = [one for asked, said, weight in turns for one in (user(asked), assistant(said, weight=int(weight)))]
    assert trained(FORMATTERS[name], chat) == [f"{said}<|im_end|>" for _, said, weight in turns if weight]
    assert trained(FORMATTERS[name], chat, train_on="last") == [f"{last}<|im_end|>"]
    (piece,) = FORMATTERS[name]._pieces(chat, None, "assistant", [])
    without_offsets = _by_prefixes(FORMATTERS[name]._chats._in_python, piece)
    assert without_offsets.labels.tolist() == FORMATTERS[name].encode(chat)[0]["labels"]
