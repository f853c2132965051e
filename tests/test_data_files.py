"""Readers, preparation and collators, on files as people save them."""

import csv
import gzip
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import datasets
import huggingface_hub
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

import ftnb
from ftnb import Config, InputError
from ftnb.config._data import DataSettings
from ftnb.data import _token_cache
from ftnb.data.shapes._read_rows import read_rows
from ftnb.launch._arguments import to_config
from ftnb.models._tiny import save_tiny, tiny_model, tiny_tokenizer
from ftnb.run_data._config_data import config_data

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
TRICKY = st.sampled_from(["None", "N/A", "007", "1.50", "true", "2024-05-20", "answer", "a"])
CELLS = TRICKY | st.text(" ,;\t|\"'\nxyé€{}\\", max_size=12).filter(str.strip)
PAIRS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8)


def pairs_in(path, **more):
    return [tuple(one["content"] for one in row.messages) for row in read_rows(DataSettings(path=path, **more))]


def prepared(model, data, **more):
    return config_data(Config(model=model, data=data, **more), print)


@seeded
@given(
    PAIRS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "Quiz\n\n"]),
)
def test_a_table_gives_back_its_cells(tmp_path, pairs, delimiter, encoding, title):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("Question", "ANSWER "), *pairs])
    (tmp_path / "a.csv").write_bytes((title + text.getvalue()).encode(encoding))
    assert pairs_in("a.csv") == pairs


@seeded
@given(PAIRS, st.sampled_from(["lines", "list", "indented", "wrapped"]), st.booleans())
def test_json_gives_back_its_cells(tmp_path, pairs, form, escaped):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    values = {"lines": rows, "wrapped": [{"data": rows}]}.get(form, [rows])
    text = "\n".join(json.dumps(one, ensure_ascii=escaped, indent=2 if form == "indented" else None) for one in values)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(text.encode()))
    assert pairs_in("a.json.gz") == pairs


@seeded
@given(
    st.binary(max_size=60) | st.text('{}[]":,\nqa1', max_size=40).map(str.encode),
    st.sampled_from(["csv", "jsonl", "xlsx"]),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, find_damage, kind):
    (tmp_path / f"a.{kind}").write_bytes((b"q,a\n" if kind == "csv" else b'{"q": "x", "a": "y"}\n') + find_damage)
    try:
        assert all(row.place for row in read_rows(DataSettings(path=f"a.{kind}")))
    except InputError as error:
        assert f"a.{kind}" in str(error) or "columns" in str(error)


def test_windows_text_and_named_encodings(tmp_path):
    (tmp_path / "a.csv").write_bytes("Q;A\r\nWhere is the café?;It’s near the station\r\n".encode("cp1252"))
    assert pairs_in("a.csv") == [("Where is the café?", "It’s near the station")]
    (tmp_path / "b.csv").write_bytes("Q;A\nГде находится вокзал?;Совсем рядом с рынком\n".encode("cp1251"))
    assert pairs_in("b.csv") == [("Где находится вокзал?", "Совсем рядом с рынком")]
    assert pairs_in("b.csv", encoding="koi8-r")[0][0] == "Где находится вокзал?".encode("cp1251").decode("koi8-r")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Czy mogę zwrócić tę książkę?"),
        ("cp1254", "Siparişimi değiştirebilir miyim?"),
        ("cp949", "영수증을 다시 받을 수 있나요?"),
        ("shift_jis", "領収書をもう一度もらえますか？"),
        ("gbk", "可以再给我一张收据吗？"),
    ],
)
def test_other_encodings_are_read_and_named(tiny, tmp_path, encoding, text):
    (tmp_path / "a.csv").write_bytes(f"q,a\r\n{text},{text}\r\n".encode(encoding))
    assert pairs_in("a.csv") == [(text, text)]
    assert "If that is wrong, set data.encoding" in ftnb.check(model=tiny, data="a.csv").notices[0]


def test_a_broken_byte_is_named_with_its_line(tmp_path):
    start = "Q,A\nWhere is the café?,Near the station\n".encode()
    for broken, encoding in (("Cut,é".encode()[:-1], None), ("Où?,Là\n".encode("cp1252"), "utf-8")):
        (tmp_path / "a.csv").write_bytes(start + broken)
        with pytest.raises(InputError, match="line 3 is not valid utf"):
            pairs_in("a.csv", encoding=encoding)


