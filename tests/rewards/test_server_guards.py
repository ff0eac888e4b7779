"""The reward server among clients that hang, stall or come from other tools."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import httpx
import pytest

from burnish.config.rewards import RewardPart
from burnish.data.cells import CommaCell
from burnish.rewards import server
from burnish.rewards.base import Completion
from burnish.rewards.batcher import Batcher
from burnish.rewards.mixture import Reward

from support.servers import scripted


def reward_of(*parts):
    return Reward([RewardPart.model_validate(part) for part in parts])


@contextmanager
def served(*parts):
    """In this process. Yields a client, whose attribute `web` is the server."""
    with closing(reward_of(*parts)) as reward, socket.create_server(("127.0.0.1", 0)) as listener:
        batcher = Batcher(reward)
        web = server.web_server(batcher, None, 5000)
        front = threading.Thread(target=web.run, args=([listener],), daemon=True)
        front.start()
        threading.Thread(target=batcher.run, args=(front.is_alive,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.web = web
                yield client
        finally:
            web.should_exit = web.force_exit = True
            front.join()


class Hanging:
    """A reward that hangs on the text "hang", and the clients of one batcher."""

    def __init__(self):
        self.hangs, self.arrivals, self.waited, self.replies = 0, {}, {}, {}

        def score(completions):
            if "hang" in completions:
                self.hangs += 1
                if arrival := self.arrivals.get(self.hangs):
                    self.submit(*arrival)
                time.sleep(600)
            return [float(text) for text in completions]

        self.batcher = Batcher(reward_of({"source": score, "timeout": 0.3}))

    def submit(self, name, *texts):
        """A text is a completion, perhaps after its prompt and a colon."""
        answers = [Completion(name + text.rpartition(":")[0], text.rpartition(":")[2], [], {}) for text in texts]
        before = self.hangs - bool(self.hangs)  # a hang in progress counts
        self.replies[name] = self.batcher.submit(answers)
        self.replies[name].add_done_callback(lambda _: self.waited.update({name: self.hangs - before}))

    def run(self):
        self.batcher.run(lambda: self.batcher.waiting > 0)
        return {
            name: [s.total for s in reply.result(0)] for name, reply in self.replies.items() if not reply.cancelled()
        }


@pytest.mark.parametrize("order", [1, -1])
def test_a_hung_group_delays_a_request_of_its_own_batch_by_at_most_two_time_limits(order):
    clients = Hanging()
    for request in [("hung", *["hang"] * 8, "other:3"), ("sound", "1", "2")][::order]:
        clients.submit(*request)
    assert clients.run() == {"hung": [*[None] * 8, 3], "sound": [1, 2]}
    assert clients.waited["sound"] <= 2 and clients.hangs == 3


def test_later_requests_pass_one_with_many_hung_samples_which_loses_no_other():
    clients = Hanging()
    clients.submit("hung", *["hang", "1"] * 4)
    clients.arrivals = {1: ("first", "5"), 3: ("second", "6")}
    assert clients.run() == {"hung": [None, 1] * 4, "first": [5], "second": [6]}
    assert clients.waited["first"] <= 2 and clients.waited["second"] == 1


def test_no_more_time_is_spent_on_a_client_that_has_left():
    clients = Hanging()
    clients.submit("gone", *["hang", "1"] * 4)
    clients.batcher.run(lambda: clients.hangs < 2)
    clients.replies["gone"].cancel()
    clients.submit("sound", "1")
    assert clients.run() == {"sound": [1]}
    assert clients.hangs == 2


@pytest.mark.parametrize("origin", ["https://example.com", "null", "own"])
def test_a_web_page_cannot_have_anything_scored(origin):
    calls = []
    with served(lambda completions: calls.append(completions) or [1]) as client:
        headers = {"Origin": str(client.base_url) if origin == "own" else origin, "Content-Type": "text/plain"}
        body = '{"response": ["page"], "query": ["page"]}'
        assert [client.post(path, content=body, headers=headers).status_code for path in ("/", "/get_reward")] == [
            403
        ] * 2
        assert client.get("/health", headers=headers).status_code == 403
        preflight = client.options("/", headers=headers | {"Access-Control-Request-Method": "POST"})
        assert preflight.is_error and "access-control-allow-origin" not in preflight.headers
        assert client.post("/", json={"response": ["program"]}).json()["score"] == [1]
    assert calls == [["program"]]


def test_replies_on_a_kept_connection_are_not_held_back():
    with served("number") as client:
        for _ in range(2):
            assert client.post("/", json={"response": ["7"], "tgt": [7]}).json()["score"] == [1]
        [connection] = client.web.server_state.connections
        assert connection.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


HEAD = b"POST / HTTP/1.1\r\nHost: here\r\nContent-Length: 4000\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "trickle"),
    [
        (b"", b""),
        (HEAD[:20], b""),
        (HEAD + b"{", b""),
        (HEAD, b" "),
        (b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n" + HEAD, b""),
    ],
    ids=["silent", "head", "body", "trickle", "second request"],
)
def test_a_stalled_request_is_closed(monkeypatch, start, trickle):
    monkeypatch.setattr("burnish.web._REQUEST_SECONDS", 0.2)
    with served("number") as client, socket.create_connection(("127.0.0.1", client.base_url.port), 0.05) as stalled:
        stalled.sendall(start)
        for _ in range(400):
            try:
                with suppress(TimeoutError):
                    stalled.sendall(trickle)
                    if not stalled.recv(1000):
                        break
            except ConnectionError:
                break
        else:
            pytest.fail("The connection is still open.")


def test_waiting_for_a_score_is_no_stall(monkeypatch):
    monkeypatch.setattr("burnish.web._REQUEST_SECONDS", 1.0)
    with served(lambda completions: time.sleep(1.2) or [1]) as client:
        assert client.post("/", json={"response": ["a"]}).json()["score"] == [1]


def test_think_answer_takes_other_tools_end_tokens_and_a_tag_that_the_prompt_opened():
    ends = ["", "</s>", "<|im_end|>\n", "<|im_end|><|endoftext|><|endoftext|>", "<eos><pad>", "<|stop_7|>"]
    ends.append("<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>")
    reply = "hm</think><answer>7</answer>"
    cases = [(*pair, 1) for end in ends for pair in (("Q", f"<think>{reply}{end}"), ("Q<think>\n", reply + end))]
    cases += [("Q", reply, 0), ("Q<think>", f"{reply}</s>More</s>", 0), ("Q<think>", reply.replace("7", "8"), 0)]
    prompts, texts, expected = map(list, zip(*cases, strict=True))
    queries, labels = [prompt + text for prompt, text, _ in cases], ["7"] * len(cases)
    with served("think_answer") as client:
        paddlenlp = client.post("/", json={"src": prompts, "response": texts, "tgt": labels}).json()
        openrlhf = client.post("/get_reward", json={"prompts": prompts, "query": queries, "labels": labels}).json()
    assert paddlenlp["score"] == openrlhf["rewards"] == expected


def test_openrlhf_gets_a_number_for_a_part_that_does_not_apply():
    def short(completions):
        return [None if "?" in text else 0.5 for text in completions]

    with served("number", short) as client:
        reply = client.post("/get_reward", json={"query": ["7", "7?"], "labels": [7, 7]}).json()
    assert (reply["rewards"], reply["extra_logs"]) == ([1.5, 1], {"number": [1, 1], "short": [0.5, 0]})


def test_a_served_rule_gives_the_local_verdicts_with_their_time_outs():
    cases = [(r"\boxed{9^{9^{9^{9}}}}", 5), (r"\boxed{2.5}", CommaCell("2,5")), (r"\boxed{2}", 5), ("5", 5)]
    with served({"source": "boxed", "timeout": 0.5}) as client, closing(reward_of(str(client.base_url))) as remote:
        scores = remote.score([Completion("Q", text, [], {"answer": gold}) for text, gold in cases])
    assert [score.total for score in scores] == [0, 1, 0, 0]
    assert [score.timed_out for score in scores] == [True, False, False, False]
    assert [score.no_answer for score in scores] == [False, False, False, True]


def test_the_code_protocol_sends_the_last_block_and_needs_every_test_to_pass():
    requests, results = [], {"right\n": [1, 1], "partly\n": [1, 0], "crash\n": [-4], "": []}

    def verifier(request):
        requests.append(request)
        return 200, {"result": results[request["generation"]], "metadata": []}

    texts = [f"```python\ndraft\n```\nBetter:\n```python\n{name}\n```" for name in ("right", "partly", "crash")]
    columns = {"test_cases": '{"inputs": ["1", "2"], "outputs": ["2", "4"]}'}
    with scripted(verifier) as url, closing(reward_of({"source": url, "protocol": "code"})) as reward:
        scores = reward.score([Completion("Q", text, [], columns) for text in (*texts, "No code.")])
    assert [score.total for score in scores] == [1, 0, 0, 0]
    assert all(request["in_outs"] == {"inputs": ["1", "2"], "outputs": ["2", "4"]} for request in requests)
