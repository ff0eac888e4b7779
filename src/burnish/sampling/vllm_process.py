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


class Extension:
    """Mixed into each of vLLM's workers."""

    model_runner: Any
    reload_weights: Any

    def burnish_set_temperature(self, temperature: float) -> None:
        """Scales the logits themselves. Raw log-probs are then at the temperature and before top-p, as ours are."""
        for module in self.model_runner.get_model().modules():
            if type(module).__name__ == "LogitsProcessor":
                module.scale = vars(module).setdefault("burnish_scale", module.scale) / temperature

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
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, which the old weights filled")

    def use_adapter(self, folder: str, number: int) -> None:
        """Each version has a new name, so no cache can serve an old one."""
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._awake().llm_engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"version-{number}", number, folder)
        self._awake().llm_engine.add_lora(self._adapter)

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

    def _generate(self, prompts: list[list[int]], settings: list[dict[str, Any]], temperature: float) -> list[Any]:
        from vllm import SamplingParams

        self._awake().collective_rpc("burnish_set_temperature", args=(temperature,))
        inputs, parameters = (
            [{"prompt_token_ids": ids} for ids in prompts],
            [SamplingParams(**keys) for keys in settings],
        )
        return self._llm.generate(inputs, parameters, lora_request=self._adapter, use_tqdm=False)

    def sample(self, prompts: list[list[int]], settings: list[dict[str, Any]], temperature: float) -> list[Any]:
        completions = (output.outputs[0] for output in self._generate(prompts, settings, temperature))
        steps = (zip(completion.token_ids, completion.logprobs, strict=True) for completion in completions)
        return [[(token, row[token].logprob) for token, row in pairs] for pairs in steps]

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
    if os.fork():  # Ray kills an actor's children with it, and then nobody would remove the folder
        os._exit(0)
    waiting, server = SimpleQueue[str](), Server()
    threading.Thread(target=_read, args=(waiting,), daemon=True).start()
    with os.fdopen(int(sys.argv[1]), "w") as replies:
        while True:
            name, *arguments = json.loads(waiting.get())
            print(json.dumps(getattr(server, name)(*arguments)), file=replies, flush=True)
