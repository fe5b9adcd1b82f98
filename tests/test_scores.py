"""What each scoring method keeps, against its formula written out plainly for one head at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from plain_layer import cut, kept_by_head, plain_layer

from kv_lm_eval import Setting
from kv_lm_eval.methods import Budget
from kv_lm_eval.methods.rotation import Rotation

LENGTH, WIDTH, SCALE = 60, 8, 0.5
FREQUENCIES = (1.0, 0.1, 0.01, 0.001)


@pytest.fixture(scope="module")
def layer():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(1, heads, LENGTH, WIDTH, generator=generator) for heads in (6, 3, 3))
    draws = torch.rand(1, 3, LENGTH, generator=generator)
    return plain_layer(queries, keys, values, SCALE, draws, Rotation(FREQUENCIES))


def heads(layer):
    """Each KV head's queries (group, n, d), keys and values (n, d)."""
    return zip(layer.queries[0].split(2), layer.keys[0], layer.values[0], strict=True)


def top(scores, total, sinks=0, recent=0):
    """`scores` starts after the sinks."""
    best = scores[: LENGTH - sinks - recent].topk(total - sinks - recent).indices + sinks
    return [*range(sinks), *sorted(best.tolist()), *range(LENGTH - recent, LENGTH)]


def rotation_matrix(position):
    angles = position * torch.tensor(FREQUENCIES)
    cos, sin = angles.cos().diag(), angles.sin().diag()
    return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])


def unrotated(vectors):
    """(..., LENGTH, d)."""
    undoing = torch.stack([rotation_matrix(-position) for position in range(LENGTH)])
    return torch.einsum("nij,...nj->...ni", undoing, vectors)


@pytest.mark.parametrize(
    ("setting", "formula"),
    [
        ("knorm", lambda keys: -keys.norm(dim=1)),
        ("keep_low:keep_ratio=0", lambda keys: -keys.norm(dim=1)),
        ("keep_high:keep_ratio=0", lambda keys: keys.norm(dim=1)),
        ("keydiff", lambda keys: -F.cosine_similarity(keys, F.normalize(keys).mean(0))),
    ],
)
def test_methods_that_read_only_keys(layer, setting, formula):
    assert kept_by_head(cut(f"{setting}:budget=20", layer)) == [top(formula(keys), 20) for keys in layer.keys[0]]


def test_random_keeps_the_highest_draws(layer):
    assert kept_by_head(cut("random:budget=20:keep_ratio=0", layer)) == [top(draws, 20) for draws in layer.random()[0]]


def test_expected_attention(layer):
    mean_rotation = torch.stack([rotation_matrix(LENGTH + step) for step in range(30)]).mean(0)
    expected = []
    for queries, keys, values in heads(layer):
        attention = []
        for past in unrotated(queries)[:, 4:]:
            mean = mean_rotation @ past.mean(0)
            covariance = mean_rotation @ past.T.cov(correction=0) @ mean_rotation.T
            logits = [SCALE * key @ mean + SCALE**2 * key @ covariance @ key / 2 for key in keys[4:]]
            attention.append(torch.stack(logits).softmax(0))
        expected.append(top(torch.stack(attention).mean(0) * values[4:].norm(dim=1), 20, sinks=4))
    assert kept_by_head(cut("expected_attention:budget=20:future=30", layer)) == expected


def test_compactor(layer):
    sketch = torch.randn(WIDTH, 5, generator=torch.Generator().manual_seed(0)) / 5**0.5
    attended, leverages = [], []
    for queries, keys, values in heads(layer):
        rows = unrotated(keys)[8:56] @ sketch
        rows = rows - rows.mean(0)
        leverages.append((rows @ (rows.T @ rows + 0.01 * torch.eye(5)).inverse() @ rows.T).diag())
        chunks = [slice(8, 28), slice(28, 48), slice(48, 56)]
        received = torch.cat([(queries[:, chunk] @ keys[chunk].T).softmax(-1).sum(1).mean(0) for chunk in chunks])
        padded = F.pad(received * values[8:56].norm(dim=1), (1, 1))
        attended.append((padded[:-2] + padded[1:-1] + padded[2:]) / 3)
    attended, leverages = ((each - each.mean()) / each.std() for each in map(torch.stack, (attended, leverages)))
    expected = [top(scores, 24, sinks=8, recent=4) for scores in attended + (1 - 24 / LENGTH) * leverages]
    assert kept_by_head(cut("compactor:budget=24:sketch=5:chunk=20", layer)) == expected


@pytest.mark.parametrize("importance", [0, 0.1, 0.9])
def test_rkv(layer, importance):
    expected = []
    for queries, keys, _ in heads(layer):
        attention = (SCALE * queries[:, -8:] @ keys[:-8].T).amax(0).softmax(1).mean(0)
        pooled = torch.stack([attention[max(0, at - 3) : at + 4].max() for at in range(LENGTH - 8)])
        cosines = F.cosine_similarity(keys[:, None], keys, dim=2).fill_diagonal_(0)
        for row in cosines:
            near_copies = [at for at in range(LENGTH) if row[at] > 0.5]
            row[max(near_copies, default=0)] = 0
        redundancy = cosines.mean(0).softmax(0)[:-8]
        expected.append(top(importance * pooled - (1 - importance) * redundancy, 20, recent=8))
    assert kept_by_head(cut(f"rkv:budget=20:importance={importance}", layer)) == expected


@pytest.mark.parametrize("name", ["simcalkv", "simcalkv_keepkv", "simcalkv_cam", "simcalkv_pyramidinfer"])
def test_simcalkv_and_its_stand_ins_keep_the_heavy_hitters(layer, name):
    assert kept_by_head(cut(f"{name}:budget=20", layer)) == [top(sums, 20) for sums in layer.attention()[0]]


@pytest.mark.parametrize("name", ["kvzip", "kvgrad"])
def test_a_replay_keeps_the_best_of_all_layers_and_heads(name):
    scores = [torch.tensor([[[0.0, 9, 1, 8]]]), torch.tensor([[[0.0, 2, 7, 3], [0, 4, 5, 6]]])]
    first, second = Setting.parse(f"{name}:budget=2").method.select(scores, Budget(1, 1, 0))
    assert first.int().tolist() == [[[1, 1, 0, 1]]]
    assert second.int().tolist() == [[[1, 0, 1, 0], [1, 0, 0, 0]]]


@given(st.integers(1, LENGTH - 1), st.floats(0, 1))
def test_adakv_moves_each_heads_share_towards_an_equal_one(layer, total, alpha):
    scores = -layer.keys[0].norm(dim=-1)
    won = (scores >= scores.flatten().topk(3 * total).values[-1]).sum(1).tolist()
    kept = kept_by_head(cut(f"adakv:scorer=knorm:budget={total}:alpha={alpha}", layer))
    assert sum(map(len, kept)) == 3 * total
    for own, own_scores, count in zip(kept, scores, won, strict=True):
        assert abs(len(own) - ((1 - alpha) * count + alpha * total)) < 1
        assert own == top(own_scores, len(own))
