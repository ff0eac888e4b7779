"""Rows are tokenised once, into a private cache that notices every change."""

import os
import stat

import pytest

from burnish.config.loading import load_config
from burnish.data import store, workers
from burnish.data.dialogues import DialogueReader
from burnish.training.job import Job

from support import tiny

ROWS = [{"prompt": f"Is {n} big?", "completion": "yes" + "!" * (n % 5), "id": n} for n in range(40)]


@pytest.fixture
def keys(llama, tmp_path):
    return {"model": llama, "method": "sft", "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}


@pytest.fixture
def tokenised(monkeypatch):
    """The ids of the rows that this process has tokenised, four at a time."""
    ids, read = [], DialogueReader.__call__
    monkeypatch.setattr(store, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    monkeypatch.setattr(DialogueReader, "__call__", lambda self, row: ids.append(row.get("id")) or read(self, row))
    return ids


def tokens(keys, **changes):
    data = Job(load_config(keys | changes)).data
    return [(sequence.ids.tolist(), sequence.trained.tolist()) for group in data for sequence in group]


def test_a_second_start_tokenises_nothing_and_says_the_same(keys, tokenised, capsys):
    first, said = tokens(keys), capsys.readouterr().err
    assert "unused columns: id" in said
    assert (tokens(keys, seed=1, output="other"), capsys.readouterr().err) == (first, said)
    assert tokenised == list(range(40))


def test_an_interrupted_start_goes_on_where_it_stopped(keys, tokenised, monkeypatch, tmp_path):
    write = store._write_account

    def interrupt(folder, account):
        if account.rows == 24:
            raise KeyboardInterrupt
        write(folder, account)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "_write_account", interrupt)
        tokens(keys)
    tokenised.clear()
    resumed = tokens(keys)
    assert tokenised == list(range(20, 40))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert resumed == tokens(keys)


def test_several_cores_give_what_one_gives(keys, tokenised, monkeypatch, tmp_path):
    alone = Job(load_config(keys)).data.fingerprint, tokens(keys)
    tokenised.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    assert (Job(load_config(keys)).data.fingerprint, tokens(keys)) == alone
    assert not tokenised


@pytest.mark.parametrize(
    "change",
    [
        {"chat_template": "plain"},
        {"system_prompt": "Be brief."},
        {"template_kwargs": {"tone": "Kindly: "}},
        {"max_length": 18},
        {"columns": {"answer": "id"}},
    ],
)
def test_a_changed_setting_is_noticed(keys, change):
    keys["chat_template"] = "{{ tone }}" + tiny.TEMPLATE
    assert tokens(keys) != tokens(keys, **change)


def test_an_edit_is_noticed_though_size_and_time_are_the_same(keys, tmp_path):
    before, file = tokens(keys), tmp_path / "rows.jsonl"
    times = file.stat()
    file.write_text(file.read_text().replace("yes", "YES"))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert tokens(keys) != before


def test_a_changed_tokenizer_is_noticed(keys, tmp_path):
    keys["model"] = tiny.make_model(tmp_path / "model", vocab_size=264)
    before, tokenizer = tokens(keys), tiny.make_tokenizer()
    tokenizer.add_tokens(["yes"])
    tokenizer.save_pretrained(keys["model"])
    assert len(tokens(keys)[0][0]) == len(before[0][0]) - 2


def test_a_layout_function_is_noticed_with_whatever_it_reads(keys):
    suffix = ["?"]

    def layout(row):
        return row | {"prompt": row["prompt"] + suffix[0]}

    keys["data"] = {"path": keys["data"], "layout": layout}
    before = tokens(keys)
    suffix[0] = "!"
    assert tokens(keys) != before


def test_a_damaged_entry_is_made_again(keys, tmp_path):
    before = tokens(keys)
    [records] = (tmp_path / "cache").rglob("records")
    records.unlink()
    records.write_bytes(b"short")
    assert tokens(keys) == before


@pytest.mark.parametrize("method", ["sft", "pretrain"])
def test_the_cache_is_private_and_a_command_clears_it(cli, keys, tmp_path, method):
    if method == "pretrain":
        (tmp_path / "diary.txt").write_text("Nobody else may read this. " * 9)
        keys |= {"method": method, "data": "diary.txt"}
    tokens(keys)
    home = tmp_path / "cache" / "burnish"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert any(file.stat().st_size > 200 for file in home.rglob("*") if file.is_file())
    assert cli("clear-cache").code == 0
    assert not any(file.stat().st_size for file in home.rglob("*") if file.is_file())
