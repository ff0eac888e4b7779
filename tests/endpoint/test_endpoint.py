"""The endpoint, as OpenAI's own client sees it."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import openai
import pytest
import torch

from burnish.data.conversation import Conversation
from burnish.data.groups import TokenSequence

from support import tiny
from support.chat_templates import TOOLS
from support.completions import sampler_of
from support.endpoints import client_of, dictate

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "any", "messages": HELLO}
CALL = '<tool_call>{"name": "add", "arguments": {"x": "é"}}</tool_call>'


@pytest.fixture(scope="module")
def sampler(model_of):
    return sampler_of(tiny.load(model_of("llama"), longest=512))


@pytest.fixture(scope="module")
def client(sampler):
    with client_of(sampler) as client:
        yield client


@pytest.fixture(scope="module")
def stock(model_of):
    return tiny.transformers.AutoModelForCausalLM.from_pretrained(model_of("llama")).requires_grad_(False)


def streamed(client, **keys):
    with client.chat.completions.stream(**keys, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def test_a_greedy_reply_and_its_logprobs_are_transformers(client, sampler, stock):
    prompt = sampler.template.prompt_ids(Conversation(HELLO)).tolist()
    ids = stock.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()
    rows, own = tiny.logprobs_by_hand(stock, TokenSequence.from_parts(prompt, ids))
    response = client.chat.completions.create(**CHAT, temperature=0, max_tokens=12, logprobs=True, top_logprobs=3)
    [choice], entries = response.choices, response.choices[0].logprobs.content
    assert (choice.message.content, choice.finish_reason) == (sampler.template.decode(ids).strip(), "length")
    assert bytes(b for entry in entries for b in entry.bytes).decode(errors="replace") == sampler.template.decode(ids)
    assert [entry.logprob for entry in entries] == pytest.approx(own.tolist(), abs=1e-4)
    tops = [other.logprob for entry in entries for other in entry.top_logprobs]
    assert tops == pytest.approx(rows.topk(3).values.flatten().tolist(), abs=1e-4)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), 12)
    assert response.model == client.models.list().data[0].id == client.models.retrieve("org/tiny").id == "org/tiny"

    text = client.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=12, logprobs=2).choices[0]
    assert text.text == sampler.template.decode(ids)
    assert text.logprobs.token_logprobs == pytest.approx(own.tolist(), abs=1e-4)
    assert [len(top) for top in text.logprobs.top_logprobs] == [2] * 12


def test_a_seed_fixes_each_choice_streamed_or_not(client):
    keys = CHAT | {"n": 3, "seed": -5, "max_completion_tokens": 20, "logprobs": True, "stop": ["e", "ok"]}
    plain, stream = client.chat.completions.create(**keys), streamed(client, **keys)
    assert len({choice.message.content for choice in plain.choices}) == 3 and plain.usage == stream.usage
    for one, other in zip(plain.choices, stream.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert [entry.bytes for entry in one.logprobs.content] == [entry.bytes for entry in other.logprobs.content]
    unseeded = [client.chat.completions.create(**CHAT, max_tokens=20, extra_body={"min_tokens": 20}) for _ in range(2)]
    assert unseeded[0].choices != unseeded[1].choices


def test_completions_take_several_prompts_and_stream(client):
    keys = {"model": "any", "prompt": ["One", "Three"], "n": 2, "seed": 1, "echo": True}
    plain, texts = client.completions.create(**keys, extra_body={"min_tokens": 16}), [""] * 4
    for chunk in client.completions.create(**keys, extra_body={"min_tokens": 16}, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in plain.choices] and len(set(texts)) == 4
    assert [text[:3] for text in texts] == ["One", "One", "Thr", "Thr"]
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (4 + 6, 4 * 16)


@pytest.mark.parametrize("keys", [{"top_p": 0}, {"top_p": 1e-300}, {"temperature": 1e-300}, {"top_k": 1}])
def test_the_narrowest_settings_are_greedy(client, keys):
    greedy = client.chat.completions.create(**CHAT, max_tokens=8, temperature=0)
    assert client.chat.completions.create(**CHAT, max_tokens=8, extra_body=keys).choices == greedy.choices


@pytest.mark.parametrize("keys", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}])
def test_penalties_reach_the_sampler(client, keys):
    usual = CHAT | {"max_tokens": 16, "seed": 0}
    changed = client.chat.completions.create(**usual, extra_body=keys | {"top_k": 10**6})
    assert changed.choices != client.chat.completions.create(**usual).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_is_read(client, sampler, monkeypatch, stream):
    samples = dictate(monkeypatch, sampler, f"<think>Hm</think> Wait. {CALL}</s>", "It is 3.\nSTOP now")
    create = (lambda **keys: streamed(client, **keys)) if stream else client.chat.completions.create
    [choice] = create(**CHAT, tools=TOOLS).choices
    message, [called] = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm", "Wait.", "tool_calls")
    assert (called.function.name, json.loads(called.function.arguments)) == ("add", {"x": "é"})
    answer = {"role": "tool", "tool_call_id": called.id, "content": [{"type": "text", "text": "3</s>"}]}
    [choice] = create(model="any", messages=[*HELLO, message, answer], tools=TOOLS, stop="STOP").choices
    assert (choice.message.content, choice.finish_reason) == ("It is 3.", "stop")
    assert "<tool_response>\n3</s>\n" in sampler.template.decode(samples[1].prompt)  # which drops true special tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_without_parallel_calls_only_the_first_is_returned(client, sampler, monkeypatch, stream, parallel, count):
    dictate(monkeypatch, sampler, f"{CALL}{CALL}</s>")
    create = (lambda **keys: streamed(client, **keys)) if stream else client.chat.completions.create
    assert len(create(**CHAT, tools=TOOLS, parallel_tool_calls=parallel).choices[0].message.tool_calls) == count


def test_with_tool_choice_none_no_tool_is_offered(client, sampler, monkeypatch):
    samples = dictate(monkeypatch, sampler, f"{CALL}</s>")
    assert client.chat.completions.create(**CHAT, tools=TOOLS, tool_choice="none").choices[0].message.content == CALL
    assert "Adds." not in sampler.template.decode(samples[0].prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(client, sampler, monkeypatch, stream):
    samples, began = [], threading.Event()

    def endless(requests):
        samples.append(requests[0].sample)
        if not began.is_set():
            requests[0].append(70, -1.0)
        began.set()
        time.sleep(0.005)

    monkeypatch.setattr(sampler._backend, "step", endless)
    body = json.dumps(CHAT | {"stream": stream})
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        assert began.wait(30) and (not stream or connection.recv(12) == b"HTTP/1.1 200")
    deadline = time.monotonic() + 30
    while not samples[0].finished:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("keys", "param"),
    [
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        ({"max_tokens": 3, "min_tokens": 4}, "min_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"n": 129}, "n"),
        ({"temperature": "1"}, "temperature"),
        ({"stop": [""]}, "stop.0"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"messages": [HELLO[0] | {"tool_call_id": "1"}]}, "messages.0"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "messages"),
    ],
)
def test_what_would_be_ignored_or_is_wrong_is_refused(client, keys, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**CHAT, extra_body=keys)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_bad_requests_leave_the_server_running(client, monkeypatch):
    def status(route, content, **keys):
        response = http.post(f"{client.base_url}{route}", content=content, **keys)
        assert response.status_code == 200 or response.json()["error"]["message"]
        return response.status_code

    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{"}}]}
    with httpx.Client(trust_env=False) as http:
        bodies = ["{", "[]", "[" * 10**5, '{"prompt": "\\ud83d"}', '{"prompt": "a", "suffix": "b"}']
        bodies += ['{"prompt": [260], "stream": true}', '{"prompt": [[]]}', '{"prompt": "a", "top_p": NaN}']
        assert [status("completions", body) for body in bodies] == [400] * len(bodies)
        assert status("chat/completions", json.dumps({"messages": [*HELLO, called]})) == 400
        assert status("completions", " " * 4_000_001) == 413 and status("embeddings", "{}") == 404
        assert status("completions", '{"prompt": "a"}', headers={"Origin": "null"}) == 403
        monkeypatch.setattr("burnish.endpoint.server._MOST_RUNNING", 2)
        assert [status("completions", json.dumps({"prompt": "a", "n": n})) for n in (3, 2, 2)] == [429, 200, 200]


def test_the_command_prints_its_url_asks_for_its_token_and_ends_on_a_signal(llama, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    command = [sys.executable, "-m", "burnish", "endpoint", llama, "--port", "0", "--token-env", "KEY"]
    with subprocess.Popen([*command, "rollout.max_new_tokens=3"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:") and url.endswith("/v1")
            with openai.OpenAI(base_url=url, api_key="secret") as client:
                assert client.chat.completions.create(**CHAT, temperature=0).usage.completion_tokens == 3
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                process.send_signal(signal.SIGTERM)
                assert process.wait(30) == 0
        finally:
            process.kill()
