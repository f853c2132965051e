"""`ftnb serve`, through OpenAI's own client."""

import base64
import http.client
import io
import json
import os
import re
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import numpy as np
import openai
import pydantic
import pytest
import torch
from processes import Forked
from seeing import painted
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftnb
from ftnb import InputError
from ftnb.generation._decoder import Decoder
from ftnb.generation._generator import Generator
from ftnb.models._tiny import save_tiny_vision, tiny_model, tiny_tokenizer

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


def user(content):
    return [{"role": "user", "content": content}]


def client_of(server, key="sk-from-before"):
    return openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def ask(server, content="Hi", **options):
    options = {"model": "gpt-4o-mini", "messages": user(content), "max_tokens": 12} | options
    return client_of(server).chat.completions.create(**options)


def streamed(server, content="Hi", **options):
    """The completion that the client puts together from a stream, and how many chunks had content."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(ask(server, content, stream=True, stream_options={"include_usage": True}, **options))
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot, sum(bool(chunk.choices[0].delta.content) for chunk in chunks[:-1])


def connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)


def raw(server, body=b"{}", path="/v1/chat/completions", **headers):
    connection = connect(server)
    connection.request("POST", path, body, headers)
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())["error"]["message"]


@pytest.fixture(scope="module")
def model(tiny):
    return ftnb.load(tiny)


@pytest.fixture(scope="module")
def server(model):
    with model.serve(0) as server:
        yield server


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model with Qwen3's template, which has reasoning and tools."""
    folder = tmp_path_factory.mktemp("agent")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=288).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def agent(thinker):
    with ftnb.load(thinker).serve(0) as server:
        server.tokenizer = AutoTokenizer.from_pretrained(thinker)
        yield server


@pytest.fixture
def script(agent, monkeypatch):
    """Makes `agent` write a given text, a token at a time. Gives the prompts that it then gets."""

    def use(text):
        prompts = []

        def write(self, answers, job):
            for answer in answers:
                prompts.append(agent.tokenizer.decode(answer.prompt))
                for token in agent.tokenizer.encode(text + "<|im_end|>", add_special_tokens=False):
                    job.extend(answer, [(token, -0.5)])

        monkeypatch.setattr(Generator, "write", write)
        return prompts

    return use


def test_an_answer_is_that_of_chat_whether_streamed_or_not(server, model):
    reply = ask(server, max_tokens=40)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (model.chat("Hi", max_new_tokens=40), "length")
    joined, _ = streamed(server, max_tokens=40)
    assert (joined.choices[0].message.content, joined.usage) == (choice.message.content, reply.usage)
    assert reply.usage.completion_tokens == 40
    (listed,) = client_of(server).models.list()
    assert (listed.id, listed.system_fingerprint) == (reply.model, reply.system_fingerprint)


def test_log_probabilities_are_the_models_own(server, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny)(prompt).logits[0, -1].log_softmax(-1)
    (letter,) = tokenizer.encode("q", add_special_tokens=False)
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "logit_bias": {str(letter): 100}}
    entries = ask(server, **options).choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in entries] == [("q", [113])] * 12
    np.testing.assert_allclose(entries[0].logprob, expected[letter], atol=0.05)
    np.testing.assert_allclose([top.logprob for top in entries[0].top_logprobs], expected.topk(3).values, atol=0.05)
    assert streamed(server, **options)[0].choices[0].logprobs.content == entries


def test_a_seed_repeats_its_choices(server):
    def contents(seed):
        return [choice.message.content for choice in ask(server, n=3, seed=seed, temperature=1.5).choices]

    assert contents(-1) == contents(-1) != contents(2)
    assert len(set(contents(1))) == 3


def test_a_run_answers_with_its_labels_as_predict_does(classifier):
    texts = ["aaa", "bbbb.", "c", "what?"]
    expected = classifier.predict(texts)
    with classifier.serve(0) as server, ThreadPoolExecutor(4) as pool:
        choices = list(pool.map(lambda text: ask(server, text, logprobs=True, temperature=1).choices[0], texts))
        assert streamed(server, "aaa")[0].choices[0].message.content == "is_a"
        assert list(ftnb.load("any", url=server.url).predict(texts).prediction) == list(expected.prediction)
    assert [choice.message.content for choice in choices] == list(expected.prediction)
    confidences = [np.exp(choice.logprobs.content[0].logprob) for choice in choices]
    np.testing.assert_allclose(confidences, expected.confidence, atol=2e-3)


