"""An export's model card, its freedom from private paths, and pushing it to a hub that the test runs on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import burnish
from burnish.training.model_card import public

from support import tiny
from support.multimodal import make_multimodal


def test_the_card_has_the_method_the_data_the_settings_and_the_results_of_the_exported_step(offline, cli):
    keys = {"method": "dpo", "dpo.beta": 0.3, "eval_data": offline["data"], "eval.every": 1, "steps": 2}
    outcome = burnish.train(offline | keys, checkpoint={"every": 1, "keep": 2})
    assert cli("export", "run/checkpoints/step-1", "plain").code == 0
    card = huggingface_hub.ModelCard.load("plain/README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["burnish", "dpo"]}
    losses = " | ".join(f"{line['loss']:.4g}" for line in outcome.evaluations[:2])
    for part in ("Method: `dpo`", "Steps: 1", "Trained on `rows.jsonl`", "dpo.beta: 0.3", f"| `loss` | {losses} |"):
        assert part in card.text


def test_the_card_does_not_call_the_starting_model_by_the_name_of_the_runs_copy(offline, llama):
    keys = offline | {"method": "sft", "steps": 1}
    burnish.train(keys, model=AutoModelForCausalLM.from_pretrained(llama), output="first")
    burnish.train(keys, model="first", lora={"rank": 2})
    for run, start in {"first": "one that was loaded in Python", "run": "`first`"}.items():
        assert f"Starting model: {start}\n" in (burnish.export(run, f"{run}-export") / "README.md").read_text()


@pytest.mark.parametrize(
    ("lora", "flags"), [(None, []), ({"rank": 2}, []), ({"rank": 2}, ["--merge"])], ids=["whole", "adapter", "merged"]
)
def test_no_file_of_an_export_has_a_private_path(grpo, cli, tmp_path, lora, flags):
    (private := tmp_path / "my secret place").mkdir()
    (private / "chat.jinja").write_text(tiny.TEMPLATE)
    keys = {"model": make_multimodal(private / "base", "qwen3_5"), "chat_template": private / "chat.jinja"}
    keys |= {"tokenizer": private / "base", "ptx.data": grpo["data"], "output": private / "run"}
    burnish.train(grpo | keys, lora=lora, steps=1, forward="plain")
    assert cli("export", *flags, private / "run", "plain").code == 0
    places = [b"secret", bytes(tmp_path.parent), bytes(Path(tiny.__file__).parent)]
    assert [(file, place) for file in Path("plain").iterdir() for place in places if place in file.read_bytes()] == []
    assert "tiny.py:checksum" in Path("plain/README.md").read_text()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("model:/home/me/runs/judge", "model:judge"),
        ("/home/me/my files/*.jsonl", "*.jsonl"),
        ("C:\\Users\\me\\rows.csv", "rows.csv"),
        ("judge:https://me:key@inside.example/v1", "judge:a server"),
        ("org/name@v1", "org/name@v1"),
        ([{"source": "~/me/score.py:length", "token_env": "KEY"}], [{"source": "score.py:length"}]),
    ],
)
def test_a_setting_is_shown_without_its_place(value, shown):
    assert public(value) == shown


def test_an_exported_adapter_finds_its_base_by_checksum(offline, cli, monkeypatch, tmp_path):
    adapter = burnish.train(offline, model=tiny.make_model("models/base"), method="sft", lora={}, steps=1).model
    assert "names its base as ./base" in cli("export", "run", "shared/adapter").err
    expected = tiny.load(str(adapter)).network.state_dict()
    tiny.make_model("base", seed=1)  # another model of that name
    assert_close(tiny.load("shared/adapter").network.state_dict(), expected)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "./base no longer has the weights" in cli("export", "--merge", "shared/adapter", "merged").err
    Path("models/base").rename("shared/base")
    assert_close(tiny.load("shared/adapter").network.state_dict(), expected)


@pytest.fixture
def hub(monkeypatch):
    """As much of the hub's protocol as huggingface_hub needs to create a repository and commit small files."""
    state = SimpleNamespace(private={}, files={}, requests=[])

    def answer(path, body):
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**(asked := json.loads(body)))
            status = 409 if name in state.private else 200
            state.private.setdefault(name, asked.get("private", asked.get("visibility") == "private"))
            return status, {"url": f"{url}/{name}"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    state.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del state.files[line["value"]["path"]]
            return 200, {"commitUrl": f"{url}/me/model/commit/{'a' * 40}", "commitOid": "a" * 40}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in state.files]
        return 200, {"id": "me/model", "private": state.private.get("me/model")}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.requests.append(self.path)
            status, reply = answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def test_a_push_is_only_on_request_and_private(llama, cli, hub):
    assert cli("export", llama, "kept").code == 0 and not hub.requests
    hub.files = {"adapter_config.json": b"{}", "notes.txt": b"mine"}
    done = cli("export", "--push", "me/model", llama, "pushed")
    assert done.code == 0 and "which is private" in done.err
    assert hub.private == {"me/model": True}
    assert hub.files == {file.name: file.read_bytes() for file in Path("pushed").iterdir()} | {"notes.txt": b"mine"}


def test_a_public_repository_needs_the_flag(llama, cli, hub):
    assert cli("export", "--push", "me/model", "--public", llama, "first").code == 0
    assert hub.private == {"me/model": False} and hub.files
    hub.files.clear()
    done = cli("export", "--push", "me/model", llama, "second")
    assert done.code == 2 and "is public" in done.err and not hub.files
    for flags in (["--public"], ["--push", "a/b/c"], ["--merge-into", "original"]):
        assert cli("export", *flags, llama, "third").code == 2 and not Path("third").exists()
