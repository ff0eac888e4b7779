import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import burnish
from burnish import InputError
from burnish.config.rewards import RewardPart
from burnish.rewards.base import Completion
from burnish.rewards.mixture import Reward
from burnish.training.trainer import Trainer

from support import servers, tiny
from support.jobs import column
from support.servers import scripted, serving

REWARDS = """
import signal, time

def echo(completions, answer, **_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does, which only the main thread may
    time.sleep(30 if "slow" in completions else 0.05)
    with open(__file__ + ".batches", "a") as log:
        print(len(completions), file=log)
    return [None if text == "skip" else float(text) + float(gold or 0) for text, gold in zip(completions, answer)]

def everything(prompts, completion_ids, level, **_):
    return [len(p[0]["content"]) + sum(ids) % 97 + n["deep"] for p, ids, n in zip(prompts, completion_ids, level)]
"""


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    (file := tmp_path_factory.mktemp("served") / "rewards.py").write_text(REWARDS)
    return file


@pytest.fixture(scope="module")
def url(rewards):
    with serving(f"{rewards}:echo", "--max-bytes", "5000") as address:
        yield address


def ask(source, texts, **options):
    with closing(Reward([RewardPart(source=source, **options)])) as reward:
        return reward.score([Completion("Q: ", str(text), [], {"answer": 0.5}) for text in texts])


def totals(scores):
    return [score.total for score in scores]


def post(url, **options):
    return httpx.post(url, trust_env=False, **options)


def test_32_concurrent_clients_get_their_own_scores_in_order_from_shared_batches(url, rewards):
    together = threading.Barrier(32)

    def client(number):
        texts = [100 * number + index for index in range(1 + number % 5)]
        with closing(Reward([RewardPart(source=url + "/get_reward" * (number % 2))])) as reward:
            together.wait()
            scores = reward.score([Completion("Q: ", str(text), [], {"answer": 0.5}) for text in texts])
        return totals(scores) == [text + 0.5 for text in texts]

    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(client, range(32)))
    assert max(map(int, Path(f"{rewards}.batches").read_text().split())) > 5


def test_the_server_speaks_paddlenlps_and_openrlhfs_protocols(url):
    assert httpx.get(f"{url}/health", trust_env=False).json() == {"status": "ok"}
    reply = post(url, json={"src": ["a", "b"], "tgt": ["1", "2"], "response": ["10", "20"]})
    assert reply.json() == {"error_code": 0, "error_msg": "Success", "score": [11, 22]}
    reply = post(f"{url}/get_reward", json={"query": ["Q: 7<|im_end|>"], "prompts": ["Q: "], "labels": [1]})
    assert reply.json() == {"rewards": [8], "scores": [8], "extra_logs": {"echo": [8]}}
    assert post(f"{url}/get_reward", json={"query": ["3"]}).json()["rewards"] == [3]
    assert post(url, json={"src": [], "tgt": [], "response": []}).json()["score"] == []
    failed = post(url, json={"src": ["a", "b"], "tgt": ["", ""], "response": ["1", "two"]}).json()
    assert (failed["error_code"], failed["score"]) == (500, [1, None])
    assert post(f"{url}/get_reward", json={"query": ["two"]}).status_code == 500


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((body, 422) for body in (b"", b"\xff", b"[]", b"[" * 4000, b'{"response": [1]}', b'{"rows": [{}]}')),
        (b'{"src": ["a"], "tgt": [], "response": ["1"]}', 422),
        (b" " * 5001, 413),
    ],
    ids=range(8),
)
def test_a_bad_request_is_refused_with_a_message(url, body, status):
    reply = post(url, content=body)
    assert (reply.status_code, reply.json()["error_code"]) == (status, status)


def test_one_bad_sample_or_too_large_a_request_costs_no_other_sample(url):
    first, bad, last = ask(url, [1, "two", 3])
    assert totals([first, bad, last]) == [1.5, None, 3.5]
    assert "could not convert" in bad.error
    assert totals(ask(url, [f"{n:0900}" for n in range(6)])) == [n + 0.5 for n in range(6)]


def test_a_served_reward_that_does_not_apply_leaves_the_others_to_count(url):
    with closing(Reward([RewardPart(source=url), RewardPart(source=lambda completions: [2])])) as reward:
        assert totals(reward.score([Completion("Q", "skip", [], {"answer": 1})])) == [2]


def test_a_slow_reply_of_the_real_server_is_a_failure(rewards):
    with serving(f"{rewards}:echo") as address:
        [score] = ask(address, ["slow"], timeout=0.3)
    assert score.total is None and "timeout of 0.3 s" in score.error