def test_a_run_keeps_to_its_schema_its_system_prompt_and_its_wording(tiny):
    rows = [{"text": f"Go {count}", "city": f"C{count}", "sure": count % 2 == 0} for count in range(30)]
    data = {"path": rows, "prompt": "Note: {text}!", "response": ["city", "sure"], "system": "Be exact."}
    run = ftnb.train(model={"name": tiny, "precision": "fp32"}, data=data, train={"steps": 1})
    (expected,) = run.predict(["Go 99"], max_new_tokens=20).prediction
    parts = [{"type": "text", "text": "Go 99"}]
    with run.serve(0) as server:
        replies = [ask(server, text, max_tokens=20) for text in ("Go 99", "Note: Go 99!", parts)]
    assert expected.startswith('{"city": "')
    assert [reply.choices[0].message.content for reply in replies] == [expected] * 3
    asked = [{"role": "system", "content": "Be exact."}, *user("Note: Go 99!")]
    tokens = tiny_tokenizer().apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert [reply.usage.prompt_tokens for reply in replies] == [len(tokens)] * 3


def test_json_comes_without_the_fence_and_in_the_order_that_a_run_learned(tiny):
    class Flags(pydantic.BaseModel):
        d: bool
        a: bool

    answers = [json.dumps({name: bool(n >> bit & 1) for bit, name in enumerate("abcd")}) for n in range(16)]
    rows = [{"prompt": f"Row {n}", "response": f"```json\n{answer}\n```"} for n, answer in enumerate(answers)]
    run = ftnb.train(model={"name": tiny, "precision": "fp32"}, data=rows, train={"steps": 1}, run={"report_time": 0})
    with run.serve(0) as server:
        replies = [ask(server, max_tokens=99), streamed(server, max_tokens=99)[0]]
        replies.append(
            client_of(server).chat.completions.parse(model="any", messages=user("Hi"), response_format=Flags)
        )
    learned, asked = (run.predict(["Hi"], schema=schema).prediction[0] for schema in (None, Flags))
    assert [reply.choices[0].message.content for reply in replies] == [learned, learned, asked]


@pytest.mark.parametrize(("systems", "used"), [(["Sort it."], "Sort it."), (["Sort it.", "Say it."], None)])
@pytest.mark.extended_except_first
def test_the_system_message_of_all_its_chats_is_used_where_none_is_sent(tiny, systems, used):
    rows = []
    for number in range(12):
        opening = {"role": "system", "content": systems[number % len(systems)]}
        rows.append({"messages": [opening, *user(f"Q{number}"), {"role": "assistant", "content": f"A{number}"}]})
    run = ftnb.train(model={"name": tiny, "precision": "fp32"}, data=rows, train={"steps": 1})
    own = [{"role": "system", "content": "Mine"}, *user("Hi")]
    expected = [{"role": "system", "content": used}, *user("Hi")] if used else user("Hi")
    with run.serve(0) as server:
        replies = [ask(server), ask(server, messages=own)]
    for reply, messages in zip(replies, (expected, own), strict=True):
        tokens = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert reply.usage.prompt_tokens == len(tokens)
    assert list(run.predict(["Hi"], max_new_tokens=12).prediction) == run.generate([expected], max_new_tokens=12)

    answer = {"role": "assistant", "content": "Hello"}
    bare, whole = (run.evaluate([{"messages": [*chat, answer]}], max_new_tokens=4) for chat in (user("Hi"), expected))
    assert bare["after"]["loss"] == pytest.approx(whole["after"]["loss"])
    exported = AutoTokenizer.from_pretrained(run.export("merged"))
    for sent, meant in [(user("Hi"), expected), (own, own)]:
        assert exported.apply_chat_template(sent) == tiny_tokenizer().apply_chat_template(meant)


