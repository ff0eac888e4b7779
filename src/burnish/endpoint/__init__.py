"""A sampler behind OpenAI's HTTP API. It needs the extra `serve`."""
