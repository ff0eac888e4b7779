"""The same rows come back from every kind of file, as the libraries that people use write them."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import random
import re
import zipfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.sources import DataSource
from burnish.data.cells import parse_cell
from burnish.data.layouts import KNOWN_COLUMNS
from burnish.data.sources import source_rows
from burnish.training.job import Job

PAIRS = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in (1, 2, 3)]


def rows_of(path, **keys):
    return [row.fields for row in source_rows(DataSource(path=path, **keys), KNOWN_COLUMNS, "train")]


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.fixture
def texts(llama):
    """The sequences that a method trains on."""

    def read(data, method="sft"):
        job = Job(load_config({"model": llama, "data": data, "method": method}))
        groups = (getattr(record, "sequences", record) for record in job.data)
        return [job.template.decode(sequence.ids, special=True) for group in groups for sequence in group]

    return read


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def zipped(rows, name):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("d.jsonl", jsonl(rows))
        archive.writestr("__MACOSX/._d.jsonl", b"\0")


def table(rows, name, **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def arrow_stream(rows, name):
    whole = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(name, whole.schema) as writer:
        writer.write_table(whole, max_chunksize=11)


WRITERS = {
    "d.jsonl": lambda rows, name: written(name, jsonl(rows)),
    "d.jsonl.gz": lambda rows, name: written(name, gzip.compress(jsonl(rows))),
    "d.jsonl.bz2": lambda rows, name: written(name, bz2.compress(jsonl(rows))),
    "d.jsonl.xz": lambda rows, name: written(name, lzma.compress(jsonl(rows))),
    "d.jsonl.zst": lambda rows, name: written(name, b"".join(pa.compress(jsonl([r]), "zstd", True) for r in rows)),
    "d.jsonl.lz4": lambda rows, name: written(name, pa.compress(jsonl(rows), "lz4", asbytes=True)),
    "d.jsonl.zip": zipped,
    "array.jsonl": lambda rows, name: written(name, json.dumps(rows, indent=1)),
    "indented.jsonl": lambda rows, name: written(name, "\n".join(json.dumps(row, indent=2) for row in rows)),
    "lines.json": lambda rows, name: written(name, jsonl(rows)),
    "wrapped.json": lambda rows, name: written(name, json.dumps({"version": 2, "data": rows})),
    "by_id.json": lambda rows, name: written(name, json.dumps({f"id-{n}": row for n, row in enumerate(rows)})),
    "lists.json": lambda rows, name: written(name, json.dumps(pd.DataFrame(rows).to_dict("list"))),
    "labelled.json": lambda rows, name: pd.DataFrame(rows).rename("row {}".format).to_json(name),
    **{
        f"{orient}.json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient=name.removesuffix(".json"))
        for orient in ("columns", "records", "index", "split")
    },
    "table.json": lambda rows, name: pd.DataFrame(rows).to_json(name, orient="table", index=False),
    "d.parquet": lambda rows, name: pa.parquet.write_table(pa.Table.from_pylist(rows), name, row_group_size=11),
    "file.arrow": lambda rows, name: pa.feather.write_feather(pa.Table.from_pylist(rows), name, chunksize=11),
    "stream.arrow": arrow_stream,
    "saved": lambda rows, name: datasets.Dataset.from_list(rows).save_to_disk(name, num_shards=2),
}
TABLE_WRITERS = {
    "d.csv": table,
    "semicolons.csv": lambda rows, name: table(rows, name, delimiter=";", quoting=csv.QUOTE_ALL),
    "d.tsv": lambda rows, name: table(rows, name, delimiter="\t"),
    "pandas.csv.zip": lambda rows, name: pd.DataFrame(rows).to_csv(name),
    "datasets.csv": lambda rows, name: datasets.Dataset.from_list(rows).to_csv(name),
    "d.xlsx": lambda rows, name: pd.DataFrame(rows).to_excel(name, index=False),
}
PIECES = [*"ab \"',;|\t\n\\{}[]:é北😀\u2028\x85", "NaN", "null", "None", "007", "1.0", "\\n", "''", '""', "' '"]


def random_rows(seed):
    draws = random.Random(seed)

    def text():
        return "".join(draws.sample(["x", *draws.choices(PIECES, k=(size := draws.randrange(9)))], size + 1))

    def message():
        return {"role": "user", "content": text()} | {key: text() for key in ("name", "id") if draws.random() < 0.3}

    chats = [[message() for _ in range(draws.randint(2, 4))] for _ in range(draws.randint(3, 30))]
    chats[0][0] |= {"name": "a", "id": "b"}
    return [{"prompt": text(), "completion": text(), "messages": chat} for chat in chats]


@pytest.mark.parametrize("name", [*WRITERS, *TABLE_WRITERS])
def test_rows_come_back_as_they_were_written(name, monkeypatch):
    monkeypatch.setattr("burnish.config.text.PIECE_CHARACTERS", 7)  # so that pieces end at every kind of place
    for seed in range(5):
        rows = random_rows(seed)
        (WRITERS | TABLE_WRITERS)[name](rows, name)
        found = rows_of(name)
        if name in TABLE_WRITERS:
            found = [row | {"messages": parse_cell(row["messages"])} for row in found]
        assert found == rows


def test_json_values_are_whole_wherever_a_piece_ends(monkeypatch):
    row = {"prompt": "😀\\", "a": -1.25e-7, "b": [True, None, float("-inf"), 123456789012345678901234567890]}
    written("d.json", json.dumps({"data": [row] * 9}))
    monkeypatch.setattr("burnish.data.json_files.MOST_ROW_CHARACTERS", 150)  # so that it is read item by item
    for size in range(1, 40):
        monkeypatch.setattr("burnish.config.text.PIECE_CHARACTERS", size)
        assert rows_of("d.json") == [row] * 9


def tool_row(name, argument, value):
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {
        "messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def test_other_rows_fields_are_not_trained_as_null_arguments(texts):
    rows = [tool_row("tide", "port", "Brest"), tool_row("stock", "sku", "A1")]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet("d.parquet")
    dataset.save_to_disk("saved")
    expected = texts(rows)
    assert '{"port": "Brest"}' in expected[0] and "sku" not in expected[0]
    unknown_features = dataset.to_iterable_dataset().map(dict)
    for data in ("d.parquet", "saved", dataset, dataset.with_format("numpy"), unknown_features):
        assert texts(data) == expected
    dataset.to_csv("d.csv")
    assert [parse_cell(row["messages"]) for row in rows_of("d.csv")] == [row["messages"] for row in rows]


def test_a_null_that_was_written_stays_where_the_format_can_tell():
    rows = [{"prompt": "a", "extra": {"default": None}}]
    features = datasets.Features(prompt=datasets.Value("string"), extra=datasets.Json())
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet("d.parquet")
    assert rows_of(dataset) == rows_of("d.parquet") == rows_of(written("d.jsonl", jsonl(rows))) == rows


def test_nan_is_null(texts, capsys):
    rows = [
        {"prompt": "a", "completion": "x"},
        {"prompt": "b", "completion": np.nan},
        {"prompt": "c", "completion": "NaN"},
    ]
    for data in (written("nan.jsonl", jsonl(rows)), rows):
        assert texts(data) == ["<s>u:a</s>a:x</s>", "<s>u:c</s>a:NaN</s>"]
        assert "Dropped 1 of 3" in capsys.readouterr().err
    rows = [
        {"instruction": "a", "input": "x", "output": "y", "system": np.nan},
        {"instruction": "b", "input": np.nan, "output": "z", "system": "be nice"},
    ]
    assert texts(written("nan2.jsonl", jsonl(rows))) == ["<s>u:a\n\nx</s>a:y</s>", "<s>s:be nice</s>u:b</s>a:z</s>"]
    assert rows_of([{"a": pd.NA, "b": pd.NaT, "c": np.array([1.5, np.nan])}]) == [
        {"a": None, "b": None, "c": [1.5, None]}
    ]


def test_messages_that_dataset_to_csv_wrote(texts):
    yo, no = (
        f"\"[{{'role': 'user', 'content': 'hi'}} {{'role': 'assistant', 'content': '{w}'}}]\"" for w in ("yo", "no")
    )
    assert texts(written("hfm.csv", f"messages\n{yo}\n")) == ["<s>u:hi</s>a:yo</s>"]
    pair = texts(written("hfd.csv", f"chosen,rejected\n{yo},{no}\n"), "dpo")
    assert pair == ["<s>u:hi</s>a:yo</s>", "<s>u:hi</s>a:no</s>"]
    datasets.Dataset.from_list([{"input_ids": [5] * 1001}]).to_csv("cut.csv")
    with pytest.raises(InputError, match=r"line 2: .*'\.\.\.' in place of its middle"):
        texts("cut.csv")


def test_json_by_column(texts):
    written("dol.json", '{"prompt": ["q1", "q2", "q3"], "completion": ["a1", "a2", "a3"]}')
    assert texts("dol.json") == [f"<s>u:q{n}</s>a:a{n}</s>" for n in (1, 2, 3)]
    written("cols.json", '{"prompt":{"0":"a","1":"b","2":"c"},"completion":{"0":"x","1":null,"2":"z"}}')
    assert [tuple(row.values()) for row in rows_of("cols.json")] == [("a", "x"), ("b", None), ("c", "z")]
    assert len(rows_of(written("d.json", '{"prompt": ["a", "b"], "doc_ids": [7, 8]}'))) == 2
    with pytest.raises(InputError, match=r"prompt has 2, completion has 1"):
        rows_of(written("d.json", '{"prompt": ["a", "b"], "completion": ["x"]}'))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {"src": ["France?", "Japan?"], "tgt": ["Paris", "Tokyo"]},
        {"input_ids": [1, 2], "labels": [-100, 2]},
        {"chosen": {"role": "assistant", "content": "a"}, "rejected": {"role": "assistant", "content": "b"}},
        {"prompt": "a", "responses": ["x", "y"], "scores": [1, 0]},
    ],
)
def test_a_json_file_of_one_row_is_not_taken_for_columns(row):
    assert rows_of(written("d.json", json.dumps(row, indent=1))) == [row]


def test_a_stray_quote_in_tsv_merges_no_rows(capsys):
    written("q3.tsv", 'prompt\tcompletion\nOpen a quote\t"He said\nb\tc\nHeight?\t5 ft 11"\nd\te\n')
    assert [row["completion"] for row in rows_of("q3.tsv")] == ['"He said', "c", '5 ft 11"', "e"]
    assert "the quote on line 2" in capsys.readouterr().err
    written("code.tsv", 'prompt\tcompletion\nLoop\t"while 1:\n\tpass"\n')
    assert rows_of("code.tsv") == [{"prompt": "Loop", "completion": "while 1:\n\tpass"}]
    assert rows_of(written("one.tsv", 'text\na, b\n"c\nd"\n')) == [{"text": "a, b"}, {"text": "c\nd"}]


@pytest.mark.parametrize(
    ("lines", "is_total"),
    [
        ("question,answer\na,6\nb,7\nTotal,13", True),
        ("id,question,answer\n1,a,6\n2,b,7\n,Grand total:,13\n,,", True),
        ("question;answer\na;1.000,5\nb;0,25\n合计;1000,75", True),
        ("question,answer\na,6\nb,7\nTotal,14", False),
        ("question,answer\na,6\nb,7\n6+7,13", False),
        ("question,answer\na,6\nTotal,6\nb,7", False),
    ],
)
def test_a_total_line_is_left_out_only_when_the_label_and_the_sum_match(lines, is_total, capsys):
    assert len(rows_of(written("d.csv", lines))) == 3 - is_total
    assert ("line 4 is left out" in capsys.readouterr().err) == is_total


@pytest.mark.parametrize(("last", "rewards"), [("2,5", [None, 1, None]), ("2.5", [1, 1, 1])])
def test_a_point_beside_decimal_commas_is_not_taken_for_a_decimal_one(cli, last, rewards):
    lines = [["question", "answer", "completion"], ["a", "1.250", "1.25"], ["b", "7", "7"], ["c", last, "2.5"]]
    for name in (written("d.tsv", "\n".join(map("\t".join, lines))), workbook("d.xlsx", sums=lines)):
        assert [json.loads(line)["reward"] for line in cli("score", "number", name).out.splitlines()] == rewards


def test_a_column_without_a_name_is_said(capsys):
    assert rows_of(written("d.csv", "prompt,,completion\nq1,,a1\nq2,x,a2\nq3,y,a3\n")) == PAIRS
    assert capsys.readouterr().err.count("column 2 has no name") == 1


def test_excel_cells_read_as_they_are_shown(capsys):
    values = [7, 0.1 + 0.2, 1e-7, True, datetime.date(2026, 1, 2), "#N/A", None, 0.5, 7]
    rows = [["Week 1"], [], ["question", "answer"], *(["q", value] for value in values)]
    book = openpyxl.load_workbook(workbook("d.xlsx", notes=[["Read me"]], sums=rows))
    book["sums"]["B11"].number_format, book["sums"]["B12"].number_format = "0%", "000"
    book.save("d.xlsx")
    assert [row["answer"] for row in rows_of("d.xlsx")] == [
        "7",
        "0.3",
        "0.0000001",
        "TRUE",
        "2026-01-02",
        "",
        "",
        "50%",
        "007",
    ]
    assert "the error #N/A in B9" in capsys.readouterr().err


def test_excel_sheets_and_formulas():
    workbook("d.xlsx", train=[["prompt"], ["a"]], test=[["prompt"], ["b"]])
    assert rows_of("d.xlsx", sheet="test") == [{"prompt": "b"}]
    with pytest.raises(InputError, match=r"several sheets of data \(train, test\)"):
        rows_of("d.xlsx")
    with pytest.raises(InputError, match="Did you mean 'train'"):
        rows_of("d.xlsx", sheet="trian")
    with pytest.raises(InputError, match="row 2: the formula in B2 was never computed"):
        rows_of(workbook("d.xlsx", sums=[["prompt", "answer"], ["a", "=1+1"]]))


def test_an_encoding_is_named_and_never_guessed(texts):
    written("cp.csv", b"prompt,completion\r\nCaf\xe9?,It\x92s fine\r\n")
    with pytest.raises(InputError, match=r"line 2: this is not UTF-8 text.*data\.encoding"):
        texts("cp.csv")
    assert texts({"path": "cp.csv", "encoding": "cp1252"}) == ["<s>u:Café?</s>a:It\u2019s fine</s>"]
    for name, text in (("d.txt", "北京"), ("d.jsonl", '{"text": "北京"}')):
        source = {"path": written(name, text.encode("gb18030")), "encoding": "gb18030"}
        assert texts(source, "pretrain") == ["<s>北京</s>"]


@pytest.mark.parametrize("keys", [{"sheet": "a"}, {"encoding": "cp1252"}, {"subset": "a"}, {"subfolder": "a"}])
def test_a_key_that_the_source_has_no_use_for_is_refused(keys):
    WRITERS["d.parquet"](PAIRS, "d.parquet")
    for path in ("d.parquet", PAIRS):
        with pytest.raises(InputError, match="Remove that key"):
            rows_of(path, **keys)


@pytest.mark.parametrize(
    "name", [name for name in WRITERS if not name.endswith((".json", ".jsonl", "saved"))] + ["d.xlsx"]
)
def test_a_damaged_file_is_named(name):
    (WRITERS | TABLE_WRITERS)[name](random_rows(0), name)
    written(name, Path(name).read_bytes()[:-19])
    with pytest.raises(InputError, match=re.escape(name)):
        rows_of(name)


def test_arrows_other_types_of_text(monkeypatch):
    monkeypatch.setattr("burnish.data.arrow.MOST_ROW_CHARACTERS", 1)  # so that each row is measured
    for kind in (pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())):
        pa.feather.write_feather(
            pa.Table.from_pylist(PAIRS, pa.schema({"prompt": kind, "completion": kind})), "d.arrow"
        )
        assert rows_of("d.arrow") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.json", '[{"prompt": "a"},\n]', "line 2: not valid JSON.*no comma before a closing bracket"),
        ("d.jsonl", '// exported\n{"prompt": "a"}', "line 1: not valid JSON.*no comments"),
        ("d.csv", "prompt\na\nb\0", "line 3: it has a NUL character"),
        ("d.csv", "prompt,answer\na,1\n```", "line 3: 1 cells under 2 columns, from '```'"),
        ("c.yaml", "```yaml\nmodel: m\n```", "Remove the lines of ```"),
        ("c.yaml", "model:\xa0m\ndata: d", "no-break spaces"),
        ("c.toml", 'model =\xa0"m"', "no-break spaces"),
    ],
)
def test_what_pasting_leaves_is_named(name, content, cause):
    with pytest.raises(InputError, match=cause):
        (load_config if name.startswith("c.") else rows_of)(written(name, content))


def test_a_layout_function_gives_any_number_of_rows(capsys):
    def each_letter(row):
        yield from ({"text": letter} for letter in row["text"])

    assert rows_of([{"text": "ab"}, {"text": ""}], layout=each_letter) == [{"text": "a"}, {"text": "b"}]
    assert "left out 1 rows" in capsys.readouterr().err
    assert rows_of(PAIRS[:1], layout=lambda row: [row, row]) == PAIRS[:1] * 2
    with pytest.raises(InputError, match=r"row 1: data\.layout failed with KeyError"):
        rows_of(PAIRS, layout=each_letter)
