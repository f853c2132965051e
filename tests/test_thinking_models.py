"""Each thinking family, with its real template, from a file through the report to `predict`."""

import csv
import io
import json
import random
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.rewards import think_format_reward

import ftnb
from ftnb.cli._chat import chat
from ftnb.data.chat._replies import Reply, ReplyParser
from ftnb.evaluation._compare import stream_answers
from ftnb.generation._answers import Completion
from ftnb.inference._answerer import Question
from ftnb.inference._local import RunModel
from ftnb.models._tiny import tiny_model, tiny_tokenizer
from ftnb.run._folder import RunFolder
from ftnb.run._sealed import read_seal
from ftnb.run_data._learned import RunLearned
from ftnb.training._policy import ModelPolicy

HARMONY = ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"]
GEMMA = ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|think|>"]
SPECIAL_TOKENS = {
    "qwen3_5_think": [],
    "qwen3_5_nothink": [],
    "gptoss": HARMONY,
    "gemma4_v5": GEMMA,
    "gemma4_v10": GEMMA,
}
TEAMS = {"refund": "billing", "broken": "repairs"}
THOUGHTS = {
    "qwen3_5_think": "Hm.\n</think>\n\n{}<|im_end|>",
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
    "gemma4_v5": "<|channel>thought\nHm.\n<channel|>{}<turn|>",
}


