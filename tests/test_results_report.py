"""The report, evaluating and generating, on one tiny run that has learned its answers."""

import io
import json
import math
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import ftnb
from ftnb import InputError
from ftnb.cli._chat import chat
from ftnb.cli._main import _app
from ftnb.evaluation._findings import run_evaluation
from ftnb.generation._decoder import Decoder
from ftnb.generation._generator import Generator
from ftnb.inference import _saved
from ftnb.launch import _finish
from ftnb.run._folder import RunFolder

HOSTILE = '<script>document.title="ran"</script><img src=x onerror="document.title=1"> {{ 7*7 }} $5 & \x1b[31m'
TOKEN = "hf_" + "x" * 30
ROWS = [{"prompt": f"Knock {n}", "response": "Who's there?"} for n in range(40)]
HELD_OUT = [{"prompt": f"Knock {n}", "response": "Who's there?"} for n in (41, 42, 43)]
HELD_OUT.append({"id": "<b>odd</b>", "prompt": f"{HOSTILE} {TOKEN}", "response": "</td></table><h1>no</h1>"})


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, tiny):
    home = tmp_path_factory.mktemp("knock")
    data = {"path": write(home / "train.jsonl", ROWS), "eval_path": write(home / "held.jsonl", HELD_OUT)}
    settings = {"model": {"name": tiny, "precision": "fp32"}, "data": data | {"cache_dir": home / "cache"}}
    settings |= {"method": "full", "train": {"lr": 1e-2, "epochs": 6}}
    ftnb.train(**settings, run={"output": home / "run", "report_time": "5m"})
    return settings | {"run": {"output": home / "run"}}


@pytest.fixture
def run(settings):
    return ftnb.Run(shutil.copytree(settings["run"]["output"], "run"))


def again(settings, **run):
    return ftnb.train(**settings | {"run": {"output": "run", "report_time": "5m", **run}})


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_compares_before_and_after(run):
    found, page = run_evaluation(RunFolder(run.path), finished=True), Page((run.path / "report.html").read_text())
    first, *_, last = run.metrics("eval")
    assert (found["before"]["loss"], found["after"]["perplexity"]) == (first["loss"], math.exp(last["loss"]))
    assert (found["before"]["exact_match"], found["after"]["exact_match"]) == (0, 0.75)
    assert [row["after"] for row in found["answers"][:3]] == ["Who's there?"] * 3
    for shown in ("Perplexity", "Token accuracy", "Stops by itself", "0 of 4 (0%)", "3 of 4 (75%)", "didn't stop"):
        assert shown in page.text


def test_users_text_stays_text_and_the_page_stands_alone(run):
    for html in ((run.path / "report.html").read_text(), run._repr_html_()):
        page = Page(html)
        assert HOSTILE.replace("\x1b", "\\x1b") in page.text and "<h1>no</h1>" in page.text
        assert [tag for tag, _ in page.tags if tag in ("script", "h1", "link", "a")] == ["h1"]
        assert [attributes["src"][:15] for _, attributes in page.tags if "src" in attributes] == ["data:image/png;"]
    assert not [path for path in run.path.glob("*.*") if path.is_file() and TOKEN in path.read_text()]


@pytest.mark.needs("chromium")
def test_in_a_browser_nothing_runs_or_is_fetched(run):
    from playwright.sync_api import sync_playwright

    Path("notebook.html").write_text(f"<meta charset=utf-8><title>ftnb report</title>{run._repr_html_()}")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for path in (run.path / "report.html", Path("notebook.html").absolute()):
            page.goto(path.as_uri())
            assert page.title() == "ftnb report" and HOSTILE[:60] in page.inner_text("body")
            assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
    assert len(requests) == 2


