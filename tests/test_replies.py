"""What each real chat template trains is read back as its reasoning, its answer and its tool calls."""

import re
from importlib.resources import files

import pytest

from ftnb.data.chat._formatter import ChatFormatter
from ftnb.data.chat._replies import Reply, parser_for
from ftnb.data.readers._records import RowError
from ftnb.models._tiny import tiny_tokenizer

FOLDER = files("trl") / "chat_templates"
TEMPLATES = sorted(file.name[:-6] for file in FOLDER.iterdir() if re.fullmatch(r"(?!.*_training).*\.jinja", file.name))
QUESTION = {"role": "user", "content": "Why was I charged?"}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer", "description": "Its number"}}}
TOOLS = [{"type": "function", "function": {"name": "refund", "description": "Refunds", "parameters": PARAMETERS}}]


def formatter_for(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    markers = re.findall(r"<[|｜][^\s<>]+>|<\w+\|>|<\w+_of_\w+>", tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    return ChatFormatter(tokenizer)


def trained(formatter, tools=None, **answer):
    example = formatter.encode([QUESTION, {"role": "assistant", **answer}], tools)[-1]
    learned = [label for label in example["labels"] if label != -100]
    return learned, example["input_ids"][: example["labels"].index(learned[0])]


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_template_trains_is_read_back(template):
    formatter = formatter_for(template)
    parser = parser_for(formatter)
    assert parser.parse(*trained(formatter, content="é billing")) == Reply("", "é billing")
    try:
        ids, prompt = trained(formatter, content="é billing", reasoning_content="A chargé.")
    except RowError:  # the template has no place for reasoning
        return
    assert parser.parse(ids, prompt) == Reply("A chargé.", "é billing")
    start = parser.answer_start(ids, prompt)
    assert formatter.tokenizer.decode(ids[start:]).startswith("é billing")
    for count in range(start):
        unfinished = parser.parse(ids[:count], prompt).answer
        assert "charg" not in unfinished


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "glm4moe", "llama3_1"])
def test_tool_calls_are_parsed(template):
    formatter = formatter_for(template)
    function = {"name": "refund", "arguments": {"order": 7}}
    ids, prompt = trained(formatter, TOOLS, content="", tool_calls=[{"type": "function", "function": function}])
    assert [call["function"] for call in parser_for(formatter).parse(ids, prompt, TOOLS).tool_calls] == [function]
    parser_for(formatter).parse(ids[:-4], prompt, TOOLS)  # a broken call is no error


@pytest.mark.parametrize(
    ("template", "text", "reply"),
    [
        ("qwen2_5", "<think>Hm.</think>Yes", Reply("Hm.", "Yes")),
        ("qwen2_5", "Put it between <think> and </think>.", Reply("", "Put it between <think> and </think>.")),
        ("qwen2_5", "[THINK] is a tag", Reply("", "[THINK] is a tag")),
        ("gemma4_v2", "<|channel>thought\nHm.\n<channel|>Yes", Reply("Hm.", "Yes")),
        ("gptoss", "<|channel|>analysis<|message|>The answer is yes", Reply("The answer is yes", "")),
    ],
)
def test_marks_count_only_where_they_are_marks(template, text, reply):
    assert parser_for(formatter_for(template)).parse_text(text) == reply
