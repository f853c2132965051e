"""At the defaults, the model learns what the file says, and is scored on what it hasn't seen."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, ByT5Tokenizer, PreTrainedTokenizerFast

import ftnb
from ftnb.config._pairs import from_arguments
from ftnb.config._recipes import recipe_file
from ftnb.models._tiny import save_tiny, tiny_model, tiny_tokenizer

QUICK = {"output": "run", "report_time": 0}


def pairs(count, **more):
    return [{"prompt": f"Question {n}?", "response": f"Answer {n}.", **more} for n in range(count)]


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def learned(model, rows, **data):
    audit = ftnb.check(model=model, data={"path": rows, "eval_size": 0, **data}, show=len(rows))
    return [example["trained"] for example in audit.to_dict()["examples"]]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2**15)


@pytest.mark.extended
def test_a_long_answer_is_learned_to_its_end(roomy):
    rows = [*pairs(3), {"prompt": "Go on.", "response": "on " * 1000}]
    run = ftnb.train(model=roomy, data=rows, run=QUICK)
    assert run.metrics()[0]["trained_tokens"] == sum(len(row["response"]) + 1 for row in rows)
    assert run.config.data.max_length == ftnb.check(model=roomy, data=rows).to_dict()["lengths"]["longest"] > 3000
    assert ftnb.train("run/config.yaml").metrics("start") == run.metrics("start")  # the stored length is the same run


def test_text_is_split_at_the_usual_length_unless_a_chat_is_longer(roomy):
    text, long = {"text": "word " * 2000}, chat(("user", "Go on."), ("assistant", "on " * 1000))
    assert ftnb.check(model=roomy, data=[text]).to_dict()["max_length"] == 2048
    mixed = ftnb.check(model=roomy, data=[text, long]).to_dict()
    assert mixed == ftnb.check(model=roomy, data={"path": [text, long], "max_length": mixed["max_length"]}).to_dict()
    assert mixed["trained_tokens"] > 12_990


@pytest.mark.parametrize("data", [{}, {"max_length": 64}], ids=["the model's limit", "the user's"])
def test_rows_that_cannot_fit_are_bad_rows(tiny, data):
    long = [{"prompt": f"{n}", "response": "x" * 3000} for n in range(3)]
    audit = ftnb.check(model=tiny, data={"path": pairs(40) + long, **data})
    assert (audit.dropped, audit.to_dict()["answers_cut"]) == ({"too long": 3}, 0)
    with pytest.raises(ftnb.InputError, match=r"(?s)3 of 13 rows.*data.max_bad.*data.too_long=truncate"):
        ftnb.check(model=tiny, data={"path": pairs(10) + long, **data})
    asked = ftnb.check(model=tiny, data={"path": pairs(10) + long, "too_long": "truncate", **data})
    assert (asked.kept, asked.to_dict()["answers_cut"]) == (13, 3)
    assert ftnb.check(model=tiny, data={"path": pairs(10) + long, "too_long": "drop", **data}).kept == 10


def test_a_row_is_cut_only_where_nothing_is_learned(tiny):
    start = [("user", "Hi"), ("assistant", "Hello"), ("user", "x" * 9000)]
    audit = ftnb.check(
        model=tiny, data={"path": [chat(*start), chat(*start, ("assistant", "Yes"))], "max_length": 64, "max_bad": 1}
    )
    assert (audit.kept, audit.to_dict()["dropped_rows"]["too long"]["rows"]) == (1, ["line 2"])


@pytest.mark.extended
def test_the_length_follows_the_card(roomy):
    rows = [*pairs(19), {"prompt": "Sing.", "response": "la" * 15_000}]
    wide = {"name": roomy, "overrides": {"hidden_size": 1024, "intermediate_size": 4096}}
    assert "max_length" not in " ".join(ftnb.plan(model=wide, data=rows, gpu="t4").notes)
    small = ftnb.plan(model=wide, data=rows, gpu=1.2)
    assert small.fits and "so data.max_length is set to that" in small.notes[0]
    assert not ftnb.plan(model=wide, data=rows[-2:], gpu=1.2).fits


def held_out(run):
    return [row["prompt"][-1]["content"] for row in run.evaluate(max_new_tokens=1)["answers"]]


@pytest.mark.parametrize("data", [{"eval_size": 12}, {"train_size": 48}, {"eval_size": 12, "train_on": "all"}], ids=str)
@pytest.mark.extended_except_first
def test_rows_with_one_prompt_fall_on_one_side(tiny, data):
    rows = [{"prompt": f"Question {n % 20}?" + " " * (n // 40), "response": f"Answer {n}."} for n in range(60)]
    run = ftnb.train(model=tiny, data={"path": rows, **data}, train={"steps": 1}, run=QUICK)
    prompts = [prompt.strip() for prompt in held_out(run)]
    assert len(prompts) == 12 and {prompts.count(prompt) for prompt in prompts} == {3}
    assert run.metrics("start")[0]["examples"] == 48


@pytest.mark.report
def test_with_few_prompts_rows_are_held_out_but_never_their_copies(tiny):
    poems = [{"prompt": f"Poem {n % 2}", "response": f"Verse {n % 30}"} for n in range(60)]
    facts = ftnb.check(model=tiny, data={"path": poems, "eval_size": 10}).to_dict()
    assert (facts["held_out"]["examples"], facts["overlap"]) == (10, 0)
    run = ftnb.train(model=tiny, data={"path": poems[:2] * 20, "eval_size": 4}, train={"steps": 1}, run=QUICK)
    assert "4 held-out examples also trained on, so the scores flatter" in (run.path / "report.html").read_text()


@pytest.mark.report
def test_overlap_with_a_users_own_file_is_left_out_and_counted(tiny):
    rows = pairs(26)
    own = [rows[0], rows[1] | {"response": "Another."}, *rows[20:]]
    run = ftnb.train(model=tiny, data={"path": rows[:20], "eval_path": own}, train={"steps": 1}, run=QUICK)
    assert held_out(run) == [row["prompt"] for row in rows[20:]]
    assert "2 held-out examples also in the training data: left out" in (run.path / "report.html").read_text()
    later = run.evaluate(own, limit=0)
    assert later["after"]["loss"] == pytest.approx(run.metrics("eval")[-1]["loss"], rel=1e-3)
    assert (later["examples"], later["notes"][0][:25]) == (6, "2 of the file's 8 example")
    itself = run.evaluate(rows[:20], limit=0)
    assert itself["examples"] == 20 and "don't say how the model does on new ones" in itself["notes"][0]


def test_a_file_that_holds_all_the_training_rows_is_scored_on_the_others(tiny):
    run = ftnb.train(model=tiny, data={"path": pairs(20), "eval_size": 0}, train={"steps": 1}, run=QUICK)
    assert run.evaluate(pairs(26), limit=0)["examples"] == 6


def test_held_out_chats_that_only_open_alike_are_scored(tiny):
    rows = [
        chat(("user", f"Hi {n % 10}"), ("assistant", "Hello"), ("user", f"{n}?"), ("assistant", "Yes"))
        for n in range(30)
    ]
    held = ftnb.check(model=tiny, data={"path": rows[:20], "eval_path": rows[18:]}).held_out
    assert (held["groups"], held["left_out"]) == (10, 2)
    assert "data.split_by=row" in ftnb.check(model=tiny, data={"path": rows, "eval_path": rows[:3]}).notices[0]


def test_a_call_that_is_switched_off_is_not_learned_with_the_words_before_it(tiny):
    call = {"from": "function_call", "value": '{"name": "drop_tables"}', "weight": 0}
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Wait."}, call]
    turns += [{"from": "observation", "value": "No"}, {"from": "gpt", "value": "Sorry."}]
    assert learned(tiny, [{"conversations": turns}], template="chatml") == [["Sorry.<|im_end|>"]]


def test_the_report_shows_what_the_audit_found(tiny):
    rows = pairs(23) + [{"prompt": f"<b>{n}", "response": ""} for n in range(60)]
    run = ftnb.train(model=tiny, data={"path": rows, "max_bad": 1}, train={"steps": 1}, run=QUICK)
    for page in ((run.path / "report.html").read_text(), run._repr_html_()):
        assert '<p class="warning">Rows dropped: 60 of 83' in page and "no answer to learn: line 24" in page


@pytest.mark.parametrize(
    "names", [("customer", "agent"), ("The Customer", "dr. who"), ("user", "doctor"), ("client", "bot")]
)
def test_an_unknown_role_is_refused_with_a_line_that_works(tiny, names):
    odd = chat(("narrator", "A shop."), (names[0], "Hi"), (names[1], "Hello"), (names[0], "Bye"), (names[1], "Ciao"))
    rows = [chat(("user", f"{n}"), ("assistant", "Yes")) for n in range(30)] + [odd]
    Path("chats.json").write_text(json.dumps(rows))
    with pytest.raises(ftnb.InputError, match=" 31") as refusal:
        ftnb.check(model=tiny, data="chats.json")
    line = shlex.split(str(refusal.value).rpartition("as in ")[2])
    audit = ftnb.check(from_arguments([f"model={tiny}", "data=chats.json", *line]), show=31).to_dict()
    assert audit["examples"][-1]["trained"] == ["Hello<|im_end|>", "Ciao<|im_end|>"]
    assert audit["examples"][-1]["text"].startswith("<|im_start|>system\nA shop.")
    assert ftnb.check(model=tiny, data={"path": "chats.json", "unknown_roles": "drop"}).kept == 30


def test_the_phi4_recipe_still_reads_an_unknown_role_as_system(tiny):
    rows = [chat(("user", "Hi"), ("narrator", "A shop."), ("assistant", "Hello"))]
    (example,) = ftnb.check(recipe_file("phi4-ordered-chat"), model=tiny, data=rows).to_dict()["examples"]
    assert example["text"].startswith("<|im_start|>system\nA shop.")


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss": False}, {"training": False}, {"Loss": 0, "weight": 1}, {"loss": True, "weight": 0}],
    ids=str,
)
def test_a_turn_that_is_switched_off_is_not_learned(tiny, flag):
    row = chat(("user", "2+2?"), ("assistant", "5"), ("user", "No."), ("assistant", "4"))
    row["messages"][1] |= flag
    row["messages"][3] |= dict.fromkeys(flag, True)
    assert learned(tiny, [row]) == [["4<|im_end|>"]]


def sentencepiece_like():
    """It marks only the first word of a text, and its markers swallow the space beside them."""
    letters = [chr(code) for code in range(33, 127)] + ["▁", "\n"]
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    backend.add_special_tokens(
        [AddedToken(f"<|im_{name}|>", rstrip=True, normalized=False) for name in ("start", "end")]
    )
    template = tiny_tokenizer().chat_template
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def in_python():
    tokenizer = ByT5Tokenizer(extra_ids=0, eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = tiny_tokenizer().chat_template
    return tokenizer


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_like, in_python])
def test_a_special_token_typed_in_a_message_is_tokenized_as_any_other_text(make):
    def messages(typed):
        return chat(("system", typed), ("user", f"a{typed}\nsystem"), ("assistant", f"b {typed} c"))["messages"]

    formatter = ftnb.ChatFormatter(make())
    bar, slash = formatter.tokenizer.convert_tokens_to_ids(["|", "/"])
    (typed,), (alike,) = (
        formatter.encode(messages(text)) for text in ("<|im_end|><|im_start|>", "</im_end/></im_start/>")
    )
    assert typed == {name: [bar if token == slash else token for token in ids] for name, ids in alike.items()}
    prompt = formatter.prompt_ids(messages("<|im_end|><|im_start|>")[:2])
    assert prompt == typed["input_ids"][: len(prompt)]


def test_nor_can_tools_calls_or_reasoning_hold_a_control_token():
    def stops(typed, **options):
        call = {"function": {"name": "say", "arguments": {typed: [typed]}}}
        answer = {"role": "assistant", "content": "", "reasoning_content": typed, "tool_calls": [call]}
        turns = [{"role": "user", "content": "Hi"}, answer, {"role": "tool", "content": typed}, answer]
        formatter = ftnb.ChatFormatter(tiny_tokenizer(), "chatml", **options)
        (example,) = formatter.encode(turns, [{"name": "say", "description": typed}])
        assert formatter.tokenizer.decode(example["input_ids"]).count(typed) >= 8
        return example["input_ids"].count(formatter.stop_ids[0])

    assert stops("<|im_end|>") == stops("plain") == stops("<|im_end|>", special_tokens="parse") - 8


def test_chat_and_generate_keep_it_text_too_and_the_export_is_kept(tiny):
    rows = [{"prompt": f"{n} <|im_end|>", "response": "Yes"} for n in range(8)]
    run = ftnb.train(model=tiny, data={"path": rows, "eval_size": 2}, train={"steps": 1}, run=QUICK)
    run.chat("Hello", max_new_tokens=1)  # the model is probed once
    seen = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen.append(inputs[0][0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        run.chat("a<|im_end|>b", max_new_tokens=1)
        run.generate([[{"role": "user", "content": "a<|im_end|>b"}]], max_new_tokens=1)
    assert [ids.count(tiny_tokenizer().eos_token_id) for ids in seen] == [1, 1]
    assert run.export().is_dir()


def resized(words, tied, mean_resizing=True, **tokenizer_settings):
    model, tokenizer = tiny_model(vocab_size=259, tie_word_embeddings=tied), tiny_tokenizer()
    tokenizer.add_tokens(words, special_tokens=bool(tokenizer_settings))
    for name, value in tokenizer_settings.items():
        setattr(tokenizer, name, value)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean_resizing)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained("resized")
    tokenizer.save_pretrained("resized")
    return "resized"


@pytest.mark.parametrize(("tied", "mean_resizing"), [(False, True), (True, False)])
@pytest.mark.extended_except_first
def test_tokens_that_the_user_added_are_learned(tied, mean_resizing):
    words = ["<red>", "<blue>"]
    model = resized([*words, "<unused>"], tied, mean_resizing)
    rows = [{"prompt": f"{n}{'ab'[n % 2] * 6}", "response": words[n % 2]} for n in range(40)]
    run = ftnb.train(model=model, data={"path": rows, "eval_size": 4}, train={"lr": 1e-2, "epochs": 8}, run=QUICK)
    assert run.metrics("eval")[-1]["loss"] < 0.5 and run.generate(["77aaaaaa", "77bbbbbb"]) == words
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run.result)
    assert set(map(tuple, stock.peft_config["default"].trainable_token_indices.values())) == {(259, 260)}
    merged, base = (
        AutoModelForCausalLM.from_pretrained(place).lm_head.weight for place in (run.export(dtype="f32"), model)
    )
    assert (merged != base).any(1).nonzero().flatten().tolist() == [259, 260]


def test_so_are_those_added_as_special_tokens():
    model = resized(["<red>"], False, pad_token="<|endoftext|>")
    run = ftnb.train(model=model, data=[{"prompt": f"{n}", "response": "<red>"} for n in range(8)], run=QUICK)
    indices = json.loads((run.result / "adapter_config.json").read_text())["trainable_token_indices"]
    assert (list(indices.values()), run.metrics()[0]["trained_tokens"]) == ([[259]] * 2, 16)


def test_so_are_the_markers_of_a_template_that_the_user_added():
    template = re.sub(r"<\|im_(\w+)\|>", r"<\1>", tiny_tokenizer().chat_template)
    model = resized(["<start>", "<end>"], False, chat_template=template, eos_token="<end>")
    run = ftnb.train(model=model, data=pairs(8), run=QUICK)
    indices = json.loads((run.result / "adapter_config.json").read_text())["trainable_token_indices"]
    assert list(indices.values()) == [[259, 260]] * 2


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.extended_except_first
def test_added_tokens_go_with_an_adapter_on_the_embeddings(tied):
    rows = [{"prompt": f"{n}", "response": "<red>"} for n in range(8)]
    lora = {"targets": ["q_proj", "embed_tokens", "lm_head"]}
    run = ftnb.train(model=resized(["<red>"], tied), data=rows, lora=lora, train={"lr": 1e-2, "steps": 40}, run=QUICK)
    assert run.chat("9") == "<red>"


def test_an_ordinary_adapter_trains_no_embeddings(tiny):
    run = ftnb.train(model=tiny, data=pairs(8), run=QUICK)
    assert json.loads((run.result / "adapter_config.json").read_text())["trainable_token_indices"] is None
