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


def checksum(tensor: Any, dtype: str) -> int:
    """The sum of its bits in the model's type, since vLLM holds some tensors in float32 whatever that type is."""
    import torch

    values = tensor.data.to(getattr(torch, dtype))
    return int(values.view(torch.int32 if values.element_size() == 4 else torch.int16).sum(dtype=torch.int64))


def _divisors(temperatures: Any) -> Any:
    """A greedy request's log-probs are at 1."""
    return temperatures.masked_fill(temperatures <= 0, 1.0)[:, None]


class Extension:
    """Mixed into each of vLLM's workers."""

    model_runner: Any
    reload_weights: Any

    def burnish_temper_logprobs(self) -> None:
        """vLLM's log-probs come before the temperature or after top-p. This puts them between, as the trainer's are."""
        sampler = self.model_runner.sampler
        if hasattr(sampler, "sampling_states"):  # the second model runner's, which reads the logits after the draw
            draw = sampler.sample

            def sample(logits: Any, rows: Any, *others: Any, **named: Any) -> Any:
                drawn = draw(logits, rows, *others, **named)
                logits.div_(_divisors(sampler.sampling_states.temperature.gpu[rows.long()]))
                return drawn

            sampler.sample = sample
            return
        forward, plain = sampler.forward, sampler.compute_logprobs

        def tempered(logits: Any, sampling_metadata: Any, *others: Any, **named: Any) -> Any:
            if (temperatures := sampling_metadata.temperature) is not None:
                sampler.compute_logprobs = lambda raw: plain(raw / _divisors(temperatures))
            try:
                return forward(logits, sampling_metadata, *others, **named)
            finally:
                sampler.compute_logprobs = plain  # for a prompt's log-probs

        sampler.forward = tempered

    def burnish_reload(self, folder: str) -> None:
        """On a CPU, products use packed weights. vLLM's reload packs neither experts nor a tied output layer anew."""
        modules = list(self.model_runner.get_model().modules())
        for module in modules:
            if hasattr(module, "w13_weight") and module.w13_weight.is_cpu:
                module.quant_method.moe_kernel = None  # as at the first load
        self.reload_weights(weights_path=folder)
        embeddings = [module.weight for module in modules if type(module).__name__ == "VocabParallelEmbedding"]
        for module in modules:
            if type(module).__name__ == "ParallelLMHead" and any(module.weight is table for table in embeddings):
                module.quant_method.process_weights_after_loading(module)

    def burnish_checksums(self, names: list[str], dtype: str) -> dict[str, tuple[int, int]]:
        """The sum of the bits and the size of each tensor that vLLM has not fused or packed away."""
        model = self.model_runner.get_model()
        held = dict(model.named_parameters()) | dict(model.named_buffers())
        present = [name for name in names if name in held and held[name].numel()]
        return {name: (checksum(held[name], dtype), held[name].numel()) for name in present}

    def burnish_adapter_checksums(self, number: int, dtype: str) -> dict[str, int]:
        """From the slot that the layers multiply by. A fused layer has one slice for each of its parts."""
        manager, found = self.model_runner.lora_manager._adapter_manager, {}
        slot = manager.lora_index_to_id.index(number)
        for name, layer in manager.modules.items():
            parts = manager.packed_modules.get(name, [name])
            for half in ("A", "B"):
                slices = getattr(layer, f"lora_{half.lower()}_stacked", None)
                if isinstance(slices, tuple) and len(slices) == len(parts):
                    for part, values in zip(parts, slices, strict=True):
                        found[f"{part}.lora_{half}.default.weight"] = checksum(values[slot], dtype)
        return found


