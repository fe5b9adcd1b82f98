"""Log-probabilities of chosen tokens, without holding all logits at once."""

from collections.abc import Iterable

import torch
from torch import Tensor

Picked = tuple[list[float], list[bool]]

_CPU_SLICE_ELEMENTS = 2**21  # stays in the processor's cache


def target_logprobs(chunks: Iterable[Tensor], rows: Tensor, targets: Tensor) -> Picked:
    """For each (row, target): its log-probability, and whether it is that row's first choice.

    `chunks` are consecutive rows of logits. A row may have several targets.
    """
    picked = torch.zeros(len(rows), dtype=torch.float32, device=rows.device)
    log_totals, first_choices = [], []
    done = 0
    for logits in chunks:
        local = (rows - done).clamp(0, len(logits) - 1)
        chosen = logits[local.to(logits.device), targets.to(logits.device)]
        picked = torch.where(rows >= done, chosen.to(picked), picked)
        step = max(1, _CPU_SLICE_ELEMENTS // logits.shape[1]) if logits.is_cpu else len(logits)
        for part in logits.split(step):
            part = part.float()
            first_choices.append(first_choice(part))
            log_totals.append(part.logsumexp(-1))
        done += len(logits)
    logprobs = picked - torch.cat(log_totals).to(rows.device)[rows]
    return logprobs.tolist(), (torch.cat(first_choices).to(rows.device)[rows] == targets).tolist()


def first_choice(logits: Tensor) -> Tensor:
    """argmax of float32 logits. On a CPU, NumPy's is vectorised and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