def test_two_likely_sheets_are_a_question():
    book = Workbook()
    for sheet in (book.active, book.create_sheet("More")):
        sheet.append(["Q", "A"])
        sheet.append([sheet.title, 12])
    book.save("a.xlsx")
    with pytest.raises(InputError, match=r"data\.sheet"):
        pairs_in("a.xlsx")
    assert pairs_in("a.xlsx", sheet="More") == [("More", "12")]


def test_a_formulas_error_is_not_learned(tiny):
    book = Workbook()
    for row in (["Q", "A", "Checked"], ["One?", "#REF!", "yes"], ["Two?", "2", "#N/A"]):
        book.active.append(row)
    book.save("quiz.xlsx")
    audit = ftnb.check(model=tiny, data={"path": "quiz.xlsx", "max_bad": 0.5})
    assert (audit.kept, audit.dropped) == (1, {"a formula's error": 1})


def test_saved_and_hub_data_sets(tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_list([{"q": name, "a": "007"}]) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert (pairs_in("saved"), pairs_in("saved", split="test")) == ([("train", "007")], [("test", "007")])
    (tmp_path / "dev.csv").write_text("q,a\nAgent?,007\n")
    listed = {"dev": ["hf://datasets/owner/quiz@abc/easy/dev.csv"]}
    builders = {("owner/quiz", "easy"): SimpleNamespace(config=SimpleNamespace(data_files=listed))}
    files = {("owner/quiz", "easy/dev.csv", "dataset", "abc"): "dev.csv"}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda *key: builders[key])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file, **more: files[*file, *more.values()])
    assert pairs_in("owner/quiz", subset="easy", split="dev") == [("Agent?", "007")]

    def offline(*key):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset_builder", offline)
    assert pairs_in("owner/quiz", subset="easy") == [("Agent?", "007")]
    with pytest.raises(InputError, match="Can't reach"):
        pairs_in("owner/quiz", subset="hard")


def test_fields_that_arrow_holds_as_json_are_decoded():
    plain = pa.array([[{"role": "user", "content": '"Hi"'}, {"role": "assistant", "content": '[{"text": "Hello"}]'}]])
    chats = plain.cast(pa.list_(pa.struct({"role": pa.string(), "content": pa.json_()})))
    parquet.write_table(pa.table({"messages": chats}), "a.parquet")
    parquet.write_table(pa.table({"q": ["?", "?"], "a": pa.array(['"four"', "1.50"], pa.json_())}), "b.parquet")
    assert pairs_in("*.parquet") == [("Hi", "Hello"), ("?", "four"), ("?", "1.50")]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_the_cells_of_a_csv_file(spell):
    question, answer = [{"role": "user", "content": "Who's there?"}], [{"role": "assistant", "content": "Me"}]
    pd.DataFrame({"messages": [spell(question + answer)]}).to_csv("a.csv")
    prompts = [spell(question), "Write a chat."]
    pd.DataFrame({"prompt": prompts, "completion": [spell(answer)] * 2}).to_csv("b.csv")
    assert pairs_in("*.csv") == [("Who's there?", "Me")] * 2 + [("Write a chat.", spell(answer))]


@pytest.mark.parametrize("orient", ["columns", "index", "records"])
def test_json_from_pandas(orient):
    pd.DataFrame({"q": ["Agent?", "Sum?"], "a": [7, 12]}).to_json("a.json", orient=orient)
    assert pairs_in("a.json") == [("Agent?", "7"), ("Sum?", "12")]


def test_data_in_memory_gains_no_null_arguments():
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"x": "1"}, {"city": "Oslo"})]
    rows = [
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]} for call in calls
    ]
    data = datasets.Dataset.from_list(rows)
    for form in (data, data.to_pandas(), data.to_iterable_dataset()):
        read = read_rows(to_config(None, {"data": form}).data)
        assert [row.messages[1]["tool_calls"][0]["function"] for row in read] == calls


