"""Runs vLLM, and answers JSON lines. It imports nothing of Burnish, since vLLM may have its own environment."""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any


class Extension:
    """Mixed into each of vLLM's workers."""

    model_runner: Any

    def burnish_set_temperature(self, temperature: float) -> None:
        """Scales the logits themselves. Raw log-probs are then at the temperature and before top-p, as ours are."""
        for module in self.model_runner.get_model().modules():
            if type(module).__name__ == "LogitsProcessor":
                module.scale = vars(module).setdefault("burnish_scale", module.scale) / temperature

    def burnish_checksums(self, names: list[str]) -> dict[str, tuple[int, int]]:
        """The sum of the bits and the size of each weight that vLLM has not fused or packed away."""
        import torch

        return {
            name: (
                int(own.data.view(torch.int32 if own.element_size() == 4 else torch.int16).sum(dtype=torch.int64)),
                own.numel(),
            )
            for name, own in self.model_runner.get_model().named_parameters()
            if name in names and own.numel()
        }


class Server:
    def start(self, options: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm, self._adapter, self._asleep = (
            LLM(**options, worker_extension_cls="burnish_vllm.Extension"),
            None,
            False,
        )

    def _awake(self) -> Any:
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False
        return self._llm

    def sleep(self) -> None:
        self._llm.sleep(level=1)
        self._asleep = True

    def reload(self, folder: str) -> None:
        self._awake().collective_rpc("reload_weights", kwargs={"weights_path": folder})
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, which the old weights filled")

    def use_adapter(self, folder: str, number: int) -> None:
        """Each version has a new name, so no cache can serve an old one."""
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._awake().llm_engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"version-{number}", number, folder)

    def checksums(self, sizes: dict[str, int]) -> dict[str, int]:
        """A weight is whole on every rank, or split so that the sums add up. A vocabulary is padded with zeros."""
        ranks, found = self._awake().collective_rpc("burnish_checksums", args=(list(sizes),)), {}
        for name, (first, size) in ranks[0].items():
            if size >= sizes[name]:
                found[name] = first
            elif sum(own[name][1] for own in ranks) == sizes[name] or "embed" in name:
                found[name] = sum(own[name][0] for own in ranks)
        return found

    def _generate(self, prompts: list[list[int]], settings: list[dict[str, Any]], temperature: float) -> list[Any]:
        from vllm import SamplingParams

        self._awake().collective_rpc("burnish_set_temperature", args=(temperature,))
        inputs, parameters = [{"prompt_token_ids": ids} for ids in prompts], [SamplingParams(**own) for own in settings]
        return self._llm.generate(inputs, parameters, lora_request=self._adapter, use_tqdm=False)

    def sample(self, prompts: list[list[int]], settings: list[dict[str, Any]], temperature: float) -> list[Any]:
        answers = (output.outputs[0] for output in self._generate(prompts, settings, temperature))
        return [
            [(token, row[token].logprob) for token, row in zip(a.token_ids, a.logprobs, strict=True)] for a in answers
        ]

    def logprobs(self, ids: list[int]) -> list[float]:
        [output] = self._generate([ids], [{"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}], 1.0)
        return [row[token].logprob for token, row in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


def _read(requests: SimpleQueue[str]) -> None:
    """The input closes when the caller ends in any way. vLLM's own processes end with this one."""
    with os.fdopen(os.dup(0)) as lines:
        for line in lines:
            requests.put(line)
    shutil.rmtree(Path(__file__).parent, ignore_errors=True)  # the caller's folder, with its copy of the weights
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    waiting, server = SimpleQueue[str](), Server()
    threading.Thread(target=_read, args=(waiting,), daemon=True).start()
    with os.fdopen(int(sys.argv[1]), "w") as replies:
        while True:
            name, *arguments = json.loads(waiting.get())
            print(json.dumps(getattr(server, name)(*arguments)), file=replies, flush=True)
