import gzip
import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest

from burnish import InputError
from burnish.config.loading import load_config
from burnish.data import tasks
from burnish.data.cache import fill_once
from burnish.data.order import Order
from burnish.training.job import Job

from support import tiny

ROWS = [{"question": 'Say "é", then; 1+1?\nNow.', "answer": "2"}, {"question": "2+2?", "answer": "4"}]
TABLE = 'question{0}answer\n"Say ""é"", then; 1+1?\nNow."{0}2\n2+2?{0}4\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
EXPECTED = [(f"<s>u:{row['question']}</s>a:", row["answer"]) for row in ROWS]


@pytest.fixture
def read(llama):
    def prompts(data, **keys):
        job = Job(load_config({"model": llama, "data": data, "reward": tiny.checksum, **keys}))
        return [(job.template.decode(p.ids, special=True), p.columns.get("answer")) for p in job.data]

    return prompts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", JSONL.encode()),
        ("d.JSONL", ("\n" + JSONL.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("d.jsonl", JSONL.replace("question", "Question").encode("utf-16")),
        ("d.jsonl.gz", gzip.compress(JSONL.encode())),
        ("d.json", JSONL.encode()),
        ("d.json", json.dumps(ROWS, indent=2).encode()),
        ("d.json", json.dumps({"version": 1, "data": ROWS}).encode()),
        ("d.csv", TABLE.format(",").encode()),
        ("d.csv", TABLE.format(";").replace("\n", "\r\n").encode("utf-8-sig")),
        ("d.csv", ("Sums, week 1;\n;\n" + TABLE.format(";").replace("answer", " ANSWER ") + ";\n").encode()),
        ("d.csv", ("sep=|\n" + TABLE.format("|")).encode()),
        ("d.tsv", TABLE.format("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(read, name, content):
    Path(name).write_bytes(content)
    assert read(name) == EXPECTED


def test_parquet_datasets_objects_and_lists(read):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("d.parquet")
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    splits.save_to_disk("saved")
    for data in ("d.parquet", Path("d.parquet"), dataset, splits, "saved", ROWS):
        assert read(data) == EXPECTED
    assert read({"path": "saved", "split": "test"}) == EXPECTED[1:]


def test_a_hub_id_goes_through_the_datasets_library(read, monkeypatch, tmp_path):
    (tmp_path / "hub").mkdir()
    tiny.write_jsonl(tmp_path / "hub" / "train.jsonl", ROWS)
    real, asked = datasets.load_dataset, []

    def from_folder(name, subset, split, data_dir, revision):
        asked.append((name, subset, revision))
        return real(str(tmp_path / "hub"), split=split, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert read({"path": "someone/sums", "subset": "main"}) == EXPECTED
    assert asked == [("someone/sums", "main", None)]


def test_a_folders_test_file_is_not_trained_on(read, tmp_path):
    (tmp_path / "set").mkdir()
    tiny.write_jsonl(tmp_path / "set" / "train-00.jsonl", ROWS)
    tiny.write_jsonl(tmp_path / "set" / "test.jsonl", ROWS[1:])
    assert read("set") == EXPECTED
    assert read({"path": "set", "split": "test"}) == EXPECTED[1:]


USER = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    "row",
    [
        *({name: "hi", "answer": "1"} for name in ("prompt", "question", "problem", "Prompt")),
        {"src": "hi", "tgt": "1"},
        {"messages": USER, "gt_answer": "1"},
        {"prompt": [USER], "reward_model": {"ground_truth": "1"}},
        {"messages": json.dumps([USER]), "solution": "1"},
        {"messages": [USER, {"role": "assistant", "content": "1"}]},
        {"conversations": [{"from": "human", "value": "hi"}], "answer": "1"},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}], "answer": "1"},
    ],
)
def test_the_usual_names(read, row):
    assert read([row]) == [("<s>u:hi</s>a:", "1")]


def test_other_columns_can_be_named(read):
    row = {"prompt": "no", "Frage": "hi", "answer": "no", "gold": "1"}
    assert read([row], columns={"prompt": "Frage", "answer": "gold"}) == [("<s>u:hi</s>a:", "1")]


def test_system_prompts_and_template_arguments(read, capsys):
    rows = [{"prompt": "a"}, {"prompt": "b", "system": "Own."}]
    texts = [
        text for text, _ in read(rows, system_prompt="Be brief.", template_kwargs={"enable_thinking": True, "x_y": 1})
    ]
    assert texts == ["<s>s:Be brief.</s>u:a</s>a:<think>", "<s>s:Own.</s>u:b</s>a:<think>"]
    assert "does not read x_y" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "adds_bos", "choice", "expected"),
    [
        (tiny.TEMPLATE, True, "auto", "<s>u:hi</s>a:"),
        (None, True, "auto", "<s>User: hi\n\nAssistant:"),
        (None, False, "auto", "User: hi\n\nAssistant:"),
        (tiny.TEMPLATE, True, "none", "<s>hi"),
        (tiny.TEMPLATE, True, "Q: {{ messages[0].content }}", "Q: hi"),
    ],
)
def test_templates_give_one_bos_at_most(read, tmp_path, template, adds_bos, choice, expected):
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template, adds_bos=adds_bos))
    assert read([{"prompt": "hi"}], model=model, chat_template=choice) == [(expected, None)]


def test_token_ids_are_taken_as_they_are(read):
    assert read([{"input_ids": [1, 259, 2], "labels": [-100, -100, 2]}]) == [("<s>ab", None)]


