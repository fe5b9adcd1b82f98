from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from kv_lm_eval.methods.base import Entries, Layer
from kv_lm_eval.methods.budget import Budget
from kv_lm_eval.methods.checkpoints import Learned
from kv_lm_eval.methods.facts import ModelFacts
from kv_lm_eval.methods.lazy import torch
from kv_lm_eval.methods.mean import Mean
from kv_lm_eval.methods.runs import merge_runs


@dataclass(frozen=True, kw_only=True)
class LST(Mean, Learned):
    """Merges each run into one entry with a small network, trained by `kv-eval train-lst` (Js-Hwang1/LST).

    Runs are cut to meet the budget exactly, and new tokens keep their true positions; the original does neither.
    """

    name = "lst"
    command = "train-lst"

    untrained: bool = False

    def for_model(self, model: ModelFacts) -> Self:
        return replace(self, checkpoint=None, weights=None) if self.untrained else super().for_model(model)

    def compress(self, layer: Layer, budget: Budget) -> Entries:
        return merge_runs(layer, budget, _network(self, layer.keys.shape[-1], layer.keys.device))


@lru_cache(maxsize=16)
def _network(method: LST, head_dim: int, device: "torch.device") -> "torch.nn.Module":
    from kv_lm_eval.methods.networks.sidecar import untrained

    network = untrained(head_dim).to(device).eval()
    if not method.untrained:
        network.load_state_dict(method.tensors(device))
    return network