def save_model(template, folder):
    special = SPECIAL_TOKENS[template]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(special or ["<think>", "</think>"], special_tokens=bool(special))
    if special:
        tokenizer.eos_token = special[0]
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    tiny_model(vocab_size=288, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def label_shares(run, *prompts):
    """The share of the probability that each one's label has, before it is calibrated."""
    model = RunModel(RunFolder(run.path), RunLearned(RunFolder(run.path)))
    requests = model.prepare_all([Question(prompt) for prompt in prompts])
    return [response.share for response in model.choose(requests, TEAMS.values())]


def write_tickets(path, count, reasons):
    draw = random.Random(0)
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["question", "answer", "reasoning"][: 2 + reasons])
        for number in range(count):
            word = list(TEAMS)[number % 2]
            thought = f"{''.join(draw.choices('xyz', k=4))} {word}."
            writer.writerow([f"{number:03} {word}", TEAMS[word], thought][: 2 + reasons])
    return str(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def train(template, reasons):
        if (template, reasons) not in runs:
            home = tmp_path_factory.mktemp(template)
            runs[template, reasons] = ftnb.train(
                model={"name": save_model(template, home / "base"), "precision": "fp32"},
                method="full",
                data={"path": write_tickets(home / "rows.csv", 120, reasons), "eval_size": 16, "cache_dir": home},
                train={"steps": 120, "lr": 4e-3},
                run={"output": home / "run", "report_time": "5m"},
            )
        return runs[template, reasons]

    return train


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("template", SPECIAL_TOKENS)
@pytest.mark.extended_except("qwen3_5_think")
def test_labels_are_learned_scored_and_predicted_bare(trained, template, reasons):
    run = trained(template, reasons)
    assert "No better than word counts: accuracy is 100% on 16 held-out rows" in (run.path / "report.html").read_text()
    report = json.loads((run.path / "report.json").read_text())
    assert (
        {row["after"] for row in report["answers"]} == {row["wanted"] for row in report["answers"]} == {*TEAMS.values()}
    )
    assert all(("after_reasoning" in row) == reasons for row in report["answers"])
    assert report["suspects"]["rows"] == [] and 'class="warning"' not in (run.path / "report.html").read_text()
    table = run.predict([{"question": "500 refund"}, {"question": "501 broken"}])
    assert list(table.prediction) == ["billing", "repairs"]
    assert min(label_shares(run, "500 refund", "501 broken")) > 0.9
    assert run.chat("500 refund") == "billing"
    assert run.chat("500 refund", keep_reasoning=True).endswith("refund.\n</think>\n\nbilling") == reasons


@pytest.mark.extended
def test_answers_with_another_models_marks_are_scored_and_predicted_bare(monkeypatch, capsys):
    with Path(write_tickets("rows.csv", 120, True)).open() as file:
        rows = [
            {"question": row["question"], "answer": f"<think>{row['reasoning']}</think>{row['answer']}"}
            for row in csv.DictReader(file)
        ]
    run = ftnb.train(
        model={"name": save_model("gptoss", "base"), "precision": "fp32"},
        method="full",
        data={"path": rows, "eval_size": 16},
        train={"steps": 120, "lr": 4e-3},
        run={"report_time": 0},
    )
    assert run.evaluate()["verdict"].startswith("No better than word counts: accuracy is 100%")
    assert run.predict([{"question": "500 refund"}]).prediction[0] == "billing"
    capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", io.StringIO("500 refund\n"))
    chat(run.path)
    assert capsys.readouterr().out == "billing\n"


@pytest.mark.parametrize("answer", [{"response": "Yes", "reasoning": "Hm."}, {"response": "<think>Hm.</think>Yes"}])
def test_reasoning_is_not_trained_behind_a_prompt_that_switches_it_off(answer):
    model = save_model("qwen3_5_think", "base")
    off = {"template_options": {"enable_thinking": False}}
    with pytest.raises(ftnb.InputError, match="has reasoning, but enable_thinking is false"):
        ftnb.check(model=model, data={"path": [{"prompt": "Well?"} | answer]} | off)
    rows = [{"prompt": "Well?", "response": "<think>\n\n</think>\n\nYes"}]
    assert ftnb.check(model=model, data={"path": rows} | off).kept == 1


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "gemma4_v10"])
@pytest.mark.extended
def test_a_labels_share_is_that_after_the_reasoning_in_stock_transformers(trained, template):
    run = trained(template, True)
    model = AutoModelForCausalLM.from_pretrained(run.result, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(run.result)
    question = [{"role": "user", "content": "500 broken"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0].tolist()
    assert tokenizer.decode(written[:-1]).endswith("repairs")
    context = written[: -len("repairs") - 1]
    totals = []
    for label in TEAMS.values():
        ids = torch.tensor([context + tokenizer.encode(label) + written[-1:]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(context), -100)
        totals.append(-model(input_ids=ids, labels=labels).loss * (labels != -100).sum())
    (share,) = label_shares(run, "500 broken")
    assert share == pytest.approx(torch.stack(totals).softmax(0)[1].item(), abs=2e-4)


@pytest.mark.parametrize("template", THOUGHTS)
@pytest.mark.extended_except("qwen3_5_think")
def test_chat_and_the_panel_keep_reasoning_apart(trained, template, monkeypatch, capsys):
    run = trained(template, True)
    capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", io.StringIO("500 refund\n"))
    chat(run.path)
    printed = capsys.readouterr()
    assert printed.out == "billing\n" and "refund." in printed.err
    pages = []
    stream_answers(RunFolder(run.path), "500 refund", [], 60, pages.append)
    tuned = pages[-1].partition("After training")[2]
    assert "refund.</div>billing<" in tuned and "&lt;" not in tuned


def test_reasoning_that_is_cut_off_is_never_taken_for_the_answer(trained, capsys):
    run = trained("qwen3_5_think", True)
    assert run.chat("500 refund", max_new_tokens=3) == ""
    assert run.predict([{"question": "500 refund"}], max_new_tokens=3).prediction[0] in TEAMS.values()
    assert "reasoning hadn't ended" in capsys.readouterr().out


@pytest.mark.parametrize(("template", "reasons"), [("gptoss", False), ("qwen3_5_think", True)])
@pytest.mark.extended_except("qwen3_5_think")
def test_a_run_that_stored_its_answers_with_their_marks_is_read_bare(trained, template, reasons):
    folder = RunFolder(shutil.copytree(trained(template, reasons).path, "run"))
    kept = folder.path / "ftnb-data"
    contents = {path.name: path.read_text() for path in kept.glob("*.json*")}
    stored = json.loads(contents["labels.json"])
    del stored["reasoning_tokens"]
    mark = "xyzx refund.\n</think>\n\n" if reasons else "<|channel|>final<|message|>"
    stored["labels"] = {} if reasons else {mark + label: ids for label, ids in stored["labels"].items()}
    contents["labels.json"] = json.dumps(stored)
    contents["prompts.jsonl"] = contents["prompts.jsonl"].replace('"wanted": "', '"wanted": ' + json.dumps(mark)[:-1])
    seen = (kept / "seen.npy").read_bytes()
    notes = {key: value for key, value in read_seal(kept).items() if key in ("data", "split_key", "rows", "sources")}

    def write(draft):
        (draft / "seen.npy").write_bytes(seen)
        for name in ("labels.json", "prompts.jsonl", "held-out.jsonl", "trained.jsonl", "earlier.jsonl", "audit.json"):
            (draft / name).write_text(contents[name])

    folder.publish("ftnb-data", write, **notes)
    run = ftnb.Run("run")
    assert run.predict([{"question": "500 refund"}]).prediction[0] == "billing"
    assert run.evaluate()["verdict"].startswith("No better than word counts: accuracy is 100%")


@pytest.mark.extended
def test_a_run_that_is_asked_to_think_is_extended_and_exported_that_way(trained):
    first = trained("qwen3_5_nothink", True)
    shutil.copytree(first.path, "run")
    run = ftnb.train(first.config, train={"steps": 122}, run={"output": "run", "report_time": 0})
    assert [event["step"] for event in run.metrics("start")] == [0, 120]
    tokenizer = AutoTokenizer.from_pretrained(run.export(dtype="f32"))
    question = [{"role": "user", "content": "Hi"}]
    for options, ending in (({}, "assistant\n<think>\n"), ({"enable_thinking": False}, "</think>\n\n")):
        assert tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False, **options).endswith(
            ending
        )


@pytest.mark.extended
def test_an_export_is_checked_on_the_answers_after_the_reasoning(trained, capsys):
    trained("gptoss", True).export(out="merged", dtype="f32")
    assert "exact match 16 of 16, where the trained model has 16" in capsys.readouterr().out


def test_a_row_is_asked_with_its_own_template_options():
    def rows(numbers):
        options = [{"enable_thinking": number % 2 == 0} for number in numbers]
        return [
            {"prompt": f"{n}?", "response": "Yes", "chat_template_kwargs": given}
            for n, given in zip(numbers, options, strict=True)
        ]

    data = {"path": rows(range(8)), "eval_path": rows([8, 9])}
    run = ftnb.train(model=save_model("qwen3_5_think", "base"), data=data, train={"steps": 1}, run={"report_time": 0})
    thinking, direct = run.evaluate(max_new_tokens=4)["answers"]
    assert (thinking["after"], bool(direct["after"])) == ("", True)
    assert run.generate(rows([8, 9]), max_new_tokens=4) == ["", direct["after"]]


def grpo(template, said, rewards, monkeypatch, form="text", steps=1):
    """Trains on answers that are always `said`."""
    model = save_model(template, "base")
    ids = AutoTokenizer.from_pretrained(model).encode(said)
    answer = Completion(ids, "stop" if said.endswith(">") else "length", log_probs=[0.0] * len(ids))
    monkeypatch.setattr(
        ModelPolicy, "sample", lambda _, prompts, sampling, seed: [[answer] * sampling.answers] * len(prompts)
    )
    questions = [f"{number} refund" for number in range(16)]
    if form == "messages":
        questions = [[{"role": "user", "content": question}] for question in questions]
    return ftnb.train(
        objective="grpo",
        model=model,
        data={"path": [{"prompt": question, "answer": "billing"} for question in questions], "eval_size": 0},
        preference={"rewards": rewards, "generations": 2, "max_new_tokens": 80},
        train={"steps": steps, "batch_size": 16},
        run={"output": "run", "report_time": 0},
    )


@pytest.mark.parametrize("template", THOUGHTS)
@pytest.mark.parametrize(("answer", "reward"), [("billing", 1), ("repairs", 0)])
def test_rewards_judge_the_answer(template, answer, reward, monkeypatch):
    def is_billing(completion_answers):
        return [text == "billing" for text in completion_answers]

    (step,) = grpo(template, THOUGHTS[template].format(answer), ["exact_match", is_billing], monkeypatch).metrics()
    assert (step["reward_exact_match"], step["reward_is_billing"]) == (reward, reward)


@pytest.mark.parametrize("template", ["gptoss", "gemma4_v5"])
def test_a_built_in_reward_judges_the_answer_in_trls_trainer_too(template):
    rows = [{"prompt": f"{number} refund", "answer": "billing"} for number in range(16)]
    trainer = ftnb.trl_trainer(
        objective="grpo", model=save_model(template, "base"), data=rows, preference={"rewards": "exact_match"}
    )
    answers = [trainer.processing_class.encode(THOUGHTS[template].format(team)) for team in ("billing", "repairs")]
    assert trainer.reward_funcs[0](group=[0, 0], completion_ids=answers) == [1, 0]


def test_a_format_reward_sees_the_mark_that_the_template_wrote(monkeypatch):
    said = THOUGHTS["qwen3_5_think"].format("billing")
    assert grpo("qwen3_5_think", said, [think_format_reward], monkeypatch, "messages").metrics()[0]["reward"] == 1


def test_unfinished_reasoning_earns_nothing_and_the_notice_names_the_limit(monkeypatch):
    run = grpo("qwen3_5_think", "billing", ["exact_match"], monkeypatch)
    assert run.metrics()[0]["reward"] == 0
    (notice,) = (event["text"] for event in run.metrics("notice") if "same reward" in event["text"])
    assert "preference.max_new_tokens" in notice and "partial credit" not in notice


def test_a_reward_that_is_never_earned_is_named(monkeypatch):
    def never(completions):
        return [0] * len(completions)

    def alternating(completions):
        return [index % 2 for index in range(len(completions))]

    run = grpo("gptoss", THOUGHTS["gptoss"].format("billing"), [never, alternating], monkeypatch)
    (notice,) = (event["text"] for event in run.metrics("notice") if "The reward" in event["text"])
    assert "never has given every answer 0" in notice


def test_a_run_whose_rewards_were_misread_says_how_to_go_on(monkeypatch):
    said = THOUGHTS["gemma4_v5"].format("billing")
    with monkeypatch.context() as patch:
        patch.setattr(ReplyParser, "parse_text", lambda parser, text: Reply("", text))
        assert grpo("gemma4_v5", said, ["exact_match"], monkeypatch).metrics()[0]["reward"] == 0
    with pytest.raises(ftnb.InputError, match=r"wrong scores.*preference\.start_from"):
        grpo("gemma4_v5", said, ["exact_match"], monkeypatch, steps=2)
