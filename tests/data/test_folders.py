"""Which files a folder or a glob stands for, and that the cache sees each change to them."""

import bz2
import json
import os
from pathlib import Path

import datasets
import pytest

from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.sources import DataSource
from burnish.data.sources import source_name, source_rows, source_signature
from burnish.training.job import Job


def folder(*names):
    """Each file holds its own name."""
    for name in names:
        (file := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        row = json.dumps({"text": name})
        content = (name if ".txt" in name else f"text\n{name}\n" if ".csv" in name else row).encode()
        file.write_bytes(bz2.compress(content) if name.endswith(".bz2") else content)
    return "set"


def read(path, usual="train", **keys):
    return [row.fields["text"] for row in source_rows(DataSource(path=path, **keys), {"text"}, usual)]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("training.jsonl", "testing.jsonl"),
        ("a.jsonl b.jsonl.bz2", ""),
        ("math.jsonl train_schedules.jsonl", ""),
        ("contest.jsonl latest.jsonl", ""),
        ("gsm_train.jsonl", "gsm_dev.jsonl"),
        ("TrainSet.csv", "TestSet.csv"),
        ("训练集.jsonl", "验证集.jsonl"),
        ("data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("train/test_cases.jsonl", "test/train.jsonl"),
        ("math.jsonl", "math_val.jsonl"),
    ],
)
def test_a_folders_splits(trained, held_out, capsys):
    folder(*trained.split(), *held_out.split(), "README.md", ".cache/x.jsonl")
    for path in ("set", "set/**/*"):
        assert read(path) == trained.split()
        assert held_out in capsys.readouterr().err
        assert read(path, "test") == (held_out or trained).split()


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["wiki.train.txt"], ["wiki.valid.txt", "wiki.test.txt"]),
        (["train_data.txt"], ["test_data.txt"]),
        (["books.txt.bz2", "more.jsonl"], ["test_books.txt", "valid.jsonl"]),
        (["Emma.txt", "The Last Train.txt", "The Test of Time.txt"], []),
    ],
)
def test_pretraining_leaves_out_held_out_files_and_says_so_once(llama, trained, held_out, capsys):
    config = load_config({"model": llama, "method": "pretrain", "data": folder(*trained, *held_out)})
    for _ in ("fresh", "cached"):
        job = Job(config)
        assert [job.template.decode(group[0].ids) for group in job.data] == trained
        said = capsys.readouterr().err
        assert all(said.count(name) == 1 for name in held_out)


def test_held_out_files_are_trained_on_only_by_name():
    folder("test.jsonl", "validation/a.csv")
    for path in ("set", "set/*.jsonl", "set/*/*.csv"):
        with pytest.raises(InputError, match="no file named for the split 'train'"):
            read(path)
    assert (
        read("set/test.jsonl")
        == read("set/test*")
        == read("set", split="test")
        == read("set", "test")
        == ["test.jsonl"]
    )
    assert read("set", split="validation") == read("set/validation") == ["validation/a.csv"]


def test_beside_a_training_file_the_others_are_left_out_and_named(capsys):
    assert read(folder("all.jsonl", "test.jsonl", "train_sft.jsonl")) == ["train_sft.jsonl"]
    assert "and not all.jsonl, test.jsonl" in capsys.readouterr().err


def test_files_that_are_not_read_are_named(capsys):
    assert read(folder("a.jsonl", "b.xls")) == ["a.jsonl"]
    assert "not read, being of another kind: b.xls" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names", [("train.csv", "train.jsonl"), ("a.jsonl", "a.jsonl.bz2"), ("csv/a.csv", "jsonl/a.jsonl")]
)
def test_copies_in_two_formats_are_refused(names):
    with pytest.raises(InputError, match=f"holds {names[0]} and {names[1]}"):
        read(folder(*names))


def test_linked_folders_are_followed_and_each_file_is_read_once():
    Path(folder("far.jsonl")).rename("elsewhere")
    folder("near.jsonl")
    for name, target in {"linked": "../elsewhere", "twice": "../elsewhere", "loop": ".", "up": ".."}.items():
        Path("set", name).symlink_to(target)
    assert read("set") == ["far.jsonl", "near.jsonl"]
    Path("set/gone.jsonl").symlink_to("nowhere.jsonl")
    with pytest.raises(InputError, match=r"gone\.jsonl is a link to nowhere\.jsonl, which is missing"):
        read("set")


def test_globs(monkeypatch):
    Path(folder("a1.jsonl", "a2.jsonl", "b[1].jsonl", "deep/a3.jsonl")).rename("my [set]")
    monkeypatch.chdir("my [set]")
    assert read("a?.jsonl") == ["a1.jsonl", "a2.jsonl"]
    assert read("**/a*.jsonl") == ["a1.jsonl", "a2.jsonl", "deep/a3.jsonl"]
    assert read("b[1].jsonl") == ["b[1].jsonl"]
    assert source_name(DataSource(path="deep/*.jsonl")) == "deep"
    with pytest.raises(InputError, match="No file matches"):
        read("*.csv")


def test_a_folder_of_arrow_parts():
    for number in range(2):
        datasets.Dataset.from_dict({"text": ["old"] * 3}).save_to_disk(f"set/part-{number}", num_shards=3)
        datasets.Dataset.from_dict({"text": [f"{number}a", f"{number}b"]}).save_to_disk(f"set/part-{number}")
    datasets.load_from_disk("set/part-0").map(lambda row: {"text": "cached"})
    assert read("set") == read("set/part-*") == ["0a", "0b", "1a", "1b"]
    Path("set/part-1/data-00000-of-00001.arrow").unlink()
    with pytest.raises(InputError, match=r"which state\.json lists, is missing"):
        read("set")


def test_the_signature_changes_with_everything_that_decides_the_rows(monkeypatch):
    def signature(**keys):
        return source_signature(DataSource(path="set", **keys), "train")

    def relink(target):
        Path("set/link.jsonl").unlink(missing_ok=True)
        Path("set/link.jsonl").symlink_to(Path(target).absolute())

    Path(folder("x.jsonl", "y.jsonl")).rename("other")
    folder("a.jsonl")
    seen = [signature()]
    assert signature() == seen[0] != signature(encoding="cp1252")
    for change in (
        lambda: folder("sub/b.jsonl"),
        lambda: Path("set/sub/b.jsonl").rename("set/sub/c.jsonl"),
        lambda: folder("test.jsonl"),
        lambda: relink("other/x.jsonl"),
        lambda: relink("other/y.jsonl"),
        lambda: Path("other/y.jsonl").write_text("{}"),
        lambda: Path("set/sub/c.jsonl").unlink(),
    ):
        change()
        assert signature() not in seen
        seen.append(signature())

    # As on a file system whose clock has not moved.
    file, stat = Path("set/a.jsonl").absolute(), Path.stat
    before = file.stat()
    file.write_text(file.read_text().replace("a", "b"))
    monkeypatch.setattr(Path, "stat", lambda path, **keys: before if path == file else stat(path, **keys))
    assert signature() not in seen


def test_a_pipe_has_no_signature():
    os.mkfifo("rows.jsonl")
    assert source_signature(DataSource(path="rows.jsonl"), "train") is None
