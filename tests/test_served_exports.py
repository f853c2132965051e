"""Exports as their users run them: in the real Ollama and llama.cpp, with no setting given."""

import json
from pathlib import Path

import pytest
import torch
from families import published_class, published_model
from test_gguf_families import CASES, GEMMA4_TOKENS, family_run, gemma
from test_results_gguf import ASKED, CALLED, CHATS, TOOLS, field, needs, stock_cases, template, trained
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.quantization_config import Mxfp4Config

import ftnb
from ftnb import InputError
from ftnb.export import _gguf_folder
from ftnb.export.check._llama_cpp import llama_cpp_serving
from ftnb.export.check._ollama import ollama_serving
from ftnb.models._tiny import save_tiny


def ask(call, messages, tokens=1, **request):
    options = {"num_predict": tokens, "num_thread": 1}
    return call("/api/chat", model="check", messages=messages, stream=False, options=options, **request)


def written(call, messages, **request):
    return ask(call, messages, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


def long_run(positions):
    rows = [{"prompt": f"{n} " + "x" * 4300, "response": "ok"} for n in range(4)]
    base = save_tiny("base", max_position_embeddings=positions, num_hidden_layers=1)
    return trained(base, rows, max_length=4400, eval_size=1)


@needs("ollama")
@pytest.mark.parametrize("positions", [2048, 32768])
def test_ollama_reads_all_of_a_prompt_of_the_trained_length(positions):
    run = long_run(positions)
    (case,) = stock_cases(run.result, [[{"role": "user", "content": "y" * 4350}]])
    with ollama_serving(run.export("ollama", check=False) / "model-f16.gguf") as call:
        assert ask(call, case.prompt)["prompt_eval_count"] == len(case.ids) > 4096


@needs("ollama")
def test_the_check_sees_a_modelfile_that_cuts_prompts(monkeypatch):
    run = long_run(32768)
    modelfile = _gguf_folder.modelfile
    monkeypatch.setattr(_gguf_folder, "modelfile", lambda *arguments: modelfile(*arguments[:-1], 4096))
    with pytest.raises(InputError, match="in Ollama it doesn't write every prompt as training did"):
        run.export("ollama")


def save_gemma4(chat_template):
    tokenizer = gemma("gemma4", [*GEMMA4_TOKENS, "<|think|>"])
    tokenizer.chat_template = chat_template
    sizes = {"vocab_size": 512, "vocab_size_per_layer_input": 512}
    model = published_model("gemma4", outer={"image_token_id": 511}, eos_token_id=tokenizer.eos_token_id, **sizes)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return "base"


def memorised(model, rows, steps, **data):
    return ftnb.train(
        method="full",
        model={"name": model, "precision": "fp32"},
        data={"path": rows, "eval_size": 2, **data},
        train={"steps": steps, "batch_size": 1, "lr": 5e-3},
        run={"output": "run", "report_time": 0},
    )


@needs("ollama")
def test_a_gemma_4_classifier_gives_its_label_in_ollama():
    rows = [{"prompt": f"{n:02}?", "response": "billing"} for n in range(12)]
    run = memorised(save_gemma4(template("gemma4")), rows, steps=60, system="Sort.")
    with ollama_serving(run.export("ollama", check=False) / "model-f16.gguf") as call:
        assert ask(call, [{"role": "user", "content": "07?"}], tokens=20)["message"]["content"] == "billing"


@needs("ollama")
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("gemma4", {}),
        ("gemma4_v10", {"system": 'Say """é""" \\n {{ .Prompt }}\n\tPARAMETER temperature 2 "'}),
        ("gemma4", {"system": "Be brief.", "template_options": {"enable_thinking": True}}),
    ],
    ids=["small", "large", "thinking"],
)
def test_gemma_4_gets_its_trained_prompt_in_ollama(name, data, sums):
    run = trained(save_gemma4(template(name)), sums, **data)
    tokenizer = AutoTokenizer.from_pretrained(run.result)
    chats = [CHATS[0], CHATS[-1], [{"role": "system", "content": "Be kind."}, *CHATS[0]]]
    with ollama_serving(run.export("ollama") / "model-f16.gguf") as call:
        for case in stock_cases(run.result, chats):
            expected = tokenizer.apply_chat_template(case.prompt, add_generation_prompt=True, tokenize=False)
            assert written(call, case.prompt) == expected
            assert ask(call, case.prompt)["prompt_eval_count"] == len(case.ids)
        for chat in (ASKED, [*CALLED, {"role": "tool", "content": "3", "tool_call_id": "123456789"}]):
            expected = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
            assert written(call, chat, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ({"template": "alpaca"}, "in another format"),
        ({"system": 'Quote """this"""\nSYSTEM x'}, "three quotation marks"),
        ({"system": "10\u00a0kg"}, "U.00A0"),
    ],
)
@pytest.mark.extended_except_first
def test_a_prompt_that_ollama_would_change_is_refused_without_ollama(data, why, sums, monkeypatch):
    run = trained(save_gemma4(template("gemma4")), sums, **data)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=f"{why}.*Export to gguf"):
        run.export("ollama", check=False)
    assert not (run.path / "ollama").exists()
    assert list(ftnb.plan(model="base", data={"path": sums, **data}).export_refusals) == ["ollama"]
    assert run.export("gguf", check=False).exists()