def test_tool_results_and_a_system_prompt_given_twice(tmp_path):
    results = [{"type": "rain"}, [{"type": "rain"}], [{"text": "It rains in Oslo, and in Bergen.", "type": "text"}]]
    turns = [("system", "Be brief."), *(("observation", result) for result in results)]
    row = {"system": "Be brief.", "conversations": [{"from": role, "value": value} for role, value in turns]}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    assert pairs_in("a.json") == [("Be brief.", *map(json.dumps, results[:2]), results[2][0]["text"])]


def test_a_held_out_folder_inside_the_data_folder_is_not_trained_on(tmp_path):
    (tmp_path / "data" / "later").mkdir(parents=True)
    for name in ("a.csv", "later/b.csv"):
        (tmp_path / "data" / name).write_text(f"q,a\n?,{name}\n")
    assert pairs_in("data", eval_path="data/later") == [("?", "a.csv")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (("Hi", "Hello"), "not a list of objects"),
        ({"q": "2+2?", "a": "5", "label": "Incorrect"}, "objective=kto"),
        ({"q": "<image>What is this?", "a": "A cat", "images": ["cat.png"]}, "this model can't see"),
        ({"q": "<audio>What is this?", "a": "A cat", "audios": ["cat.wav"]}, "refers to a picture or a sound"),
    ],
)
def test_rows_that_would_teach_the_wrong_thing(tiny, row, cause):
    with pytest.raises(InputError, match=cause):
        ftnb.check(model=tiny, data=[row])


def test_a_tokenizers_folder_is_enough_to_check(sums):
    tiny_tokenizer().save_pretrained("tokenizer")
    assert ftnb.check(model="tokenizer", data=sums).kept == 24


def test_a_tokenizer_without_offsets(sums):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained("bytes")
    assert ftnb.check(model="bytes", data=sums, show=1).to_dict()["examples"][0]["trained"] == [" It is 0</s>"]


def test_a_collator_obeys_every_mask():
    row = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}
    assert ftnb.PaddingCollator(tiny_tokenizer())([row])["labels"].tolist() == [[-100, -100, 7, -100]]


def test_limits_of_size_and_nesting(tmp_path):
    good = '{"q": "x", "a": "y"}\n'
    (tmp_path / "deep.jsonl").write_text(good + '{"messages": ' + "[" * 200 + "]" * 200 + "}\n" + "[" * 10**5)
    assert [row.fault.reason for row in list(read_rows(DataSettings(path="deep.jsonl")))[1:]] == [
        "nested too deeply"
    ] * 2


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "json", "parquet", "feather"])
@pytest.mark.parametrize("piece", ["x" * 1024, 'a "line",\n' + "x" * 1014], ids=["one line", "many lines"])
@pytest.mark.extended_except_first
def test_a_cell_over_the_limit_is_one_bad_row(kind, piece):
    table = pd.DataFrame({"q": ["Before?", "Huge?", "After?"], "a": ["one", piece * (2**14 + 1), "three"]})
    options = {"tsv": {"sep": "\t"}, "jsonl": {"orient": "records", "lines": True}, "json": {"orient": "records"}}
    writer = {"tsv": "csv", "jsonl": "json"}.get(kind, kind)
    getattr(table, f"to_{writer}")(f"a.{kind}", **options.get(kind, {}))
    first, huge, last = read_rows(DataSettings(path=f"a.{kind}"))
    assert (first.messages[1]["content"], huge.fault.reason, last.messages[1]["content"]) == (
        "one",
        "too large",
        "three",
    )


@pytest.mark.parametrize("method", ["lora", "scratch"])
def test_a_text_file_loses_nothing(tiny, tmp_path, method):
    text = "wörd " * 60_000 + "\nend"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    data = prepared(tiny, {"path": "a.txt", "max_length": 500, "eval_size": 0}, method=method)
    assert (
        data.formatter.tokenizer.decode([id for group in data.train for id in group.sequences[0].ids])
        == text + "<|im_end|>"
    )
    assert set(data.train.lengths[:-1]) == {500} and data.audit.rows == 1


