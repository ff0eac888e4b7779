"""Input past a limit is refused before it is in memory."""

import gzip
import json
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from burnish import InputError
from burnish.config.files import parse_yaml
from burnish.config.loading import load_config
from burnish.config.text import MOST_ROW_CHARACTERS
from burnish.data.readers import make_row, read_rows
from burnish.data.template import Template
from burnish.training.job import Job


@contextmanager
def refused(message, most_bytes=6 * MOST_ROW_CHARACTERS):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def bomb(name, start, filler):
    """About 1 MB that unpack to 1 GB."""
    member = gzip.compress(filler * (10**6 // len(filler)))
    Path(name).write_bytes(gzip.compress(start) + member * 1000)
    return Path(name)


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("d.jsonl.gz", b'{"prompt": "a"}\n{"prompt": "', b"a", "line 2: it has over 16,000,000 characters"),
        ("d.json.gz", b'[{"prompt": "a"},\n{"prompt": "', b"a", "line 2: it has over 16,000,000 characters"),
        ("d.json.gz", b'{"data": [', b'"' + b"a" * 997 + b'",', "over 100 times their size"),
        ("d.csv.gz", b"prompt\na\n", b"a", "line 3: it has over 16,000,000 characters"),
        ("d.tsv.gz", b'prompt\tanswer\n"', b"a" * 9999 + b"\n", "line 2: it has over 16,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gzip_bomb(name, start, filler, message):
    file = bomb(name, start, filler)
    with refused(message):
        list(read_rows(file, {"prompt"}))


def test_a_row_at_the_limit_is_read_and_one_past_it_is_not():
    text = "a" * (MOST_ROW_CHARACTERS - len('{"text": ""}'))
    Path("d.jsonl").write_text(f'{{"text": "{text}"}}\n{{"text": "{text}a"}}\n')
    rows = read_rows(Path("d.jsonl"))
    assert next(rows).fields == {"text": text}
    with pytest.raises(InputError, match="line 2: it has over"):
        next(rows)


@pytest.mark.parametrize(("name", "start", "end"), [("d.jsonl", "", ""), ("d.json", "[", "{}]"), ("d.csv", "a\n", "")])
def test_rows_stream(name, start, end):
    Path(name).write_text(start + (json.dumps({"text": "a" * 4000}) + ",\n"[name != "d.json" :]) * 2000 + end)
    tracemalloc.start()
    count = sum(1 for _ in read_rows(Path(name)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 2000 and peak < Path(name).stat().st_size / 5


def test_parquet_arrow_and_excel_are_measured_before_they_are_unpacked():
    long = pa.table({"text": ["a", "a" * (MOST_ROW_CHARACTERS + 1)]})
    pa.parquet.write_table(long, "long.parquet")
    with refused(r"^long\.parquet, row 2: it has over 16,000,000 characters"):
        list(read_rows(Path("long.parquet")))
    pa.parquet.write_table(pa.concat_tables([long] * 9), "d.parquet", compression="zstd", use_dictionary=False)
    with zipfile.ZipFile("d.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(130 * 10**6))
    for codec in ("zstd", "lz4"):
        pa.feather.write_feather(pa.concat_tables([long] * 9), f"{codec}.arrow", compression=codec)
    for name in ("d.parquet", "d.xlsx", "zstd.arrow", "lz4.arrow"):
        with refused("over 100 times their size"):
            list(read_rows(Path(name)))


def test_a_rows_nesting():
    Path("deep.jsonl").write_text('{"prompt": "a", "extra": ' + "[" * 101 + "]" * 101 + "}")
    with pytest.raises(InputError, match="line 1: it is nested over 100 deep"):
        list(read_rows(Path("deep.jsonl")))
    loop, wide = {}, ["a" * 10**5]
    loop["self"] = loop
    for _ in range(20):
        wide = [wide] * 9
    with pytest.raises(InputError, match="nested over 100 deep"):
        make_row("row 1", loop)
    with refused("over 16,000,000 characters"):
        make_row("row 1", {"text": wide})


def test_a_chat_that_is_too_long_to_tokenise_is_named(llama):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "北" * 1_400_000}]
    with pytest.raises(InputError, match="row 2: its text has over 4,000,000 bytes"):
        Job(load_config({"model": llama, "method": "sft", "data": rows}))


def test_a_long_document_is_tokenised_in_blocks(llama, monkeypatch):
    def tokens():
        job = Job(load_config({"model": llama, "method": "pretrain", "data": [{"text": "A line.\n" * 999}]}))
        return [(group[0].ids.tolist(), group[0].trained.tolist()) for group in job.data]

    whole, sizes, encode = tokens(), [], Template.encode
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("other").absolute()))
    monkeypatch.setattr("burnish.data.corpus._LONG", 1000)
    monkeypatch.setattr("burnish.data.corpus._BLOCK", 500)
    monkeypatch.setattr(Template, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text))
    assert tokens() == whole
    assert 500 < max(sizes) < 1000


def aliases(first, form):
    return f"a0: &a0 {first}\n" + "".join(f"a{n}: &a{n} {form % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 20))


CONFIGS = {
    "lists.yaml": (aliases("[x]", "[%s]"), "line 7: with its aliases written out it has over 1,000,000"),
    "merges.yaml": (aliases("{x: 1}", "{<<: [%s]}"), "with its aliases written out"),
    "loop.yaml": ("optim: &a {x: *a}", r"line 1: the alias \*a stands inside what it names"),
    "deep.yaml": ("a: " + "[" * 150, "nested over 100 deep"),
    "chain.yaml": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)), "nested over 100"),
    "tag.yaml": ("save: !!bool maybe", "does not fit its !!tag"),
    "deep.json": ('{"a":' * 500 + "1" + "}" * 500, "nested over 100 deep"),
    "deeper.json": ("[" * 10**5, "nested over 100 deep"),
    "dotted.json": (json.dumps({"a." * 2000: 1}), "nested over 100 deep"),
    "dotted.toml": ("a." * 10**5 + "a = 1", "nested over 100 deep"),
    "long.yaml": ("#" * (10**6 + 1), "over 1,000,000 characters"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit(name):
    text, message = CONFIGS[name]
    Path(name).write_text(text)
    with refused(f"{name}.*{message}", 10**7):
        load_config(name)


def test_aliases_work_within_the_limits_and_are_checked_on_the_command_line():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: *a}") == {"a": {"x": 1}, "b": {"x": 1, "y": {"x": 1}}}
    with pytest.raises(InputError, match="stands inside what it names"):
        load_config({"model": "m", "data": "d"}, ["optim={y: &a {x: *a}}"])