def test_a_finished_run_makes_only_what_is_missing(run, settings, monkeypatch):
    report, answers = run.path / "report.html", (run.path / "report.json").read_text()
    report.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(_saved, "load_model", None)
        again(settings)
        written = report.stat().st_mtime_ns
        again(settings)
    assert "3 of 4" in report.read_text() and report.stat().st_mtime_ns == written
    assert (run.path / "report.json").read_text() == answers
    again(settings, report_time=0, merge=True)
    assert "3 of 4" not in report.read_text() and "Perplexity" in report.read_text()
    assert AutoModelForCausalLM.from_pretrained(run.path / "merged").dtype == torch.bfloat16


def test_failures_at_the_end_leave_the_run_finished(run, settings, monkeypatch, capsys):
    (run.path / "report.json").unlink()
    (run.path / "merged").mkdir()
    (run.path / "merged" / "mine.txt").write_text("mine")
    monkeypatch.setattr(_saved, "load_model", lambda *_: 1 / 0)
    assert again(settings, merge=True).status == "finished" and run.result
    assert "run.merge asked for FAILED" in capsys.readouterr().out
    assert "No prompts were answered: ZeroDivisionError" in (run.path / "report.html").read_text()
    assert (run.path / "merged" / "mine.txt").read_text() == "mine"
    (run.path / "report.html").unlink()
    monkeypatch.setattr(_finish, "run_report", lambda *_: 1 / 0)
    assert again(settings).status == "finished"
    assert "The report couldn't be written" in capsys.readouterr().out


def test_the_answers_are_bounded_in_time(run, settings):
    again(settings, report_time="0.000001s")
    found = run_evaluation(RunFolder(run.path), finished=True)
    assert "stopped" not in found["after"] and "Time ran out" in found["notes"][0]


def test_evaluate_gives_the_losses_of_training_and_of_stock_transformers(run, tiny):
    found, (first, *_, last) = run.evaluate(limit=0), run.metrics("eval")
    assert (found["before"]["loss"], found["after"]["loss"]) == pytest.approx((first["loss"], last["loss"]), abs=1e-4)
    Path("other.csv").write_text("Question;Answer\nKnock 77;Who's there?\n")
    found = run.evaluate("other.csv", metric=lambda answer, wanted: len(answer) - 2 * len(wanted), report="page.html")
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    ids = tokenizer("<|im_start|>user\nKnock 77<|im_end|>\n<|im_start|>assistant\nWho's there?<|im_end|>").input_ids
    for when, folder in (("before", tiny), ("after", run.result)):
        labels = [-100] * (len(ids) - 13) + ids[-13:]
        loss = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        assert found[when]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert found["after"]["metric"] == -12 and "Your metric" in Path("page.html").read_text()
    with pytest.raises(InputError, match="must return a number"):
        run.evaluate(ROWS[:1], metric=lambda answer, wanted: None)
    with pytest.raises(InputError, match="new file's name"):
        run.evaluate(report="page.html")


def test_eval_prints_a_table_or_json_alone(run):
    write("test.jsonl", ROWS[:2])
    assert "2 of 2 (100%)" in CliRunner().invoke(_app(), ["eval", "run", "test.jsonl"]).stdout
    assert json.loads(CliRunner().invoke(_app(), ["eval", "run", "test.jsonl", "--json"]).stdout)["examples"] == 2