def test_a_response_format_is_kept_to(server):
    class Stop(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    class Trip(pydantic.BaseModel):
        first: Stop
        by_air: bool

    options = {"model": "any", "messages": user("Hi"), "response_format": Trip, "temperature": 1}
    assert isinstance(client_of(server).chat.completions.parse(**options).choices[0].message.parsed, Trip)
    assert ask(server, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


@pytest.mark.parametrize("send", [ask, lambda *given, **options: streamed(*given, **options)[0]])
def test_reasoning_and_tool_calls_come_apart_from_the_content(agent, script, send):
    calls = "".join(
        f'\n<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'
        for name in ("weather", "time")
    )
    script(f"<think>\nTwo things to ask.\n</think>\n\nOne <b> moment, please.{calls}")
    (choice,) = send(agent, tools=TOOLS, max_tokens=500).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two things to ask.", "One <b> moment, please.")
    assert choice.finish_reason == "tool_calls"
    functions = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert functions == [("weather", {"city": "Oslo"}), ("time", {"city": "Oslo"})]

    prompts = script("It rains. <tool_call> is a tag")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain<|im_end|>"} for call in message.tool_calls]
    (choice,) = send(agent, messages=[*user("Hi"), message, *results], tools=TOOLS, max_tokens=500).choices
    assert (choice.message.content, choice.finish_reason) == ("It rains. <tool_call> is a tag", "stop")
    assert prompts[0].count("<tool_response>\nRain") == 2
    send(agent, reasoning_effort="none")
    assert prompts[1].endswith("</think>\n\n")


@pytest.mark.parametrize("own", [{}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_switching_off_thinking_changes_no_label(thinker, own):
    rows = [{"prompt": f"Row {n}", "response": "ab"[n % 2]} | own for n in range(30)]
    model = {"name": thinker, "precision": "fp32"}
    run = ftnb.train(model=model, data=rows, train={"steps": 1}, run={"report_time": 0})
    (expected,) = run.predict([{"prompt": "Row 1"} | own]).confidence
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    with run.serve(0) as server:
        for body in (switch, own | {"reasoning_effort": "none"}):
            (label,) = ask(server, "Row 1", logprobs=True, extra_body=body).choices[0].logprobs.content
            assert np.exp(label.logprob) == pytest.approx(expected, abs=2e-4)


def test_reasoning_effort_holds_under_a_schema(agent):
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}}
    usual, off = (ask(agent, reasoning_effort=effort, max_tokens=99, **options) for effort in (None, "none"))
    assert (off.choices[0].message, off.usage.total_tokens) == (usual.choices[0].message, usual.usage.total_tokens)
    (letter,) = agent.tokenizer.encode("q", add_special_tokens=False)
    thinking = ask(agent, reasoning_effort="high", logit_bias={str(letter): 100}, **options)
    assert thinking.choices[0].message.reasoning_content.startswith("qqq")


def test_a_required_call_is_always_valid(agent):
    for choice in ask(agent, tools=TOOLS, tool_choice="required", temperature=1, n=4, max_tokens=200).choices:
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    named = {"type": "function", "function": {"name": "time"}}
    (choice,) = streamed(agent, tools=TOOLS, tool_choice=named, max_tokens=200)[0].choices
    assert (choice.message.tool_calls[0].function.name, choice.message.content) == ("time", "")


@pytest.mark.parametrize(
    "call", ['{"name": "erase", "arguments": {}}', '{"city": "Oslo"}', '{"name": "time", "arguments": "Oslo"}', "[1]"]
)
def test_a_broken_call_comes_back_as_text(agent, script, call):
    text = f"<tool_call>\n{call}\n</tool_call>"
    script(text)
    for reply in (ask(agent, tools=TOOLS, max_tokens=500), streamed(agent, tools=TOOLS, max_tokens=500)[0]):
        (choice,) = reply.choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize("place", ["$defs", "definitions"])
def test_each_tool_keeps_its_own_definitions(agent, place):
    def tool(name):
        parameters = {"properties": {"unit": {"$ref": f"#/{place}/Unit"}}, "required": ["unit"]}
        parameters |= {place: {"Unit": {"const": f"of {name}"}}, "$schema": "http://json-schema.org/draft-07/schema#"}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    options = {"tool_choice": "required", "temperature": 2, "n": 8, "seed": 0, "max_tokens": 200}
    choices = ask(agent, tools=[tool("a"), tool("b")], **options).choices
    functions = [choice.message.tool_calls[0].function for choice in choices]
    units = {(function.name, json.loads(function.arguments)["unit"]) for function in functions}
    assert units == {("a", "of a"), ("b", "of b")}


def test_the_answer_after_reasoning_that_was_never_opened_is_not_lost(agent, script):
    script("Two and two.\n</think>\n\nIt is 4.")
    message = ask(agent, stop="never", max_tokens=500).choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "It is 4.")
    assert streamed(agent, max_tokens=500)[0].choices[0].message.content.endswith("\n\nIt is 4.")


def test_a_character_in_several_tokens_is_streamed_whole(agent, script):
    text = "Zürich 🙂 東京です。\n  नमस्ते, ok?🙂"
    script(text)
    assert streamed(agent, max_tokens=500)[0].choices[0].message.content == text
    assert streamed(agent, max_tokens=500, stop="京で")[0].choices[0].message.content == "Zürich 🙂 東"


def test_no_part_of_a_stop_string_is_sent(agent, script):
    script("One and two and three. THE END is near, and more " + "follows " * 20)
    options = {"stop": ["THE END", "never"], "max_tokens": 500}
    joined, pieces = streamed(agent, **options)
    for reply in (joined, ask(agent, **options)):
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("One and two and three. ", "stop")
        assert reply.usage.completion_tokens < 40
    assert pieces > 3


@pytest.fixture
def gate(monkeypatch):
    """Holds the engine before its next pass until `opened` is set, and records each step's number of answers."""

    steps = Decoder.steps
    opened = threading.Event()
    opened.sizes = []

    def held(decoder, seated, count):
        opened.sizes.append(sum(answer is not None for answer in seated))
        assert opened.wait(60)
        return steps(decoder, seated, count)

    monkeypatch.setattr(Decoder, "steps", held)
    yield opened
    opened.set()


def test_requests_join_those_that_are_under_way(server, gate):
    texts = [f"Question {number}?" for number in range(6)]
    streams = [ask(server, text, stream=True) for text in texts]  # each returns once it is queued
    gate.set()
    together = ["".join(chunk.choices[0].delta.content or "" for chunk in stream) for stream in streams]
    assert max(gate.sizes) == 6
    assert together == [ask(server, text).choices[0].message.content for text in texts]


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_free_their_slots_and_the_queue(server, gate, stream):
    body = json.dumps({"messages": user("Hi"), "n": 16, "stream": stream, "logit_bias": None})
    connections = [connect(server) for _ in range(17)]
    for connection in connections:
        connection.request("POST", "/v1/chat/completions", body)
    refused = []
    while not refused:  # one of them finds the queue full
        refused = [connection for connection in connections if b" 429 " in peek(connection)]
    assert refused[0].getresponse().headers["Retry-After"] == "1"
    for connection in connections:
        connection.close()
    client_of(server).models.list()  # by then the server has seen them go
    gate.set()
    assert (
        client_of(server)
        .with_options(max_retries=3)
        .chat.completions.create(model="any", messages=user("Hi"), max_tokens=3)
    )
    assert len(gate.sizes) < 100  # and not the thousands of tokens that they asked for


def peek(connection):

    is_ready = select.select([connection.sock], [], [], 0.01)[0]
    return connection.sock.recv(20, socket.MSG_PEEK) if is_ready else b""


def test_one_request_that_breaks_the_model_fails_no_other(server, gate, monkeypatch):

    prefill = Decoder.prefill

    def fragile(decoder, answers, *rest):
        if any(len(answer.prompt) > 200 for answer in answers):
            raise RuntimeError("a kernel failed")
        return prefill(decoder, answers, *rest)

    monkeypatch.setattr(Decoder, "prefill", fragile)
    good = ask(server, stream=True)
    bad = ask(server, "x" * 300, stream=True)
    gate.set()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in good) == ask(server).choices[0].message.content
    with pytest.raises(openai.APIError, match="failed on this request"):
        list(bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"content": "Hi"}]}, "has no role"),
        ({"messages": user("word " * 1000)}, "the model reads"),
        ({"messages": user("word " * 1_000_000)}, "far longer"),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "not text"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "can't see"),
        ({"temperature": 9}, "temperature"),
        ({"n": 1000}, "n: Input should be less"),
        ({"logit_bias": {"99999": 1}}, "token ids"),
        ({"functions": [{"name": "old"}]}, "as tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "isn't in tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 7}}}}, "schema"),
    ],
)
def test_a_bad_request_is_told_why(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(server, **options)


def test_other_routes_and_bodies_get_errors_in_the_same_form(server):
    assert raw(server, b"[" * 100_000)[0] == raw(server, b"\xff")[0] == raw(server, b"[]")[0] == 400
    assert raw(server, b"", **{"Content-Length": str(2**30)})[0] == 413
    status, message = raw(server, path="/v1/responses")
    assert status == 404 and "/v1/chat/completions" in message


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8000"},
        {"Host": "localhost.example"},
        {"Host": "page.example@localhost"},
        {"Origin": "https://page.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
    ],
)
def test_web_pages_are_refused(server, headers):
    assert raw(server, json.dumps({"messages": user("Hi")}), **headers)[0] == 403


