"""Runs a token classifier, such as LLMLingua-2's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kv_lm_eval.engine.batching import chunked
from kv_lm_eval.engine.limits import pass_tokens
from kv_lm_eval.engine.overrides import cpu_linears, overriding


@torch.no_grad()
def keep_probabilities(model: Any, tokenizer: Any, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Each token's probability of class 1. Texts of like length share a pass."""
    found, linears = {}, cpu_linears(model)
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    for together in chunked(order, (lambda index: len(texts[index]), pass_tokens(model.device))):
        rows = [torch.tensor([tokenizer.cls_token_id, *texts[index], tokenizer.sep_token_id]) for index in together]
        ids = pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        with overriding(linears):
            logits = model(input_ids=ids.to(model.device), attention_mask=mask.to(model.device)).logits
        for index, row in zip(together, logits.float().softmax(-1)[..., 1].cpu().numpy(), strict=True):
            found[index] = row[1 : 1 + len(texts[index])]
    return [found[index] for index in range(len(texts))]
