"""The Triton back end against the PyTorch one: on a GPU where there is one, otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_engine import Lopsided
from tiny import tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.engine.kernels import AttentionRule, named_backend
from kv_lm_eval.suites.contract import close, tokens

triton_backend = pytest.importorskip("kv_lm_eval.engine.kernels.triton_backend")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RULES = [AttentionRule(0.3), AttentionRule(0.3, softcap=1.5), AttentionRule(0.3, window=70)]
RULES += [AttentionRule(0.3, sinks=torch.arange(6.0, device=DEVICE))]


def random_qkv(dtype):
    """Strided as a model's are, with a group of 3 and a head size that is no power of two."""
    torch.manual_seed(0)
    return [torch.randn(2, 150, heads, 24, device=DEVICE).to(dtype).transpose(1, 2) for heads in (6, 2, 2)]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("last", "dtype"), [(150, torch.float32), (33, torch.float16), (1, torch.float32)])
def test_column_sums(rule, last, dtype, monkeypatch):
    monkeypatch.setattr(triton_backend, "_KEYS_PER_PART", 128)  # so that these few keys are split too
    q, k, _ = random_qkv(dtype)
    ours, reference = (named_backend(name).column_sums(q[:, :, -last:], k, rule) for name in ("triton", "pytorch"))
    close(ours, reference)


@pytest.mark.parametrize("rule", RULES[1:])
def test_prefill_with_a_softcap_or_window(rule):
    ours, reference = (named_backend(name).causal(*random_qkv(torch.float32), rule) for name in ("triton", "pytorch"))
    close(ours, reference)


@pytest.mark.parametrize("name", ["llama", "gemma2", "mistral-sliding", "gpt_oss"])
def test_the_whole_engine(name, monkeypatch):
    monkeypatch.setattr(triton_backend, "_PART_LENGTHS", (32, 32))  # so that these short runs are split too
    model = tiny_model(
        name, num_hidden_layers=2, **({"layer_types": None} if name in ("gemma2", "gpt_oss") else {})
    ).to(DEVICE)
    settings = ["dense", "pyramidkv:budget=1", Setting(Lopsided(), budget=9), "simcalkv_keepkv:budget=9"]
    settings = settings if name == "llama" or DEVICE == "cuda" else settings[2:]  # the interpreter is slow
    requests = [Request(tokens(80), tokens(11)), Request(tokens(80), [*tokens(11)[:4], 7, 8]), Request([5], [6])]
    ours, reference = Engine(model, backend="triton"), Engine(model, backend="pytorch")
    for row, expected in zip(ours.score(requests, settings), reference.score(requests, settings), strict=True):
        close([score.token_logprobs for score in row], [score.token_logprobs for score in expected])
    options = {"max_new_tokens": 40 if DEVICE == "cuda" else 4, "eos_token_id": list(range(30))}
    assert ours.generate(requests, settings, **options) == reference.generate(requests, settings, **options)


def test_the_kernels_compile_for_real_gpus():
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("compiled") >= 12
