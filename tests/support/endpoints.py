"""An endpoint in this process, and replies that a test dictates."""

import asyncio
import queue
import threading
from contextlib import contextmanager

import openai

from burnish.endpoint.server import Server
from burnish.endpoint.services import ModelService
from burnish.sampling.samples import SamplingParams
from burnish.web import listen, url_of


@contextmanager
def client_of(sampler):
    started, done = queue.SimpleQueue(), threading.Event()

    async def serve(_):
        service, listener = ModelService(sampler, SamplingParams(max_new_tokens=400)), listen("127.0.0.1", 0)
        server = Server(listener, "org/tiny", lambda _: service)
        started.put(url_of(listener))
        await asyncio.to_thread(done.wait)
        await server.stop()

    thread = threading.Thread(target=sampler.run, args=([None], serve))
    thread.start()
    try:
        with openai.OpenAI(base_url=f"{started.get(timeout=30)}/v1", api_key="any", max_retries=0) as client:
            yield client
    finally:
        done.set()
        thread.join()


def dictate(monkeypatch, sampler, *replies):
    """Each new request gets the next reply, a token at a time. Returns a list that gathers their samples."""
    waiting, samples, ids = list(replies), [], {}

    def step(requests):
        for request in requests:
            if request not in ids:
                ids[request] = sampler.template.encode(waiting.pop(0)).tolist()
                samples.append(request.sample)
            request.append(ids[request].pop(0), -1.0)

    monkeypatch.setattr(sampler._backend, "step", step)
    return samples