class Server:
    def start(self, options: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(**options, worker_extension_cls="burnish_vllm.Extension")
        self._adapter: Any = None
        self._asleep = False
        self._tops: dict[str, int] = {}  # for each running request, how many of the likeliest tokens it wants
        self._llm.collective_rpc("burnish_temper_logprobs")
        self._check_temperature()

    def _check_temperature(self) -> None:
        """That rests on vLLM's insides, so a version that has changed them must not pass unseen."""
        settings = [{"temperature": temperature, "logprobs": 20} for temperature in (1.0, 0.25)]
        spreads = []
        for output in self._generate([0], settings):
            top = sorted((entry.logprob for entry in output.outputs[0].logprobs[0].values()), reverse=True)[:20]
            spreads.append(top[0] - top[-1])
        if spreads[1] < 2 * spreads[0]:
            raise RuntimeError("this version's log-probs ignore the temperature. Use rollout.engine=builtin")

    def _awake(self) -> Any:
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False
        return self._llm

    def sleep(self) -> None:
        self._llm.sleep(level=1)
        self._asleep = True

    def reload(self, folder: str) -> None:
        self._awake().collective_rpc("burnish_reload", args=(folder,))
        self._reset_prefix_cache()

    def _reset_prefix_cache(self) -> None:
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, which the old weights filled")

    def use_adapter(self, folder: str, number: int) -> None:
        """Each version has a new name, so no cache can serve an old one."""
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._awake().llm_engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"version-{number}", number, folder)
        self._awake().llm_engine.add_lora(self._adapter)
        self._reset_prefix_cache()

    def matches(self, written: dict[str, tuple[int, int]], dtype: str) -> dict[str, bool]:
        """Takes each tensor's checksum and size. Says of those that can be read back whether they are as written."""
        call, found = self._awake().collective_rpc, {}
        if self._adapter:  # each rank has a part or a copy, padded with zeros
            ranks = call("burnish_adapter_checksums", args=(self._adapter.lora_int_id, dtype))
            copies = [count for count in range(1, len(ranks) + 1) if len(ranks) % count == 0]
            for name in written.keys() & ranks[0].keys():
                found[name] = sum(sums[name] for sums in ranks) in [written[name][0] * count for count in copies]
            return found
        # A weight is whole on every rank, or split so that the sums add up. A vocabulary is padded with zeros.
        ranks = call("burnish_checksums", args=(list(written), dtype))
        for name, (first, held) in ranks[0].items():
            expected, size = written[name]
            if held >= size:
                found[name] = first == expected
            elif sum(sums[name][1] for sums in ranks) == size or "embed" in name:
                found[name] = sum(sums[name][0] for sums in ranks) == expected
        return found

    def abort(self, names: list[str]) -> None:
        self._llm.llm_engine.abort_request([name for name in names if self._tops.pop(name, None) is not None])

    def step(self, arrivals: list[tuple[str, list[int], dict[str, Any]]], over: list[str]) -> list[Any]:
        """For each request that went on: its name, its prompt's cached tokens, its new tokens and whether it ended."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine = self._awake().llm_engine
        self.abort(over)
        for name, ids, settings in arrivals:
            self._tops[name] = settings["logprobs"]
            params = SamplingParams(**settings, output_kind=RequestOutputKind.DELTA)
            engine.add_request(name, {"prompt_token_ids": ids}, params, lora_request=self._adapter)
        updates = []
        for output in engine.step():
            name, [completion] = output.request_id, output.outputs
            count = self._tops.pop(name) if output.finished else self._tops[name]
            steps = zip(completion.token_ids, completion.logprobs or (), strict=True)
            tokens = [(token, row[token].logprob, _likeliest(row, count)) for token, row in steps]
            updates.append((name, output.num_cached_tokens or 0, tokens, output.finished))
        return updates

    def _generate(self, ids: list[int], settings: list[dict[str, Any]]) -> list[Any]:
        """One token for each of the settings."""
        from vllm import SamplingParams

        params = [SamplingParams(max_tokens=1, detokenize=False, **keys) for keys in settings]
        prompts = [{"prompt_token_ids": ids} for _ in params]
        return self._awake().generate(prompts, params, lora_request=self._adapter, use_tqdm=False)

    def logprobs(self, ids: list[int]) -> list[float]:
        [output] = self._generate(ids, [{"prompt_logprobs": 0}])
        return [row[token].logprob for token, row in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


def _likeliest(row: dict[int, Any], count: int) -> list[tuple[int, float]]:
    return sorted(((token, entry.logprob) for token, entry in row.items()), key=lambda pair: -pair[1])[:count]


def _read(requests: SimpleQueue[str]) -> None:
    """The input closes when the caller ends in any way. vLLM's own processes end with this one."""
    with os.fdopen(os.dup(0)) as lines:
        for line in lines:
            requests.put(line)
    shutil.rmtree(Path(__file__).parent, ignore_errors=True)  # the caller's folder, with its copy of the weights
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    if os.fork():  # Ray kills an actor's children with it, and then nobody would remove the folder
        os._exit(0)
    waiting, server = SimpleQueue[str](), Server()
    threading.Thread(target=_read, args=(waiting,), daemon=True).start()
    with os.fdopen(int(sys.argv[1]), "w") as replies:
        while True:
            name, *arguments = json.loads(waiting.get())
            print(json.dumps(getattr(server, name)(*arguments)), file=replies, flush=True)
