"""GGUF files in the real llama.cpp, and Modelfiles in the real Ollama, against stock transformers."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ftnb
from ftnb import InputError
from ftnb.export.check._engines import CheckPrompts
from ftnb.export.check._llama_cpp import in_llama_cpp
from ftnb.export.check._ollama import in_ollama, ollama_serving
from ftnb.export.gguf import _architectures
from ftnb.export.ollama._modelfile import modelfile
from ftnb.inference._prompts import EvalPrompt
from ftnb.models._tiny import save_tiny, tiny_model, tiny_tokenizer


def needs(program):
    return pytest.mark.needs(program)


TEXTS = [
    "What's 12345 + 6789? I'LL say it's 19134, they've said.",
    "Two  spaces,\ttabs\n\n1. a list\n  2. of paths: a/b/c.py\n/x",
    "camelCaseWords and HTTPServer, naïve café, 你好, 🙂!",
]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
CHATS.append([{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], TEXTS, strict=True)])

# The published tokenizers' own patterns.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN = LLAMA3.replace("{1,3}", "")
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GPT4O = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def wrapped(backend, chat, specials, adds_bos, rstrip=False):
    """`specials` begin with the beginning and the end token."""
    backend.add_special_tokens(
        [
            AddedToken(token, rstrip=rstrip and token not in ("<s>", "<unk>", "<|endoftext|>"), normalized=False)
            for token in specials
        ]
    )
    if adds_bos:
        bos = [(specials[0], backend.token_to_id(specials[0]))]
        backend.post_processor = processors.TemplateProcessing(single=f"{specials[0]} $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=specials[0], eos_token=specials[1], chat_template=template(chat)
    )


def byte_level(pattern, chat, specials, adds_bos=False, whole_words=False):
    backend = Tokenizer(models.BPE(ignore_merges=whole_words))
    # Merges learned across word boundaries, so that splitting in the wrong places gives other ids.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[at : at + 4] for text in TEXTS for at in range(len(text))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        pieces, trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
    )
    split = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else pre_tokenizers.Digits(True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.decoder = decoders.ByteLevel()
    return wrapped(backend, chat, specials, adds_bos)


def sentencepiece(chat, specials, scheme, adds_bos=True, rstrip=False):
    train_step = Tokenizer(models.BPE())
    train_step.pre_tokenizer = pre_tokenizers.Metaspace()
    train_step.train_from_iterator([TEXTS[0], TEXTS[2][:30]], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learned = json.loads(train_step.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids = {piece: index for index, piece in enumerate(pieces)}
    # As transformers converts a SentencePiece model: every way to make a piece, in the order of the pieces.
    merges = [(p[:at], p[at:]) for p in learned["vocab"] for at in range(1, len(p)) if p[:at] in ids and p[at:] in ids]
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return wrapped(backend, chat, [*specials, "<unk>"], adds_bos, rstrip)


CHATML = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
HEADERS = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
INST = ["<s>", "</s>", "[INST]", "[/INST]"]
PHI = ["<s>", "<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "</s>"]
SCALED = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 5e4}
LLAMA31 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 1024,
}
LONGROPE |= {"short_factor": [1, 1.5, 2, 2.5, 3, 3.5], "long_factor": [2.0, 4, 6, 8, 10, 12]}
FAMILIES = {
    "llama 3.2": (
        "llama",
        "llama-bpe",
        {"rope_parameters": LLAMA31, "tie_word_embeddings": True},
        lambda: byte_level(LLAMA3, "llama3_2", HEADERS, adds_bos=True, whole_words=True),
    ),
    "smollm": (
        "llama",
        "smollm",
        {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        lambda: byte_level(None, "smollm2", CHATML),
    ),
    "mistral": ("mistral", "default", {"sliding_window": None}, lambda: sentencepiece("mistral", INST, "first")),
    "mistral nemo": (
        "mistral",
        "tekken",
        {"head_dim": 32, "sliding_window": None},
        lambda: byte_level(TEKKEN, "mistral", INST, adds_bos=True, whole_words=True),
    ),
    "qwen2 yarn": (
        "qwen2",
        "qwen2",
        {"rope_parameters": SCALED | {"rope_type": "yarn"}},
        lambda: byte_level(QWEN, "qwen2_5", CHATML),
    ),
    "qwen3": (
        "qwen3",
        "qwen2",
        {"head_dim": 32, "tie_word_embeddings": True},
        lambda: byte_level(QWEN, "qwen3", CHATML),
    ),
    "phi-3": ("phi3", "default", {}, lambda: sentencepiece("phi3", PHI, "always", adds_bos=False, rstrip=True)),
    "phi-4": ("phi3", "dbrx", {}, lambda: byte_level(LLAMA3, "phi4", [*CHATML, "<|im_sep|>"])),
    "phi-4 mini": (
        "phi3",
        "gpt-4o",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024},
        lambda: byte_level(GPT4O, "phi4_mini", PHI),
    ),
}


def trained(model, sums, **data):
    settings = {"train": {"steps": 2, "lr": 1e-3, "warmup": 0}, "run": {"output": "run", "report_time": 0}}
    return ftnb.train(
        model={"name": model, "precision": "fp32"}, data={"path": sums, "eval_size": 3, **data}, **settings
    )


def family_run(family, sums):
    kind, _, settings, make_tokenizer = FAMILIES[family]
    tokenizer = make_tokenizer()
    model = tiny_model(kind, vocab_size=512, eos_token_id=tokenizer.eos_token_id, **settings)
    with torch.no_grad():  # norms start at 1 and biases at 0, which would hide a mix-up among them
        for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)), alpha=0.2)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return trained("base", sums)


def field(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def stock_cases(folder, chats=CHATS):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [
        EvalPrompt("", chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        for chat in chats
    ]


@needs("llama-server")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_ids_and_greedy_tokens_of_transformers(family, sums):
    run = family_run(family, sums)
    path, folder = run.export("gguf", check=False), run.export("merged", dtype="f32", check=False)
    assert field(path, "tokenizer.ggml.pre") == FAMILIES[family][1]
    model, cases, ties = AutoModelForCausalLM.from_pretrained(folder), stock_cases(folder), 0
    for case, heard in zip(cases, in_llama_cpp(path, CheckPrompts(cases, max_new_tokens=12)), strict=True):
        assert heard.prompt == case.ids
        said = heard.reply.ids
        assert len(said) == 12 or heard.reply.end == "stop"
        with torch.no_grad():
            logits = model(torch.tensor([case.ids + said])).logits[0, -len(said) - 1 : -1]
        gaps = logits.amax(-1) - logits[range(len(said)), said]
        assert gaps.max() < 0.01  # the greedy token, unless two tie within F16's rounding
        ties += int((gaps > 0).sum())
    assert ties <= 1


@needs("llama-quantize")
@pytest.mark.parametrize("dtype", ["q8_0", "bf16", "f32", "Q4_K_M", "q4_0"])
def test_each_type_runs_and_is_checked(dtype, sums, capsys):
    path = trained(save_tiny("base", hidden_size=256, intermediate_size=256, initializer_range=0.04), sums).export(
        "gguf", "m.gguf", dtype=dtype
    )
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (kinds["blk.0.ffn_up.weight"], kinds["output_norm.weight"]) == (dtype.upper().removesuffix("_M"), "F32")
    assert "Checked in llama.cpp on 3 held-out rows: the same token ids for 3 of 3" in capsys.readouterr().out
    assert not list(Path().glob(".ftnb*"))


@needs("llama-server")
@pytest.mark.parametrize("name", ["alpaca", "plain"])
def test_ftnbs_own_templates_and_a_system_prompt_reach_llama_cpp(name, tiny, sums):
    run = trained(tiny, sums, template=name, system='Say "é" \\n {{ 7*7 }}\n{% raw %}')
    cases = stock_cases(run.result)
    heard = in_llama_cpp(run.export("gguf", check=False), CheckPrompts(cases, max_new_tokens=1))
    assert [one.prompt for one in heard] == [case.ids for case in cases]


@needs("llama-server")
def test_a_model_that_calls_tools_is_checked_on_its_own_text_and_kept(tiny, capsys):
    tools = [
        {"name": "add", "parameters": {"properties": {"n": {"type": "integer", "minimum": 1.0}}, "type": "object"}}
    ]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"n": 1}}]}
    rows = [{"messages": [{"role": "user", "content": f"{n}?"}, call], "tools": tools} for n in range(8)]
    trained(tiny, rows, template="chatml").export("gguf")
    assert "the same token ids for 5 of 5" in capsys.readouterr().out


@needs("llama-server")
def test_a_file_that_talks_nonsense_is_not_kept(sums, monkeypatch):
    run = trained(save_tiny("base", initializer_range=0.3), sums)
    monkeypatch.setattr(_architectures, "_interleaved", lambda rows, heads: rows)
    with pytest.raises(InputError, match="doesn't answer as the trained model does"):
        run.export("gguf", "out/m.gguf")
    assert not list(Path("out").iterdir())


def test_without_llama_cpp_it_says_that_it_could_not_check(tiny, sums, monkeypatch, capsys):
    run = trained(tiny, sums)
    monkeypatch.setenv("PATH", "")
    folder = run.export("ollama", dtype="q8_0")
    said = capsys.readouterr().out
    assert "Not checked in llama.cpp: llama-server isn't on the PATH" in said and "Not checked in Ollama" in said
    assert (folder / "Modelfile").read_text().startswith("FROM ./model-q8_0.gguf\nTEMPLATE")
    assert field(folder / "model-q8_0.gguf", "tokenizer.ggml.eos_token_id") == 2
    assert "<|im_start|>" in field(folder / "model-q8_0.gguf", "tokenizer.chat_template")
    with pytest.raises(InputError, match="llama-quantize"):
        run.export("gguf", dtype="q3_k_m")
    assert field(run.export("gguf", dtype="q4_k_m"), "general.file_type") == gguf.LlamaFileType.MOSTLY_Q4_K_M


def test_a_tied_head_is_left_out_and_added_tokens_are_in(sums):
    base = save_tiny("base", vocab_size=259, tie_word_embeddings=True)
    Path("t.jinja").write_text(tiny_tokenizer().chat_template.replace("<|im_start|>", "<|turn|>"))
    path = trained(base, sums, template="t.jinja").export("gguf", check=False)
    shapes = {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(path).tensors}
    assert "output.weight" not in shapes and shapes["token_embd.weight"] == [64, 260]
    assert field(path, "tokenizer.ggml.tokens")[259] == "<|turn|>"


@pytest.mark.parametrize(
    ("kind", "settings", "why"),
    [
        ("gpt2", {}, "it is a gpt2 model"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
    ],
)
@pytest.mark.extended_except_first
def test_other_models_are_refused_and_the_plan_says_so_first(kind, settings, why, sums):
    plan = ftnb.plan(model=save_tiny("base", kind, **settings))
    assert why in plan.export_refusals["gguf"] and f"NOT gguf or ollama: {plan.export_refusals['gguf']}" in repr(plan)
    run = trained("base", sums)
    with pytest.raises(InputError, match=f"{why}.*convert_hf_to_gguf.py"):
        run.export("gguf", "out/m.gguf")
    assert not list(Path("out").iterdir())


def test_other_models_go_to_llama_cpps_converter(sums, monkeypatch):
    run, script = trained(save_tiny("base", "gpt2"), sums), Path("llama.cpp/convert_hf_to_gguf.py")
    script.parent.mkdir()
    monkeypatch.setenv("PATH", f"{script.parent.absolute()}{os.pathsep}{os.environ['PATH']}")
    script.write_text("import sys\nsys.exit('ERROR: this architecture is not supported')")
    with pytest.raises(InputError, match=r"convert_hf_to_gguf\.py failed: ERROR: this architecture"):
        run.export("gguf")
    listing = "*os.listdir(sys.argv[1]), *sys.argv[4:], open(sys.argv[-1]).read()"
    script.write_text(f"import os, sys\nprint({listing}, file=open(sys.argv[3], 'w'))")
    path = run.export("gguf", dtype="q8_0", check=False)
    assert {"config.json", "model.safetensors", "tokenizer.json", "--outtype", "q8_0"} <= set(path.read_text().split())
    assert "--metadata" in path.read_text() and '"general.sampling.temp": 0.0' in path.read_text()
    assert not (path.parent / "merged").exists()


@pytest.mark.parametrize(
    ("name", "exact"), [("llama3_1", True), ("qwen2_5", True), ("qwen3", True), ("phi4", True), ("mistral_v3", False)]
)
def test_a_modelfile_says_when_its_template_is_not_exact(name, exact):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template(name), "<|endoftext|>"
    assert any("exact for" in caveat for caveat in modelfile("m.gguf", tokenizer, [2], adds_bos=False)[1]) != exact


@needs("ollama")
@pytest.mark.parametrize("family", ["llama 3.2", "qwen2 yarn", "phi-3"])
def test_ollama_writes_prompts_as_training_did(family, sums):
    kind = 'Be """brief""" {{ .Prompt }} \\n\nSYSTEM x'
    family_run(family, sums)
    shutil.rmtree("run")
    run = trained("base", sums, system=kind)
    path, chats = (
        run.export("ollama", check=False) / "model-f16.gguf",
        [*CHATS, [{"role": "system", "content": "Be kind."}, *CHATS[-1]]],
    )
    cases = stock_cases(run.result, chats)
    assert [heard.prompt for heard in in_ollama(path, CheckPrompts(cases, 1))] == [len(case.ids) for case in cases]


@needs("ollama")
def test_an_ollama_export_is_checked_in_ollama(tiny, sums, capsys):
    trained(tiny, sums).export("ollama")
    assert "Checked in Ollama on 3 held-out rows: the same token count for 3 of 3" in capsys.readouterr().out


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": parameters}}


WEATHER = {"city": {"type": "string", "description": "Where"}, "unit": {"type": "string", "enum": ["C", "F"]}}
TOOLS = [tool("weather", **WEATHER), tool("time", **WEATHER)]
CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo", "unit": "C"}},
}
ASKED = [{"role": "user", "content": "Cold?"}]
CALLED = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}]


@needs("ollama")
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_ollama_writes_tools_calls_and_results_as_training_did(name, tiny, sums):
    Path("t.jinja").write_text(template(name))
    run = trained(tiny, sums, template="t.jinja")
    path, tokenizer = run.export("ollama", check=False) / "model-f16.gguf", AutoTokenizer.from_pretrained(run.result)
    answered = [*CALLED, {"role": "tool", "content": "3"}]
    twice = [
        *ASKED,
        CALLED[1] | {"tool_calls": [CALL, CALL]},
        *answered[2:] * 2,
        {"role": "assistant", "content": "Yes."},
        *ASKED,
    ]
    with ollama_serving(path) as call:
        for chat in (ASKED, [{"role": "system", "content": "Be kind."}, *answered], twice):
            written = call(
                "/api/chat", model="check", messages=chat, tools=TOOLS, stream=False, _debug_render_only=True
            )
            expected = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
            assert written["_debug_info"]["rendered_template"] == expected


@needs("ollama")
@needs("llama-server")
def test_a_model_trained_to_call_tools_calls_them_in_both(tiny, capsys):
    tools = [tool("weather", city={"type": "string"})]
    call = CALLED[1] | {"tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    rows = [{"messages": [{"role": "user", "content": f"{n:02}?"}, call], "tools": tools} for n in range(12)]
    run = ftnb.train(
        method="full",
        model={"name": tiny, "precision": "fp32"},
        data={"path": rows, "eval_size": 2, "template": "chatml"},
        train={"steps": 120, "batch_size": 1, "lr": 5e-3},
        run={"output": "run", "report_time": 0},
    )
    run.export("ollama")
    checked = [line for line in capsys.readouterr().out.splitlines() if "Checked in" in line]
    assert len(checked) == 2 and all("the same tool calls for 2 of 2" in line for line in checked)
    cases = [EvalPrompt("", [{"role": "user", "content": "99?"}], [0] * 400, tools=tools)]
    for engine in (in_llama_cpp, in_ollama):
        (heard,) = engine(run.path / "ollama/model-f16.gguf", CheckPrompts(cases, 96))
        assert heard.calls == [("weather", {"city": "Oslo"})]
