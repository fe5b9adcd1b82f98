"""Every architecture is exact or refused by name, as the docs' table says."""

import pytest
import torch
import transformers
from architectures import MODEL_TYPES, tiny_architecture
from census import listed, verdict

from kv_lm_eval import Engine, Request
from kv_lm_eval.suites.contract import close, stock_logprobs, tokens


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_architecture_is_silently_wrong(model_type):
    version, verdicts = listed()
    if model_type not in verdicts:
        pytest.skip("newer than the table; run tests/census.py")
    found = verdict(model_type)
    assert found == verdicts[model_type] or version != transformers.__version__


@pytest.mark.parametrize("model_type", ["jamba", "zamba", "qwen3_5_text", "lfm2"])
def test_a_hybrid_keeps_its_state_in_16_bits(model_type):
    model = tiny_architecture(model_type).to(torch.bfloat16)
    [[score]] = Engine(model).score([Request(tokens(100), tokens(20))], ["dense"])
    close(score.token_logprobs, stock_logprobs(model, tokens(100), tokens(20)), 0.3)
