"""A file goes in, and comes back whole with its predictions."""

import datetime
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from openpyxl import Workbook, load_workbook
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import ftnb
from ftnb.evaluation import _predict

TABLE = pd.DataFrame(
    {"id": ["007", "008", "009", "010"], "text": ["bbb", "=SUM(aaaa)", "", "cccc\né"], "n": [1, 2, 3, 4]}
)
READ = {
    "csv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False),
    "xlsx": lambda path: pd.read_excel(path, dtype=str, keep_default_na=False),
    "jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
    "parquet": pd.read_parquet,
}


def saved(kind):
    if kind == "xlsx":
        book = Workbook()
        for row in [list(TABLE), *TABLE.to_numpy().tolist()]:
            book.active.append(row)
        book.active["B3"].data_type = "s"
        book.save("in.xlsx")
    else:
        options = {"orient": "records", "lines": True} if kind == "jsonl" else {"index": False}
        getattr(TABLE, f"to_{kind.removesuffix('l')}")(f"in.{kind}", **options)
    return f"in.{kind}"


@pytest.mark.parametrize("out", READ)
@pytest.mark.parametrize("source", READ)
def test_every_column_and_row_comes_back_in_order(classifier, source, out):
    table = classifier.predict(saved(source), out=f"out.{out}")
    assert list(table) == ["id", "text", "n", "prediction", "confidence"] and list(table.text) == list(TABLE.text)
    assert (table.prediction[0], table.prediction.isna()[2], table.prediction[3]) == ("is_b", True, "is_c")
    written = READ[out](f"out.{out}")
    assert list(written) == list(table) and list(written.id) == list(TABLE.id)
    assert list(written.text) == [text.replace("=", "'=") if out == "csv" else text for text in TABLE.text]
    assert list(written.prediction.fillna("")) == list(table.prediction.fillna(""))
    assert sorted(path.name for path in Path().glob("*out*")) == [f"out.{out}"]


def test_a_workbook_keeps_its_numbers_and_dates_and_runs_no_text(classifier):
    book = Workbook()
    book.active.append([None, "text", "when", "note", "note"])
    book.active.append([7, "aaa", datetime.datetime(2026, 1, 2), "=1+1", "second"])
    book.active["D2"].data_type = "s"
    book.save("in.xlsx")
    classifier.predict("in.xlsx", out="out.xlsx")
    cells = load_workbook("out.xlsx").active[2]
    assert [cell.value for cell in cells[:6]] == [7, "aaa", datetime.datetime(2026, 1, 2), "=1+1", "second", "is_a"]
    assert cells[3].data_type == "s"


def test_the_confidence_is_the_labels_share_as_stock_libraries_give_it(classifier):
    model, tokenizer = (kind.from_pretrained(classifier.result) for kind in (AutoPeftModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "a?b"}], add_generation_prompt=True)[
        "input_ids"
    ]
    totals = []
    for label in ("is_a", "is_b", "is_c"):
        ids = torch.tensor([prompt + tokenizer.encode(f"{label}<|im_end|>")])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        totals.append(-model(input_ids=ids, labels=labels).loss * (labels != -100).sum())
    shares, table = torch.stack(totals).softmax(0), classifier.predict([{"text": "a?b"}])
    assert table.prediction[0] == f"is_{'abc'[shares.argmax()]}"
    assert table.confidence[0] == pytest.approx(shares.max().item(), abs=2e-4)


def test_other_answers_are_generated_and_a_known_answer_is_not_shown(tuned):
    table = tuned.predict([{"prompt": "What is 3?", "response": "secret"}], max_new_tokens=5)
    assert list(table.iloc[0]) == ["What is 3?", "secret", tuned.chat("What is 3?", max_new_tokens=5)]


def test_it_carries_on_after_a_kill_and_only_on_the_same_file(classifier, monkeypatch):
    def write(signs):
        Path("in.jsonl").write_text("".join(json.dumps({"text": signs[n % 3] * 3}) + "\n" for n in range(150)))

    def dying(policy, prompts, labels):
        if len(asked) == 128 and dies:
            raise KeyboardInterrupt
        asked.extend(prompts)
        return choose(policy, prompts, labels)

    choose, asked, dies = _predict.choose_labels, [], True
    monkeypatch.setattr(_predict, "choose_labels", dying)
    write("abc")
    with pytest.raises(KeyboardInterrupt):
        classifier.predict("in.jsonl", out="out.csv")
    (journal,), dies = Path().glob(".out.csv*"), False
    journal.write_bytes(journal.read_bytes()[:-3])
    write("cba")
    assert list(classifier.predict("in.jsonl", out="out.csv").prediction) == ["is_c", "is_b", "is_a"] * 50
    write("abc")
    asked.clear()
    assert (
        list(classifier.predict("in.jsonl", out="out.csv", overwrite=True).prediction) == ["is_a", "is_b", "is_c"] * 50
    )
    assert len(asked) == 23


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("subject,body\na,b\n", {}, "--column"),
        ("subject,body\na,b\n", {"column": "bodie"}, "no column 'bodie'"),
        ("text,prediction\na,b\n", {}, "prediction already"),
        ("text,id\na,1\nb,2,3\n", {}, "line 3"),
        ("text\n", {}, "no rows"),
        ("text\na\n", {"out": "in.csv"}, "there already"),
        ("text\na\n", {"out": "out.xls"}, r"\.xlsx"),
    ],
)
def test_bad_input(classifier, content, options, message):
    Path("in.csv").write_text(content)
    with pytest.raises(ftnb.InputError, match=message):
        classifier.predict("in.csv", **options)
    assert Path("in.csv").read_text() == content


def test_the_command(classifier, cli):
    Path("in.csv").write_text("subject,body\nHi,ccc\n")
    done = cli("predict", classifier.path, "in.csv", "--out", "out.csv", "--column", "body")
    assert done.returncode == 0, done.stderr
    assert READ["csv"]("out.csv").prediction[0] == "is_c"


def test_the_prompt_is_built_from_the_columns_of_training_and_no_others(classifier, tiny):
    plain, busy = (classifier.predict([{"text": "a?b"} | more]) for more in ({}, {"system": "Windows", "input": "web"}))
    assert plain.confidence[0] == busy.confidence[0]
    rows = [{"q": f"{n}?", "body": "ab"[n % 2] * 3, "answer": "ab"[n % 2]} for n in range(24)]
    run = ftnb.train(model=tiny, data={"path": rows, "columns": {"context": "body"}}, run={"report_time": 0})
    assert list(run.predict([{"ask": "7?", "body": body} for body in ("aaa", "bbb")], column="ask").prediction) == [
        "a",
        "b",
    ]
    with pytest.raises(ftnb.InputError, match="built with a column 'body'"):
        run.predict([{"q": "7?"}])


def test_a_dataframe_keeps_its_index_and_types_and_the_input_is_never_replaced(classifier):
    frame = pd.DataFrame({"text": ["aaa", "bbb", "ccc"], "when": pd.Timestamp(2026, 1, 2)}).iloc[[2, 0]]
    table = classifier.predict(frame)
    assert table[list(frame)].equals(frame) and table.prediction.to_dict() == {2: "is_c", 0: "is_a"}
    with pytest.raises(ftnb.InputError, match="is the file to predict"):
        classifier.predict(saved("xlsx"), out="in.xlsx", overwrite=True)