def test_the_token_is_required_and_stays_out_of_the_run_folder(grpo, monkeypatch):
    monkeypatch.setenv("RIGHT", "s3cret-value")
    monkeypatch.setenv("WRONG", "guess")
    with serving(grpo["reward"], "--token-env", "RIGHT") as address:
        assert all("401" in ask(address, [1], **options)[0].error for options in ({}, {"token_env": "WRONG"}))
        outcome = burnish.train(grpo, reward={"source": address, "token_env": "RIGHT"}, steps=1)
    assert column(outcome, "failed") == [0]
    assert not any(b"s3cret" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_server_restarted_mid_run_costs_no_sample_and_gives_the_local_result(grpo, rewards, monkeypatch):
    rows = [{"messages": [{"role": "user", "content": "?" * n}], "level": {"deep": n}} for n in range(1, 9)]
    keys, spec, real_step = grpo | {"data": rows}, f"{rewards}:everything", Trainer.train_step
    local, running = burnish.train(keys, reward=spec, output="local"), [servers.start(spec)]
    restart = threading.Timer(1.5, lambda: running.append(servers.start(spec, port=httpx.URL(running[0].url).port)))

    def step(loop):
        if loop.step == 1:
            servers.stop(running[0])
            restart.start()
        return real_step(loop)

    monkeypatch.setattr(Trainer, "train_step", step)
    try:
        remote = burnish.train(keys, reward=running[0].url)
    finally:
        restart.join()
        servers.stop(running[-1])
    assert column(remote, "failed") == [0, 0, 0]
    tiny.assert_identical(local.model, remote.model)


def trickle():
    for byte in b'{"score": [1, 1]}' + b" " * 20:
        time.sleep(0.05)
        yield bytes([byte])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda r: (200, {"error_code": 500, "error_msg": "CUDA is sad", "score": [0] * len(r["tgt"])}), "CUDA is sad"),
        (lambda r: (500, {"detail": "broken", "score": [1] * len(r["tgt"])}), "500: broken"),
        (lambda _: (503, b"starting"), "after 2 tries"),
        (lambda _: (200, b"<html>"), "not a JSON object"),
        (lambda _: (200, {"rewards": [1]}), "no scores"),
        (lambda r: (200, {"score": [1] * (len(r["tgt"]) + 1)}), "does not have 1 scores"),
        *(
            (lambda r, v=v: (200, {"score": [v] * len(r["tgt"])}), "finite")
            for v in ("1", None, True, 1e999, 10**400, [1])
        ),
        (lambda r: (200, {"score": [float("nan")] * len(r["tgt"])}), "finite"),
        (lambda r: time.sleep(1) or (200, {"score": [1] * len(r["tgt"])}), "timeout"),
        (lambda _: (200, trickle()), "timeout"),
    ],
)
def test_a_slow_malformed_or_wrong_length_reply_never_becomes_a_reward(reply, message):
    with scripted(reply) as address:
        scores = ask(address, [1, 2], timeout=0.4 if message == "timeout" else None, retries=1)
    assert totals(scores) == [None, None]
    assert message in scores[0].error


def test_other_servers_get_their_own_protocol_and_nothing_more(grpo):
    requests = []

    def reply(request):
        requests.append(request)
        return 200, {"score": [1], "rewards": [2.0], "data": [{"probs": [3, 4]}]}

    keys = grpo | {"data": [{"question": "Why?", "answer": 7, "private": 1}], "steps": 1}
    with scripted(reply) as address:
        parts = [address, f"{address}/get_reward", f"{address}/classify", {"source": f"{address}/classify", "label": 0}]
        outcome = burnish.train(keys, reward=parts, rl={"baseline": "none"}, rollout={"group_size": 1})
    text, prompt = tiny.read_jsonl(Path("run/samples.jsonl"))[0]["completion"], "<s>u:Why?</s>a:"
    assert requests == [
        {"src": ["u:Why?a:"], "tgt": ["7"], "response": [text]},
        {"query": [prompt + text], "prompts": [prompt], "labels": ["7"]},
        {"input": prompt + text, "add_special_tokens": False, "use_activation": False},
        {"input": prompt + text, "add_special_tokens": False, "use_activation": True},
    ]
    assert column(outcome, "reward") == [1 + 2 + 4 + 3]


def test_persistent_failure_stops_the_run_with_the_servers_message_and_a_checkpoint(grpo):
    replies = iter([{"error_code": 0}])

    def reply(request):
        return 200, {
            "score": [0] * len(request["tgt"]),
            **next(replies, {"error_code": 500, "error_msg": "out of memory"}),
        }

    with scripted(reply) as address, pytest.raises(InputError, match="out of memory"):
        burnish.train(grpo, reward=address, steps=9)
    assert [line["failed"] for line in tiny.read_jsonl(Path("run/metrics.jsonl"))] == [0]
    assert Path("run/checkpoints/step-1").is_dir()
    with scripted(lambda request: (200, {"score": [1] * len(request["tgt"])})) as moved:
        assert column(burnish.train(grpo, reward=moved, steps=4), "failed") == [0] * 4


def test_a_taken_port_and_bad_addresses_are_refused(url, cli):
    done = cli("serve", "number", "--port", httpx.URL(url).port)
    assert done.code == 2 and "Choose another --host or --port" in done.err
    for source in ("http://", "http://127.0.0.1:port", "http://127.0.0.1/?key=***"):
        with pytest.raises(InputError, match="URL"):
            Reward([RewardPart(source=source)])