@needs("ollama")
def test_the_check_sees_another_prompt_of_as_many_tokens(tiny, sums, monkeypatch):
    run = trained(tiny, sums, system="Be exact.")
    modelfile = _gguf_folder.modelfile
    monkeypatch.setattr(
        _gguf_folder, "modelfile", lambda *arguments: (modelfile(*arguments)[0].replace("exact", "brief"), [])
    )
    with pytest.raises(InputError, match="in Ollama it doesn't write every prompt as training did"):
        run.export("ollama")


@needs("ollama")
def test_a_system_prompt_keeps_the_characters_that_do_not_print(tiny, sums):
    system = "10\u00a0kg, می\u200cخواهم\u3000👩\u200d💻"
    with ollama_serving(trained(tiny, sums, system=system).export("ollama", check=False) / "model-f16.gguf") as call:
        assert system in written(call, ASKED)


@needs("ollama")
@pytest.mark.parametrize("name", CASES)
def test_each_family_has_the_prompt_and_the_logits_of_transformers_in_ollama(name, sums):
    # Ollama's sliding window is one token wider than it is told, which shows in a tiny one.
    run = family_run(name, sums, **{"sliding_window": 512} if name.startswith(("gemma", "gpt_oss")) else {})
    folder = run.export("merged", dtype="f32", check=False)
    unpacked = {"quantization_config": Mxfp4Config(dequantize=True)} if "mxfp4" in name else {}
    model = published_class(folder).from_pretrained(folder, dtype=torch.float32, **unpacked).float()
    with ollama_serving(run.export("ollama", dtype="f32", check=False) / "model-f32.gguf") as call, torch.no_grad():
        for case in stock_cases(folder, [CHATS[0], CHATS[2]]):
            # Ollama gives no probabilities with a token that is half a character, or that its parser holds back.
            request = {"raw": True, "format": "json", "logprobs": True, "top_logprobs": 20, "stream": False}
            options = {"num_predict": 1, "num_thread": 1}
            reply = call("/api/generate", model="check", prompt=written(call, case.prompt), options=options, **request)
            assert reply["prompt_eval_count"] == len(case.ids)
            ours = model(torch.tensor([case.ids])).logits[0, -1].log_softmax(-1)
            theirs = torch.tensor([token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]])
            assert (ours.topk(20).values - theirs).abs().max() < (0.1 if unpacked else 0.03) * ours.std()


@needs("ollama")
@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3"])
def test_ollama_keeps_reasoning_out_of_the_answer(name, tiny):
    Path("t.jinja").write_text(template(name))
    answer = {"role": "assistant", "content": "billing", "reasoning_content": "A charge."}
    rows = [{"messages": [{"role": "user", "content": f"{n:02}?"}, answer]} for n in range(12)]
    run = memorised(tiny, rows, steps=120, template="t.jinja")
    with ollama_serving(run.export("ollama", check=False) / "model-f16.gguf") as call:
        message = ask(call, [{"role": "user", "content": "07?"}], tokens=60)["message"]
    assert (message["thinking"].strip(), message["content"]) == ("A charge.", "billing")


