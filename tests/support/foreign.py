"""Jobs and files as the other tools' users have them."""

import json
import os
import pickle
import shlex
from pathlib import Path

import torch

from burnish.compat.dialects import read_job
from burnish.compat.overrides import to_config
from burnish.observe.terminal import muted

from support import tiny

PADDLENLP = {
    **{"rl_algorithm": "grpo", "actor_model_name_or_path": "org/actor", "reward_model_name_or_path": "org/reward"},
    **{"train_datasets": "PKU-SafeRLHF/train", "eval_datasets": "PKU-SafeRLHF/test", "ptx_datasets": "alpaca"},
    **{"use_rm_server": True, "reward_server": "http://127.0.0.1:8048", "output_dir": "out", "logging_dir": "vdl_log"},
    **{"max_steps": 17, "per_device_prompt_batch_size": 2, "per_device_train_batch_size": 2, "top_p": 0.8},
    **{"learning_rate": 2e-6, "min_learning_rate": 2e-7, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03},
    **{
        "normalize_reward": 1,
        "normalize_advantage": 1,
        "kl_coeff": 0.02,
        "ptx_coeff": 16.0,
        "critic_weight_decay": 0.01,
    },
    **{"bf16": 1, "recompute": 1, "tensor_parallel_degree": 8, "sharding": "stage1", "sharding_parallel_degree": 1},
    **{"offload_level": "freeze_model optimizer train_model", "use_fusemt": 1, "do_eval": 0},
}
PADDLE_YAML = """
rl_algorithm: "grpo"  # with comments, and with numbers that YAML takes for text
actor_model_name_or_path: org/actor
reward_model_name_or_path: ""
use_rm_server: true
reward_server: http://127.0.0.1:8731
train_datasets: sums/train.jsonl
eval_datasets: sums/test.jsonl
output_dir: out
report_to: none
rollout_quant_type: ""
amp_custom_white_list: [matmul]
global_batch_size: 8
global_mini_batch_size: -1
global_gen_batch_size: -1
rollout_n: 4
per_device_train_batch_size: 2
max_prompt_len: 100
max_dec_len: 300
max_length: 400
learning_rate: 3e-7
lr_scheduler_type: constant
kl_coeff: 0.0
kl_loss_coeff: 0.002
clip_range_ratio_high: 0.25
ignore_save_lr_and_optim: true
"""
_PADDLE_OFFLINE = {"model_name_or_path": "org/base", "output_dir": "out", "warmup_steps": 1, "fp16_opt_level": "O2"}
_PADDLE_OFFLINE |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "unified_checkpoint": True}
PADDLE_SFT = _PADDLE_OFFLINE | {"dataset_name_or_path": "chats", "src_length": 64, "max_length": 128}
PADDLE_PAIRS = _PADDLE_OFFLINE | {"train_dataset_path": "pairs.jsonl", "dev_dataset_path": "pairs.jsonl"}
PADDLE_PAIRS |= {"max_seq_len": 64, "max_prompt_len": 32, "do_eval": True, "evaluation_strategy": "epoch"}
SAFE_RLHF = {
    **{
        "model_name_or_path": "org/gpt2",
        "train_datasets": [["PrefOnlyRewardJSON01", {"proportion": 1.0, "path": "a.json"}]],
    },
    **{
        "eval_datasets": [["PrefOnlyRewardJSON02", {"proportion": 1.0, "path": "b.json"}]],
        "need_eval": True,
        "epochs": 2,
    },
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "lm_coef": 0.01, "regularization": 0.001},
    **{
        "normalizer_type": "ExponentialMovingAverage",
        "normalizer_momentum": 0.9,
        "lr_warmup_ratio": 0.03,
        "bf16": True,
    },
    **{
        "zero_stage": 3,
        "save_16bit": True,
        "output_dir": "out",
        "log_dir": "out",
        "log_project": "lm",
        "log_run_name": "one",
    },
    **{"device": {"type": "torch.device"}, "deepspeed_config": None, "gradient_checkpointing": True},
}


def colossal(flags):
    return shlex.split(f'-d math.jsonl -b vllm -rt boxed -s "Box it: x=\\\\boxed{{}}" -p "Math Profile" -ei -5 {flags}')


def write_json(name, values):
    Path(name).write_text(json.dumps(values))
    return name


PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"abcdefghijklmnopqrstuvwxyz .?"]
PIECES += ["ab", "abc", "bcd", " a", "abcde", "yes", "\n\n", "中", "中文", "(*", "\\", "]-"]
SHAPE = {
    "vocab_size": len(PIECES),
    "num_layers": 2,
    "dim_model": 24,
    "dim_ff": 40,
    "num_heads": 4,
    "num_kv_heads": 2,
    "dim_head": 8,
}


def cpm_files(**settings):
    Path("vocabs.txt").write_text("".join(json.dumps(piece) + "\n" for piece in PIECES) + "\n")
    return ["--model-config", write_json("cpm.json", SHAPE | settings), "--vocab", "vocabs.txt"]


def cpm_weights():
    torch.manual_seed(0)
    shapes = {"input_embedding": (len(PIECES), 24), "lm_head": (len(PIECES), 24), "encoder.output_layernorm": (24,)}
    layer = {"self_att.layernorm_before_attention": (24,), "ffn.layernorm_before_ffn": (24,), "ffn.ffn.w_out": (24, 40)}
    layer |= {
        "ffn.ffn.w_in.w_0": (40, 24),
        "ffn.ffn.w_in.w_1": (40, 24),
        "self_att.self_attention.attention_out": (24, 32),
    }
    layer |= {f"self_att.self_attention.project_{name}": (rows, 24) for name, rows in (("q", 32), ("k", 16), ("v", 16))}
    shapes |= {f"encoder.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return {f"{name}.weight": 0.3 * torch.randn(shape) + (len(shape) == 1) for name, shape in shapes.items()}


def binary_dataset(folder, records, block=512):
    blocks = [b""]
    for content in map(pickle.dumps, records):
        record = b"\x1f" + len(content).to_bytes(4, "little") + content
        blocks += [b""] * (len(blocks[-1]) + len(record) > block)
        blocks[-1] += record
    Path(folder).mkdir()
    Path(folder, "part").write_bytes(b"".join(own.ljust(block, b"\0") for own in blocks))
    entries = [{"file_name": "part", "block_size": block, "mask": False}, {"file_name": "gone", "mask": True}]
    Path(folder, "meta.bin").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return folder


def job_of(dialect, job, *words):
    return read_job(dialect, [*([write_json("job.json", job)] if isinstance(job, dict) else job), *words])


def translate(dialect, job, *words):
    with muted():
        return to_config(*job_of(dialect, job, *words))


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def metrics_of(run):
    return tiny.read_jsonl(Path(run, "metrics.jsonl"))


def succeed(done):
    assert done.code == 0, done.err
    return done
