"""What the contract tests run on: a method, a tiny random model, and made-up tokens."""

import random
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from kv_lm_eval.engine import Engine, Request
from kv_lm_eval.methods import Compressor, Method, Setting
from kv_lm_eval.methods.setting import build_method, split_setting
from kv_lm_eval.suites.reference import Kept

VOCABULARY = 260


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(f"{count}-{seed}").choices(range(4, VOCABULARY), k=count)


def distinct_tokens(count: int, seed: int = 0) -> list[int]:
    """Equal tokens may tie in the first layer, and rounding then decides which is kept."""
    return random.Random(f"{count}-{seed}").sample(range(4, VOCABULARY), count)


def close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def byte_tokenizer() -> Any:
    """One token per byte. It adds BOS, and so does its chat template."""
    names = ["<pad>", "<s>", "</s>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return wrapped


@cache
def _tiny_engine() -> Engine:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 8}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_key_value_heads=2, initializer_range=0.15, max_position_embeddings=4096, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Engine(AutoModelForCausalLM.from_config(config).eval(), byte_tokenizer())


@dataclass(frozen=True)
class Subject:
    """A method with its parameters, but no size."""

    text: str

    @property
    def engine(self) -> Engine:
        return _tiny_engine()

    @property
    def method(self) -> Method:
        return build_method(*split_setting(self.text))

    def at(self, budget: int, **changes: Any) -> Setting:
        if not isinstance(method := self.method, Compressor):
            return Setting(method)
        name, parameters = split_setting(self.text)
        parameters = {method.aliases.get(parameter, parameter): value for parameter, value in parameters.items()}
        return Setting.create(name, **(parameters | changes | {"skip_layers": ()}), budget=budget)

    def kept(self, request: Request, setting: Setting) -> Kept:
        return self.engine.kept_positions([request], [setting])[0][0]

    def logprobs(self, request: Request, setting: Setting) -> list[float]:
        return self.engine.score([request], [setting])[0][0].token_logprobs
