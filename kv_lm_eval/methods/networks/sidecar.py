"""LST's network, which turns a run of entries into one."""

import torch
from torch import Tensor, nn

from kv_lm_eval.methods.runs import gather_runs, run_means

WIDTH, MAX_RUN = 256, 32
_ROWS = 8192  # entries through the network at a time


class Sidecar(nn.Module):
    """One network serves all layers and heads. Untrained, it gives the run's mean at the run's mean norm."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.embed = nn.Linear(2 * head_dim, WIDTH)
        self.places = nn.Parameter(0.02 * torch.randn(MAX_RUN, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, activation="gelu", batch_first=True)
            for _ in range(2)
        )
        self.query = nn.Parameter(0.5 * torch.randn(1, 1, WIDTH))
        self.pool = nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.hidden, self.change = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * head_dim)
        nn.init.zeros_(self.change.weight)
        nn.init.zeros_(self.change.bias)
        self.gain = nn.Parameter(torch.tensor(0.1))

    def _change(self, runs: Tensor, outside: Tensor) -> Tensor:
        states = self.embed(runs) + self.places[: runs.shape[1]]
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=outside)
        pooled = self.pool(self.query.expand(len(runs), -1, -1), states, states, outside, need_weights=False)[0]
        return self.change(nn.functional.gelu(self.hidden(pooled[:, 0])))

    def forward(self, pairs: Tensor, edges: Tensor, longest: int) -> Tensor:
        """See runs.merge_runs."""
        pairs, lengths = pairs.float(), edges.diff()
        means = run_means(pairs, edges, longest)
        norms = run_means(pairs.unflatten(-1, (2, -1)).norm(dim=-1), edges, longest)
        if longest > MAX_RUN:  # average each run into as many parts as the network has places
            parts = edges[:-1, None] + torch.arange(MAX_RUN, device=edges.device) * lengths[:, None] // MAX_RUN
            pairs = run_means(pairs, torch.cat([parts.flatten(), edges[-1:]]), -(-longest // MAX_RUN))
            edges, longest = MAX_RUN * torch.arange(len(edges), device=edges.device), MAX_RUN
        runs, inside = gather_runs(pairs, edges, longest)
        outside, step = (~inside).expand(runs.shape[:4]).flatten(0, 2), _ROWS // longest
        changes = map(self._change, runs.flatten(0, 2).split(step), outside.split(step))
        moved = (means + self.gain * torch.cat(list(changes)).view_as(means)).unflatten(-1, (2, -1))
        projected = (moved * norms[..., None] / (moved.norm(dim=-1, keepdim=True) + 1e-8)).flatten(-2)
        return torch.where(lengths[:, None] == 1, means, projected)


def untrained(head_dim: int, seed: int = 0) -> Sidecar:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Sidecar(head_dim)
