"""The manual's links, commands, programs and settings, against the product."""

import inspect
import json
import math
import re
import shlex
import shutil
import tomllib
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx
import pytest
import torch

import burnish
from burnish.compat.dialects import DIALECTS
from burnish.config.loading import known_keys, load_config
from burnish.config.schema import Config

from support import foreign, tiny
from support.servers import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
JOB = {"model": "some/model", "data": "rows.jsonl"}

HUB_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
]
SERVER = "http://127.0.0.1:8731"
SHORT = {"steps": 1, "batch_size": 2, "device": "cpu", "precision": "fp32"}
SHORT_ANSWERS = {"rollout.max_new_tokens": 4, "rollout.group_size": 2}
# The first rule that matches a command says what is done with it. A command that matches none fails.
RULES = [
    (r"burnish from \S+ .*\[key=value \.\.\.\]$", "synopsis"),
    (r"torchrun .* -m burnish train ", "validate"),
    (
        r"burnish (train|from) .*( parallel\.| --devices | --num_gpus | cluster\.|rollout\.workers=|vllm|device=cuda)",
        "validate",
    ),
    (r"burnish serve \S+ &$", "serve"),
    (r"burnish endpoint \S+ (--port \d+ )?&$", "endpoint"),
    (r"curl ", "request"),
    (r"pip install ", "install"),
    (r"burnish --version$", "run"),
    (r"burnish (generate|train|check|eval|demo|from|chat|score|export|report|timeline)\b", "run"),
    (r"((\.venv/bin/)?python )?(scripts|benchmarks)/", "find"),
    (r"source \.venv/bin/activate$", "skip"),
]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def commands(page):
    blocks = re.findall(r"^```(?:bash|sh|shell|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def rule_for(words):
    rule = next((rule for pattern, rule in RULES if re.match(pattern, " ".join(words))), None)
    assert rule, f"No rule covers: {shlex.join(words)}"
    return rule


@pytest.fixture
def stand_ins(llama, questions):
    """Small files under the names that the manual uses. A local folder wins over a hub id."""
    for name in HUB_MODELS:
        shutil.copytree(llama, name)
    shape = shutil.copytree(ROOT / "examples", Path("examples")) / "small-llama.json"
    shape.write_text(shape.read_text().replace("49152", str(tiny.VOCABULARY)))
    for name in ("train.jsonl", "test.jsonl"):
        shutil.copy(questions, name)
    Path("job.yaml").write_text(f"model: {llama}\ndata: train.jsonl\n")

    rows = {"train_datasets": "Jsonfile::train.jsonl", "eval_datasets": None, "ptx_datasets": None}
    alone = {"tensor_parallel_degree": 1, "use_rm_server": False, "reward_model_name_or_path": "runs/reward/model"}
    job = foreign.PADDLENLP | rows | alone | {"actor_model_name_or_path": llama, "reward_server": None}
    job["max_length"] = 256
    foreign.write_json("grpo_argument.json", {key: value for key, value in job.items() if value is not None})
    foreign.write_json("arguments.json", foreign.SAFE_RLHF)
    foreign.cpm_files()
    Path("cpm.json").rename("config.json")
    torch.save(foreign.cpm_weights(), "model.pt")
    Path("data").mkdir()
    foreign.binary_dataset("data/sft", [{"input": f"is {n} a?", "output": "yes"} for n in range(4)])


@pytest.fixture(scope="module")
def server_of():
    """A server needs a process of its own, which is slow to start, so pages share it. It takes a free port."""
    with ExitStack() as servers:
        yield cache(lambda *arguments, **options: servers.enter_context(serving(*arguments, **options)))


class Reader:
    """Follows a page's commands in order. Each method is a rule, and takes a command's words."""

    def __init__(self, cli, server_of):
        self.cli, self.server_of, self.url = cli, server_of, None

    def succeed(self, *arguments):
        done = self.cli(*arguments, stdin="Hello\n")
        assert done.code == 0, f"{arguments}: {done.err}"
        return done.out

    def run(self, words):
        text = self.prepare(words)
        keys = {}
        if words[1] in ("train", "check", "demo", "from"):
            keys |= SHORT
        if words[1] == "from":
            keys["output"] = f"translated/{words[2]}"
        if words[1] in ("chat", "generate"):
            keys["rollout.max_new_tokens"] = 4
        elif words[1] in ("train", "check", "eval", "demo", "from") and self.samples(text):
            keys |= SHORT_ANSWERS
        if urls := re.findall(r"https?://[\w.:-]+", text):
            assert self.url and set(urls) == {SERVER}, "the page starts no such server"
            keys["reward"] = self.url
        assert self.succeed(*words[1:], keys)

    def prepare(self, words):
        """Makes the runs that a command reads and that other pages explain. Returns it with its config's text."""
        files = [Path(word) for word in words if word.endswith((".yaml", ".json")) and Path(word).is_file()]
        text = re.sub("#.*", "", "\n".join([" ".join(words), *map(Path.read_text, files)]))
        needed = re.findall(r"runs/([\w-]+)", re.sub(r"output[:=].*", "", text))
        for name in ["sft"] if words[1] == "timeline" else needed:
            if not Path("runs", name).exists():
                self.run(["burnish", "train", "job.yaml" if name == "grpo" else f"examples/{name}.yaml"])
        return text

    def samples(self, text):
        method = re.search(r"method(?:=|: )(\w+)|bmtrain (\w+)", text)
        return not method or method[method.lastindex] in ("grpo", "ppo", "distill", "rlhf", "simple_rlhf")

    def serve(self, words):
        self.prepare(words)
        self.url = self.server_of(words[2])

    def endpoint(self, words):
        self.prepare(words)
        self.endpoint_url = self.server_of(str(Path(words[2]).absolute()), command="endpoint")

    def request(self, words):
        """To the endpoint that the page has started."""
        path = next(word for word in words if word.startswith("http")).partition("/v1")[2]
        body = json.loads(words[words.index("-d") + 1]) | {"max_tokens": 4}
        assert httpx.post(self.endpoint_url + path, json=body, timeout=60, trust_env=False).json()["choices"]

    def install(self, words):
        assert set(re.findall(r"\w+", "".join(re.findall(r"\[(.*)\]", words[2])))) <= EXTRAS.keys()

    def validate(self, words):
        """For what needs a GPU, vLLM, Ray or several ranks."""
        command, *arguments = words[words.index("burnish") + 1 :]
        if command == "from":
            assert "model:" in self.succeed("from", "--print", *arguments)
        else:
            has_file = "=" not in arguments[0]
            load_config(arguments[0] if has_file else None, arguments[has_file:])

    def synopsis(self, words):
        assert words[2] in DIALECTS

    def find(self, words):
        assert (ROOT / next(word for word in words if not word.endswith("python"))).is_file()

    def skip(self, words):
        pass


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_work(page, cli, stand_ins, server_of):
    reader = Reader(cli, server_of)
    for words in commands(page):
        getattr(reader, rule_for(words))(words)


def test_a_command_needs_a_rule_and_most_are_run():
    with pytest.raises(AssertionError, match="No rule covers"):
        rule_for(["burnish", "fly"])
    assert [rule_for(words) for page in PAGES for words in commands(page)].count("run") >= 20


def programs(page):
    if page.name == "tutorial.md":  # it shows a file, which its commands run
        return []
    return re.findall(r"^```(?:python|py)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def episode_key(value, page):
    """Under which a page's environment, agent or tool is given."""
    if inspect.isclass(value):
        return "env" if burnish.Env in value.__bases__ else None
    if not inspect.isfunction(value) or value.__code__.co_filename != page.name:
        return None
    if "base_url" in inspect.signature(value).parameters:
        return "agent"
    return "tools" if "Args:" in (value.__doc__ or "") else None


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=lambda page: page.name)
def test_the_programs_run_and_their_rewards_and_objectives_train(page, stand_ins, grpo, monkeypatch):
    real_train = burnish.train

    def short_train(config=None, **keys):
        plain = {key: value for key, value in keys.items() if key not in ("callbacks", "model", "tokenizer")}
        samples = load_config(config, keys=plain | {"model": "any"}).is_online
        return real_train(config, **keys | SHORT | (SHORT_ANSWERS if samples else {}))

    monkeypatch.setattr(burnish, "train", short_train)
    pairs = [{"prompt": f"Is {n} big?", "chosen": "yes", "rejected": "no"} for n in range(4)]
    tiny.write_jsonl(Path("pairs.jsonl"), pairs)
    names = {
        "__name__": "__main__",
        "compute_score": lambda source, text, gold: float(len(text)),
    }  # verl's users have it
    for program in programs(page):
        exec(compile(program, page.name, "exec"), names)

    rows = [{"prompt": [{"role": "user", "content": "What is 2 + 3?"}], "answer": 5, "data_source": "sums"}] * 2
    for name, function in names.items():
        if key := episode_key(function, page):
            episodes = {key: function, "max_length": 2048, "rollout.max_turns": 2, "output": f"with-{name}"}
            [line] = short_train(grpo | {"data": [{"prompt": "What is 2 * 3?", "answer": 6}] * 2}, **episodes).metrics
            assert line["turns"] >= 1 and math.isfinite(line["reward"])
        elif inspect.isfunction(function) and function.__code__.co_filename == page.name:
            arguments = inspect.signature(function).parameters
            role = "objective" if "results" in arguments else "reward" if "completions" in arguments else None
            assert role, f"No rule covers the function {name}"
            [line] = short_train(grpo | {"data": rows, role: function}, output=f"with-{name}").metrics
            assert math.isfinite(line["loss"]) and math.isfinite(line["reward"])
            assert line["grad_norm"] > 0 or role == "reward"


@pytest.mark.parametrize("tool", ["trl", "verl"])
def test_the_tables_without_a_translator_name_real_settings(tool):
    page, _, metrics = (ROOT / "docs" / f"from-{tool}.md").read_text().partition("## Metrics")
    explained = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("runs", "kto", "agents"))
    assert [name for name in re.findall(r"`[^`]+`", metrics) if name not in explained] == []
    rows = [line for line in page.splitlines() if line.startswith("|")]
    settings = set(re.findall(r"`([^`]+)`", "".join(rows))) - {"text"}
    assert len(settings) >= 20
    assert {setting.partition("=")[0] for setting in settings} <= set(known_keys(Config))
    for setting in settings:
        if "=" in setting:
            load_config(JOB, [setting], training=False)


def test_the_tutorial_shows_its_files_as_they_are():
    text = (ROOT / "docs" / "tutorial.md").read_text()
    files = sorted((ROOT / "examples" / "tutorial").glob("*.*"))
    assert len(files) == 4
    assert [file.name for file in files if file.read_text() not in text] == []


def test_every_extra_is_explained():
    text = (ROOT / "docs" / "installation.md").read_text()
    assert [extra for extra in EXTRAS if f"| `{extra}` |" not in text] == []
