"""Burnish deletes or replaces only what it wrote, and makes no copy of private text that others can read."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
import yaml

import burnish
from burnish import InputError
from burnish.objectives.terms import Term
from burnish.observe.logs import StepLog

from support import tiny

THEIRS = {"model/README.md": "mine", "model/q4.gguf": "GGUF", "model/.git/HEAD": "ref", "notes.txt": "n"}


@pytest.fixture
def sft(offline):
    return offline | {"method": "sft"}


def put(run, files):
    for name, text in files.items():
        Path(run, name).parent.mkdir(parents=True, exist_ok=True)
        Path(run, name).write_text(text)


def found(run, files):
    return {name: Path(run, name).read_text() for name in files}


def snapshot(run):
    files = (path for path in Path(run).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode) for path in files}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def steps_kept(run="run"):
    return sorted(int(path.parent.name[5:]) for path in Path(run).glob("checkpoints/*/manifest.json"))


def test_a_run_with_nothing_to_do_changes_nothing(sft):
    keys = sft | {"eval_data": sft["data"]}
    burnish.train(keys)
    put("run", THEIRS | {"model/generation_config.json": "{}"})
    Path("run/checkpoints/step-3/state.safetensors").unlink()  # to free space
    before = snapshot("run")
    assert len(burnish.train(keys).metrics) == 3
    assert snapshot("run") == before


def test_a_longer_run_loses_no_file_that_it_did_not_write(sft, capsys):
    burnish.train(sft, checkpoint={"keep": 1})
    theirs = THEIRS | {"checkpoints/step-3/model/q8.gguf": "old"}
    put("run", theirs | {"model/generation_config.json": '{"top_k": 3}'})
    Path("run/model").chmod(0o700)
    burnish.train(sft, steps=4)
    assert found("run", theirs) == theirs and mode("run/model") == 0o700
    assert Path("run/model/generation_config.json.kept-1").read_text() == '{"top_k": 3}'
    assert "kept as generation_config.json.kept-1" in capsys.readouterr().err
    assert steps_kept() == [4]
    tiny.assert_identical(Path("run/model"), Path("run/checkpoints/step-4/model"))


def test_a_result_that_is_gone_or_asked_for_in_another_precision_is_written_again(sft):
    burnish.train(sft)
    Path("run/model/model.safetensors").unlink()
    tiny.assert_identical(burnish.train(sft).model, Path("run/checkpoints/step-3/model"))
    burnish.train(sft, save_precision="bf16")
    assert {str(weight.dtype) for weight in tiny.weights(burnish.train(sft).model).values()} == {"torch.bfloat16"}
    assert not list(Path("run").rglob("*.kept-*"))


def test_stored_settings_hold_until_they_are_set_again(sft, capsys):
    burnish.train(sft, checkpoint={"every": 1, "keep": 100}, eval_data=sft["data"], eval={"every": 2})
    longer = burnish.train(sft, steps=5)
    assert "keeps its stored" in capsys.readouterr().err
    assert steps_kept() == [1, 2, 3, 4, 5]
    assert [line["step"] for line in longer.evaluations] == [0, 2, 3, 4, 5]
    del sft["steps"]
    assert len(burnish.train(sft).metrics) == 5 and len(steps_kept()) == 5
    assert burnish.train(sft, **{"checkpoint.keep": None, "eval_data": None, "eval": None}).evaluations == []
    assert steps_kept() == [4, 5]


def test_a_trial_without_saving_does_not_keep_the_real_run_from_saving(sft):
    burnish.train(sft, save=False)
    assert tiny.weights(burnish.train(sft).model)


def test_afresh_replaces_the_run_once_and_keeps_a_users_files(sft):
    burnish.train(sft, checkpoint={"every": 1, "keep": 9}, eval_data=sft["data"], lora={"save_base": True})
    put("run", THEIRS)
    before = snapshot("run")
    with pytest.raises(InputError):
        burnish.train(sft, afresh=True, data="missing.jsonl")
    assert snapshot("run") == before

    keys = sft | {"steps": 2, "seed": 5}
    again, elsewhere = burnish.train(keys, afresh=True), burnish.train(keys, output="elsewhere")
    assert tiny.untimed(again.metrics) == tiny.untimed(elsewhere.metrics)
    names = [{path.relative_to(run).as_posix() for path in snapshot(run)} for run in ("run", "elsewhere")]
    assert names[0] == names[1] | set(THEIRS) and found("run", THEIRS) == THEIRS
    assert "afresh" not in yaml.safe_load(Path("run/config.yaml").read_text())
    assert burnish.train("run", steps=3).metrics[:2] == again.metrics


def test_a_stopped_run_does_not_advise_a_command_that_would_delete_it(sft):
    def stopping(results):
        os.kill(os.getpid(), signal.SIGINT)
        return {"loss": Term(-results[0].logprobs.sum(), "token", 1.0)}

    with pytest.raises(burnish.Interrupted, match="same command without afresh=true resumes"):
        burnish.train(sft, afresh=True, objective=stopping, batch_size=1)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "copy", "output": "copy"},
        {"output": "copy"},
        {"model": "copy", "output": "link"},
        {"output": "run/model"},
        {"output": "run/checkpoints/step-3"},
        {"model": "run", "afresh": True},
        {"model": "run/checkpoints/step-3", "afresh": True},
    ],
    ids=str,
)
def test_output_may_not_be_or_hold_a_model(sft, cli, change):
    Path("link").symlink_to(shutil.copytree(sft["model"], "copy"))
    burnish.train(sft)
    before = snapshot("copy") | snapshot("run")
    done = cli("train", sft | change)
    assert done.code == 2 and "output: " in done.err
    assert snapshot("copy") | snapshot("run") == before


def test_a_folder_with_a_users_own_files_and_base_model_can_be_the_output(sft):
    theirs = {"script.sh": "run", "inputs/rows.txt": "r", "inputs/.unfinished": "u"}
    put("run", theirs)
    sft["model"] = shutil.copytree(sft["model"], "run/base")
    burnish.train(sft, steps=1)
    burnish.train(sft, steps=2)
    burnish.train(sft, afresh=True)
    assert found("run", theirs) == theirs and tiny.weights(Path("run/base"))
    put("other", {"burnish.json": json.dumps({"model": "a job's config"})})
    with pytest.raises(InputError, match=r"holds burnish\.json but no Burnish run"):
        burnish.train(sft, output="other")


def test_export_keeps_its_folders_mode_and_a_report_keeps_other_pages(sft, cli):
    for name in "abc":
        burnish.train(sft, output=name, steps=1)
    Path("out").mkdir(0o700)
    assert cli("export", "a", "out").code == 0 and mode("out") == 0o700

    theirs = {"report.html": "<p>mine", "a/report.html": "<p>also mine"}
    put(".", theirs)
    places = [cli("report", *runs).out.strip() for runs in ("ab", "ab", "ac", "a", "a", "b")]
    assert places == [*["report-2.html"] * 2, "report-3.html", *["a/report-2.html"] * 2, "b/report.html"]
    burnish.train(sft, output="a", steps=2)
    assert found(".", theirs) == theirs


def test_rows_that_others_cannot_read_are_quoted_only_in_files_that_they_cannot_read(grpo, cli):
    grpo |= {"eval_data": grpo["data"], "eval.limit": 1, "rollout.passes": 2}
    burnish.train(grpo, output="open", steps=1)
    assert mode("open/samples.jsonl") == mode("open/metrics.jsonl") == mode("open/report.html")
    Path(grpo["data"]).chmod(0o600)
    burnish.train(grpo, steps=1)
    assert cli("report", "open", "run").code == 0
    quoting = [path for path in (*snapshot("run"), Path("report.html")) if b"What is" in path.read_bytes()]
    assert {path.name for path in quoting} == {"samples.jsonl", "eval_samples.jsonl", "report.html"}
    assert {mode(path) for path in (*quoting, *Path("run").glob("checkpoints/*/state.*"))} == {0o600}


def test_a_log_can_be_searched_in_any_language_and_has_one_line_per_record():
    log, record = StepLog(Path("log.jsonl")), {"step": 1, "text": "北京\u2028\x85\x9b\ud83d\n"}
    log.append([record])
    [line] = log.path.read_text(encoding="utf-8").splitlines()
    assert "北京" in line and line.isprintable() and log.read() == [record]


def test_a_users_file_under_a_logs_name_is_neither_cut_nor_deleted(sft, cli):
    burnish.train(sft, steps=1)
    for text in (cli("eval", "run").out, '{"prompt": "no line end"}', "loss: 2\n"):
        Path("run/eval.jsonl").write_text(text)
        before = snapshot("run")
        for change in ("steps=1", "steps=2", "afresh=true"):
            done = cli("train", sft, change)
            assert done.code == 2 and "eval.jsonl is the run's log" in done.err and snapshot("run") == before


@pytest.mark.parametrize("output", ["texts", "texts/run"])
def test_a_run_among_its_data_does_not_read_its_own_files(sft, output):
    put("texts", {"a.txt": "Some text. " * 20})
    keys = sft | {"method": "pretrain", "data": "texts", "output": output, "max_length": 32}
    burnish.train(keys, steps=1)
    assert len(burnish.train(keys, steps=2).metrics) == 2


@pytest.mark.parametrize("name", ["step-1", "step-2", "eval.jsonl", "report.html"])
def test_a_stop_while_afresh_deletes_leaves_nothing_of_the_old_run_in_the_new_one(sft, monkeypatch, name):
    sft |= {"steps": 2, "checkpoint.every": 1, "eval_data": sft["data"], "eval.limit": 1}
    burnish.train(sft)
    put("run", THEIRS)

    def stopping(change):
        def stop_at_name(path, *arguments, **options):
            if path.name == name:
                raise KeyboardInterrupt
            return change(path, *arguments, **options)

        return stop_at_name

    sft |= {"steps": 1, "seed": 5}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stopping(Path.rename))
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        burnish.train(sft, afresh=True)
    again, elsewhere = burnish.train(sft, afresh=name.startswith("step")), burnish.train(sft, output="elsewhere")
    assert (tiny.untimed(again.metrics), again.evaluations) == (tiny.untimed(elsewhere.metrics), elsewhere.evaluations)
    assert steps_kept() == [1] and found("run", THEIRS) == THEIRS