def test_unusable_rows_are_dropped_and_counted(read, capsys):
    rows = [{"prompt": "ok"}, {"prompt": "x" * 40}, {"prompt": " "}, {"prompt": None}]
    assert len(read(rows, max_length=32)) == 1
    assert re.search("Dropped 3 of 4 rows: 1 for .*max_length=32.*row 2.*2 for empty prompt", capsys.readouterr().err)
    with pytest.raises(InputError, match=r"No usable row.*max_length=32"):
        read(rows[1:], max_length=32)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', "d.jsonl, line 3: not valid JSON"),
        ("d.jsonl", b'{"prompt": "a"}\n[1]', "line 2: expected an object"),
        ("d.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: this is not UTF-8"),
        ("d.jsonl", b'{"prompt": "\\ud83d"}', "line 1: the text has half of a surrogate pair"),
        ("d.jsonl", b'{"prompt": 5}', "line 1: 'prompt' should be text"),
        ("d.jsonl", b'{"frage": "a"}', "columns.prompt=NAME"),
        ("d.jsonl", b'{"messages": [{"role": "usr", "content": "a"}]}', "Did you mean 'user'"),
        ("d.jsonl", b'{"input_ids": [1, 999]}', "token ids from 0 to 259"),
        ("d.jsonl", b"[" * 10**5, "line 1: not usable JSON"),
        ("d.jsonl", b"", "it is empty"),
        ("d.csv", b"prompt,answer\na,1\nb, c,2", "line 3: 3 cells under 2 columns"),
        ("d.csv", b'prompt,answer\n"a,1\nb,2', "line 2: unexpected end of data"),
        ("d.csv", b"prompt,prompt\na,b", "appears twice"),
        ("d.parquet", b"no", "not a readable Parquet file"),
        ("d.xlsx", b"PK", "not a readable Excel file"),
        ("d.xls", b"", "unknown kind of file"),
        ("d.zip", b"", "Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(read, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(name)


@pytest.mark.parametrize("name", tasks.TASKS)
def test_tasks_are_right_and_hold_out_whole_facts(name):
    def facts(split):
        found = set()
        for row in tasks.generate(name, split):
            first, second = map(int, re.findall(r"\d+", row["prompt"]))
            adds = "more" in row["prompt"] or "+" in row["prompt"]
            assert int(row["answer"]) == (first + second if adds else first - second)
            found.add((adds, frozenset((first, second))))
        return found

    assert len(facts("test")) > 20
    assert not facts("train") & facts("test")


def order(sizes, weights=None, *, batch_size, seed=0, shuffle=True, drop_last=False):
    sources = [SimpleNamespace(weight=weight) for weight in weights or [None] * len(sizes)]
    parts = [SimpleNamespace(records=range(size), source=source) for size, source in zip(sizes, sources, strict=True)]
    return Order(SimpleNamespace(parts=parts), batch_size, seed=seed, shuffle=shuffle, drop_last=drop_last)


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = [order([4, 6], batch_size=4).batch(number) for number in range(6)]
    assert list(map(len, batches)) == [4, 4, 2] * 2
    first, second = ([row for batch in half for row in batch] for half in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert order([10], batch_size=4, shuffle=False).batch(4) == [4, 5, 6, 7]
    assert order([10], batch_size=4, drop_last=True).batches_per_epoch == 2


@pytest.mark.parametrize("weights", [(3, 1, 1), (0.01, 1, 0.37), (1, 1, 1)])
@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_set_each_sources_share_and_no_row_is_favoured(weights, shuffle):
    mixed = order([3, 13, 1], weights, batch_size=17, shuffle=shuffle)
    counts = Counter(row for epoch in range(60) for row in mixed.batch(epoch))
    assert counts.total() == 17 * 60
    for rows, weight in zip((range(3), range(3, 16), [16]), weights, strict=True):
        own = [counts[row] for row in rows]
        assert sum(own) == pytest.approx(17 * 60 * weight / sum(weights), abs=2)
        assert max(own) - min(own) <= 1


def test_a_cache_folder_is_filled_once_however_many_ask_and_a_failure_leaves_none(tmp_path):
    folder, drafts = tmp_path / "home" / "key", []

    def write(draft):
        drafts.append(draft)
        time.sleep(0.1)
        (draft / "file").write_text("whole")

    def ask(_):
        fill_once(folder, write)
        return (folder / "file").read_text()

    with pytest.raises(ZeroDivisionError):
        fill_once(folder, lambda _: 1 / 0)
    assert not any(entry.is_dir() for entry in folder.parent.iterdir())
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(4))) == ["whole"] * 4
    assert len(drafts) == 1


def test_a_blank_cell_gives_way_unless_it_is_named_or_all_there_is(read):
    Path("d.csv").write_text("question,answer,solution\nq1,,5\nq2,,\nq3,0,5\n")
    assert [(gold, type(gold)) for _, gold in read("d.csv")] == [("5", str), ("", str), ("0", str)]
    assert read("d.csv", columns={"answer": "answer"})[0][1] == ""
    assert read([{"question": "q", "answer": "", "solution": "5"}])[0][1] == ""


def test_a_named_prompt_wins_over_token_ids(read):
    assert read([{"ask": "hi", "input_ids": [5, 6]}], columns={"prompt": "ask"}) == [("<s>u:hi</s>a:", None)]


def test_a_named_prompt_wins_over_an_instruction_with_a_separator(read):
    source = {"path": [{"instruction": "a", "input": "b", "mine": "c"}], "separator": "+"}
    assert read(source) == [("<s>u:a+b</s>a:", None)]
    assert read(source, columns={"prompt": "mine"}) == [("<s>u:c</s>a:", None)]