@needs("llama-server")
@pytest.mark.parametrize("dtype", ["f16", "q4_0"])
def test_llama_cpp_decodes_greedily_unless_told(dtype, tiny, sums):
    path = trained(tiny, sums).export("gguf", dtype=dtype, check=False)
    with llama_cpp_serving(path, 256) as call:

        def answer(**sampling):
            only_letters = "root ::= [a-z]+"  # since the server fails a reply that isn't UTF-8
            return call("/completion", prompt="Hi", n_predict=12, grammar=only_letters, **sampling)["content"]

        greedy = answer(temperature=0, repeat_penalty=1)
        assert {answer(seed=seed) for seed in range(3)} == {greedy}
        assert {answer(seed=seed, temperature=0.8) for seed in range(3)} != {greedy}


def test_a_merged_model_decodes_greedily_unless_told(sums):
    base = save_tiny("base")
    GenerationConfig(do_sample=True, temperature=0.7, top_p=0.9, repetition_penalty=1.5).save_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(trained(base, sums).export(dtype="f32", check=False))

    def answer(seed=0, **sampling):
        torch.manual_seed(seed)
        return tuple(model.generate(torch.tensor([[50, 60]]), max_new_tokens=12, **sampling)[0].tolist())

    greedy = answer(do_sample=False, repetition_penalty=1.0)
    assert {answer(seed) for seed in range(3)} == {greedy}
    assert {answer(seed, temperature=0.8) for seed in range(3)} != {greedy}
    model.save_pretrained("again")  # which refuses settings that contradict each other


SYSTEM_BEFORE_THE_LAST_QUESTION = (
    "{% for message in messages if message.role != 'system' %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'user' and messages[0].role == 'system' and loop.revindex <= 2 %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("turns", [1, 2])
def test_chats_that_a_modelfile_cannot_write_are_refused_without_ollama(turns, tiny, monkeypatch):
    Path("t.jinja").write_text(SYSTEM_BEFORE_THE_LAST_QUESTION)
    answer = {"role": "assistant", "content": "Yes."}
    rows = [{"messages": [{"role": "user", "content": f"{n}?"}, answer] * turns} for n in range(8)]
    run = trained(tiny, rows, template="t.jinja", system="Be brief.")
    monkeypatch.setenv("PATH", "")
    if turns == 1:
        assert run.export("ollama", check=False).is_dir()
    else:
        with pytest.raises(InputError, match=r"several turns.*Export to gguf"):
            run.export("ollama", check=False)


@pytest.mark.parametrize("to", ["merged", "gguf", "ollama"])
@pytest.mark.extended_except_first
def test_an_export_follows_an_edit_of_the_result(to, tiny, sums, capsys):
    run = trained(tiny, sums, system="Be exact.")
    run.export(to, check=False)
    source = run.result / "chat_template.jinja"
    source.write_text(source.read_text().replace("Be exact.", "Be brief."))
    run.export(to, check=False)
    assert "up to date" not in capsys.readouterr().out
    if to == "merged":
        assert "Be brief." in (run.path / "merged/chat_template.jinja").read_text()
    else:
        assert "Be brief." in field(run.path / to / "model-f16.gguf", "tokenizer.chat_template")
    run.export(to, check=False)
    assert "up to date" in capsys.readouterr().out


def test_an_export_by_an_earlier_release_is_made_again(tiny, sums, capsys):
    run = trained(tiny, sums)
    seal = run.export("ollama", check=False) / "ftnb-seal.json"
    notes = json.loads(seal.read_text())
    del notes["export"]["files"]
    seal.write_text(json.dumps(notes))
    capsys.readouterr()
    run.export("ollama", check=False)
    assert "Writing" in capsys.readouterr().out


def test_a_changed_export_is_not_up_to_date_and_its_edits_are_never_lost(tiny, sums):
    run = trained(tiny, sums)
    modelfile = run.export("ollama", check=False) / "Modelfile"
    edited = modelfile.read_text().replace("temperature 0", "temperature 1")
    modelfile.write_text(edited)
    with pytest.raises(InputError, match=r"has changed since it was exported: Modelfile.*--overwrite"):
        run.export("ollama", check=False)
    run.export("ollama", check=False, overwrite=True)
    assert "temperature 0" in modelfile.read_text()
    assert (run.path / "ollama.yours/Modelfile.edited").read_text() == edited

    weights = modelfile.with_name("model-f16.gguf")
    weights.write_bytes(weights.read_bytes()[:-8] + b"damaged!")
    with pytest.raises(InputError, match=r"model-f16\.gguf is not what was saved"):
        run.export("ollama", check=False)