def test_one_builds_the_cache_while_the_others_wait(tiny, sums, monkeypatch):
    builds, write = [], _token_cache.write_groups
    monkeypatch.setattr(_token_cache, "write_groups", lambda *both: (builds.append(1), time.sleep(0.3), write(*both)))
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: prepared(tiny, sums).fingerprint, range(3)))) == len(builds) == 1


def test_held_out_overlap_and_duplicates(tiny):
    rows = [{"q": f"{n}?", "a": n} for n in (1, 2, 2, 3)]
    facts = ftnb.check(model=tiny, data={"path": rows, "eval_path": [rows[0], {"q": "9?", "a": 9}]}).to_dict()
    assert (facts["kept"], facts["duplicates"], facts["overlap"], facts["held_out"]["examples"]) == (4, 1, 1, 1)


def test_a_base_models_unlearned_markers_and_position_limit(tmp_path, sums):
    folder, tokenizer = (
        save_tiny(tmp_path / "base", "gpt2", eos_token_id=0, max_position_embeddings=60),
        tiny_tokenizer(),
    )
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    data = prepared(folder, {"path": sums, "too_long": "truncate"})
    assert (data.formatter._new_token_ids, data.formatter.stop_ids, data.train.lengths.max()) == ([1, 2], [2, 0], 60)
    assert prepared(folder, {"path": sums, "template": "alpaca", "max_bad": 1}).formatter._new_token_ids == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[(name, 10) for name in ("dolly_sample.json", "fastchat_dummy_sharegpt.json", "short_answers.csv")],
        *[
            (f"{name}.jsonl", 10)
            for name in ("gsm8k_test", "policy_chats", "selfinstruct_seed_tasks", "t0_ropes_prompt_completion")
        ],
        *[
            (f"{name}.jsonl", "template drops")
            for name in ("airline_agent", "stock_openai_tools", "reasoning_tool_parts")
        ],
        ("glaive_toolcall_en_sharegpt.json", "template drops"),
        ("dpo_orca_openai.jsonl", "objective=dpo"),
        ("kto_en_messages.json", "objective=kto"),
        ("medmcq_prompts_only.jsonl", "no answer"),
    ],
)
def test_real_files_are_read_or_refused_with_the_cause(tiny, shared, name, expected):
    config = Config(model={"tokenizer": tiny}, data={"path": shared / "data" / name, "limit": 10, "max_length": 10**5})
    if expected != 10:
        with pytest.raises(InputError, match=expected):
            ftnb.check(config)
        if expected != "template drops":
            return
    facts = ftnb.check(config, data={"template": "auto" if expected == 10 else "chatml"}, show=10).to_dict()
    spans = [span for example in facts["examples"] for span in example["trained"]]
    assert facts["kept"] == 10 <= len(spans)
    assert all(span.endswith("<|im_end|>") and span.count("<|") == 1 for span in spans)


def test_the_command_prints_json_and_exits_2_on_too_many_bad_rows(cli, tiny, tmp_path):
    (tmp_path / "a.csv").write_text("q,a\nAgent?,007\nOne, two?,3\n")
    result = cli("check", f"model={tiny}", "data=a.csv", "--json")
    assert result.returncode == 2 and "line 3" in result.stderr and "Traceback" not in result.stderr
    assert json.loads(result.stdout)["dropped"] == {"more cells than columns": 1}


def test_both_collators_give_trainer_the_same_run():
    from transformers import Trainer, TrainingArguments

    formatter, losses = ftnb.ChatFormatter(tiny_tokenizer()), []
    chats = [[{"role": "user", "content": "?" * n}, {"role": "assistant", "content": "!" * n}] for n in range(1, 9)]
    rows = datasets.Dataset.from_list([example for chat in chats for example in formatter.encode(chat)])
    for collator in (ftnb.PaddingCollator(formatter, 32), ftnb.PackingCollator(formatter, 32, model=tiny_model())):
        arguments = TrainingArguments("out", 4, num_train_epochs=1, use_cpu=True, report_to=[], save_strategy="no")
        losses.append(Trainer(tiny_model(), arguments, collator, rows).train().training_loss)
        assert collator.stats["processed"] == 8 and collator.stats["truncated"] > 0
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