def test_a_key_is_needed_beyond_this_machine_and_is_never_shown(model, monkeypatch, capfd):
    for options in ({"host": "0.0.0.0"}, {"host": ""}, {"allow_host": ["proxy.example"]}):
        with pytest.raises(InputError, match="needs a key"):
            model.serve(0, **options)
    with pytest.raises(InputError, match="environment variable") as refusal:
        model.serve(0, key_env="s3cret")
    monkeypatch.setenv("SERVER_KEY", "s3cret")
    with model.serve(0, key_env="SERVER_KEY", allow_host=["proxy.example"]) as server:
        with pytest.raises(openai.AuthenticationError):
            client_of(server).models.list()
        assert client_of(server, "s3cret").models.list(extra_headers={"Host": "proxy.example"}).data
        assert "s3cret" not in repr(server) + str(refusal.value) + "".join(capfd.readouterr())


def test_pictures_come_only_in_the_request_and_are_not_kept(tmp_path, server):
    model = ftnb.load(save_tiny_vision(tmp_path / "seer"))
    picture = painted("red", 0)
    picture.save("red.png")
    content = io.BytesIO()
    picture.save(content, "PNG")

    def about(address):
        return [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "What?"}]

    with model.serve(0) as seer:
        reply = ask(seer, about(f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"))
        for address in (f"{server.url}/models", str(tmp_path / "red.png"), f"file://{tmp_path}/red.png"):
            with pytest.raises(openai.BadRequestError, match="fetches no picture"):
                ask(seer, about(address))
    assert not list(Path(os.environ["FTNB_CACHE"]).rglob("*.png"))
    assert reply.choices[0].message.content == model.chat("What?", images=picture, max_new_tokens=12)


def test_a_classifier_of_pictures_is_served_before_it_has_predicted(tmp_path):
    colours = ["red", "blue"] * 6
    rows = [{"image": painted(hue, n), "text": f"No. {n}", "label": hue} for n, hue in enumerate(colours)]
    data = {"path": rows, "prompt": "Hue of {text}?", "columns": {"response": "label", "images": "image"}}
    model = {"name": save_tiny_vision(tmp_path / "seer"), "precision": "fp32"}
    run = ftnb.train(model=model, data=data, train={"steps": 1}, run={"report_time": 0})
    content = io.BytesIO()
    painted("red", 99).save(content, "PNG")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"}
    parts = [{"type": "text", "text": "mine"}, {"type": "image_url", "image_url": picture}]
    with run.serve(0) as server:
        choices = [ask(server, parts, logprobs=True).choices[0] for _ in range(2)]
    table = run.predict([{"image": painted("red", 99), "text": "mine"}])
    for choice in choices:
        assert choice.message.content == table.prediction[0]
        assert np.exp(choice.logprobs.content[0].logprob) == pytest.approx(table.confidence[0], abs=2e-4)


def test_serving_again_replaces_the_server_on_that_port(model):
    first = model.serve(0)
    with model.serve(urlsplit(first.url).port) as second:
        assert "closed" in repr(first) and second.url == first.url
        assert ask(second).usage.completion_tokens == 12
    with pytest.raises(openai.APIConnectionError):
        ask(second)


def test_the_command_serves_until_it_is_stopped(tiny, server, cli):
    taken = cli("serve", tiny, "--port", urlsplit(server.url).port)
    assert taken.returncode == 2 and "Choose another" in taken.stderr
    command = [sys.executable, "-m", "ftnb", "serve", tiny, "--port", "0"]
    with Path("output").open("w") as output, Forked(command, stdout=output) as process:
        try:
            while not Path("output").read_text() and process.poll() is None:
                time.sleep(0.05)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", Path("output").read_text())[0]
            assert openai.OpenAI(base_url=url, api_key="none").models.list().data
        finally:
            process.terminate()
    assert process.returncode == 0