def test_generate_answers_lists_and_files_in_order(run, monkeypatch):
    prompts = ["A much longer and quite different question", "Knock 3", "?"]
    alone = [run.chat(prompt, max_new_tokens=14) for prompt in prompts]
    Path("lines.txt").write_text("\n\n".join(prompts))
    for given in (prompts, "lines.txt", write("asked.jsonl", [{"question": prompt} for prompt in prompts])):
        assert run.generate(given, max_new_tokens=14) == alone
    real = Decoder.prefill

    def small(decoder, rows, *rest):
        if len(rows) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return real(decoder, rows, *rest)

    monkeypatch.setattr(Decoder, "prefill", small)
    assert run.generate(prompts, max_new_tokens=14) == alone
    raw = run.generate(["Once"] * 2 + ["Knock"], raw=True, temperature=5, max_new_tokens=20)
    assert raw[0] != raw[1]
    Path("torn.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n{"prompt": "c"}\n')
    for given, message in (("torn.jsonl", "line 2"), ("Hello?", "put it in a list"), (["Hi", None], "Prompt 2")):
        with pytest.raises(InputError, match=message):
            run.generate(given)


def test_chat_streams_and_remembers(run, monkeypatch, capsys):
    asked, real = [], Generator.generate

    def recording(generator, rows, *rest, **options):
        asked.append(rows[0])
        return real(generator, rows, *rest, **options)

    monkeypatch.setattr(Generator, "generate", recording)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Knock 1\nKnock 2\n/new\n\nKnock 1\n/exit\nKnock 4\n"))
    chat(run.path, max_new_tokens=20)
    said = capsys.readouterr().out.splitlines()
    assert said[0] == said[-1] == "Who's there?"
    history = AutoTokenizer.from_pretrained(run.result).decode(asked[1])
    assert "Knock 1" in history and "Who's there?" in history and [asked[0]] == asked[2:]


@pytest.mark.parametrize("method", ["lora", "scratch"])
@pytest.mark.extended_except_first
def test_plain_text_is_continued(method, tiny):
    rows = [{"text": f"Line {n} of a story that goes on and on."} for n in range(12)]
    data = {"path": rows, "eval_size": 2, "max_length": 48}
    run = ftnb.train(model=tiny, data=data, method=method, train={"steps": 2}, run={"report_time": "5m"})
    found = run_evaluation(RunFolder(run.path), finished=True)
    assert len(found["answers"]) == 2 and not {"stopped", "exact_match"} & found["after"].keys()
    assert all(
        isinstance(row["prompt"], str) and (row["before"] is None) == (method == "scratch") for row in found["answers"]
    )
    assert "Perplexity" in (run.path / "report.html").read_text()


def test_a_whole_model_answers_without_the_one_it_started_from(run):
    record = json.loads((run.path / "ftnb-run.json").read_text())
    record["config"]["model"]["name"] = str(Path("gone").absolute())
    (run.path / "ftnb-run.json").write_text(json.dumps(record))
    (run.path / "config.yaml").unlink()
    assert run.config.model.name.endswith("gone") and _saved.can_hold(RunFolder(run.path))
    assert run.chat("Knock 1") == "Who's there?"


def test_dpo_is_compared_with_the_run_it_started_from_and_merges_whole(tiny):
    model, steps = {"name": tiny, "precision": "fp32"}, {"steps": 2, "lr": 1e-2, "batch_size": 2}
    first = ftnb.train(model=model, data=ROWS[:8], train=steps, run={"output": "sft", "report_time": 0})
    pairs = [{"prompt": f"Knock {n}", "chosen": "Yes", "rejected": "No"} for n in range(8)]
    run = ftnb.train(
        objective="dpo",
        model=model,
        preference={"start_from": "sft"},
        data={"path": pairs, "eval_size": 3},
        train=steps,
        run={"report_time": "5m"},
    )
    found, page = run_evaluation(RunFolder(run.path), finished=True), Page((run.path / "report.html").read_text())
    assert found["before"]["loss"] == pytest.approx(math.log(2), abs=1e-4) and found["after"]["margin"] > 0
    for shown in ("On 3 held-out examples", "Prefers the better answer", "Other measures"):
        assert shown in page.text
    assert "Perplexity" not in page.text and "No gain" not in page.text
    prompts = [row["prompt"] for row in found["answers"]]
    assert [row["before"] for row in found["answers"]] == first.generate(
        prompts, max_new_tokens=found["max_new_tokens"]
    )
    assert run.evaluate(pairs, limit=0)["examples"] == 8
    merged, ids = AutoModelForCausalLM.from_pretrained(run.export(dtype="f32")), torch.arange(3, 20)[None]
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), run.result)
    torch.testing.assert_close(merged(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)
