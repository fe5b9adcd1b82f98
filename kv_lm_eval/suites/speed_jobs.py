"""The generation jobs that speed is measured on, by `kv-eval selftest` and by the benchmarks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import transformers

if TYPE_CHECKING:
    from kv_lm_eval.engine import Engine

Prompts = list[list[int]]


@dataclass(frozen=True)
class Job:
    lengths: Sequence[int]  # of its prompts
    new_tokens: int
    settings: Sequence[str]
    brief_prompts: int  # how many of them a quick look takes
    samples: int = 1  # replies to each prompt

    def first(self, prompts: int) -> "Job":
        return replace(self, lengths=self.lengths[:prompts])

    @property
    def generated_tokens(self) -> int:
        return len(self.lengths) * self.samples * len(self.settings) * self.new_tokens

    def random_prompts(self, vocabulary: int = 32000) -> Prompts:
        return [torch.randint(vocabulary // 320, vocabulary, (length,)).tolist() for length in self.lengths]

    def seconds(self, engine: "Engine") -> float:
        """Runs it. Reading the last tokens back waits for the device."""
        from kv_lm_eval.engine import Request

        prompts = self.random_prompts(min(32000, engine.anatomy.vocabulary))
        requests = [Request(prompt, repeat=repeat) for prompt in prompts for repeat in range(self.samples)]
        start = time.perf_counter()
        engine.generate(
            requests, self.settings, max_new_tokens=self.new_tokens, eos_token_id=[], do_sample=self.samples > 1
        )
        return time.perf_counter() - start


def _grid(methods: str, budgets: Sequence[int]) -> list[str]:
    return ["dense", *(f"{method}:budget={budget}" for method in methods.split() for budget in budgets)]


JOBS = {
    "cpu-sweep": Job([1500] * 4, 16, _grid("snapkv streaming tova pyramidkv h2o", [749, 374, 187]), 1),
    "cpu-one": Job([1500] * 16, 128, ["snapkv:budget=374"], 2),
    "cpu-reasoning": Job(range(60, 154, 3), 512, ["knorm:budget=256:decode_interval=64"], 2),
    "gpu-sweep": Job([8192] * 8, 128, _grid("snapkv h2o streaming tova", [128, 256, 512, 1024, 2048]), 4),
    "gpu-one": Job([8192] * 32, 128, ["snapkv:budget=2048"], 8),
    # A stretch from the middle of long replies: the caches are full, and each is cut once.
    "gpu-reasoning": Job(range(936, 1024, 3), 128, ["rkv:budget=1024"], 3, samples=8),
}


def random_model(config: Any, device: str | torch.device, dtype: torch.dtype) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def shape_of_7b(layers: int = 32) -> Any:
    """Mistral-7B's, which are the defaults."""
    return transformers.MistralConfig(sliding_window=None, max_position_embeddings=131072, num_hidden_layers=layers)


def shape_of_135m() -> Any:
    """SmolLM2-135M's."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, max_position_embeddings=8192, **sizes)
