"""KeepKV and CaM, against numbers from their authors' code and against plain loops."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from plain_layer import causal_logits, cut, plain_layer
from test_pitfalls import LargestTensor

from kv_lm_eval import Request, Setting
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Budget, registered_methods
from kv_lm_eval.methods.keepkv import KeepKV
from kv_lm_eval.suites.contract import close, tokens

REFERENCES = json.loads(Path(__file__).with_name("merging_references.json").read_text())


def waves(step, *shape):
    """Numbers that look random, and are the same with any version of torch."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (index**2 * step).sin().float().view(shape)


def wavy_layer(length=300, group=1):
    """With its defaults, the input that the references were made from."""
    queries = 2 * waves(0.11, 1, 2 * group, 300, 3)
    keys, values = (2 * waves(step, 1, 2, 300, 3) for step in (0.23, 0.37))
    draws = waves(0.53, 1, 2, 300).abs()
    return plain_layer(*(each[:, :, :length] for each in (queries, keys, values)), draws=draws[..., :length])


def test_keepkv_gives_its_authors_numbers():
    merged, theirs = cut("keepkv:budget=14:num_recent=5", wavy_layer(40)), REFERENCES["keepkv"]
    close(merged.bias.exp().flatten(), theirs["votes"])
    close(merged.keys.flatten(), theirs["keys"], 1e-3)  # theirs are float16
    close(merged.values.flatten(), theirs["values"], 1e-3)


def test_keepkv_has_its_authors_sinks_and_window():
    assert Setting.parse("keepkv:budget=92").allot(1000, 1) == [Budget(4, 68, 20)]


def test_keepkv_ranks_by_a_long_windows_masses_averaged_over_the_group():
    layer = wavy_layer(group=3)
    masses = causal_logits(layer.queries[:, :, -150:], layer.keys, layer.scale).exp().mean(2)
    expected = (masses * torch.linspace(1, 3, 150)[:, None]).sum(2)
    close(KeepKV(distance_weight=3).score(layer, 150), expected.log())


def test_keepkv_merges_at_the_threshold_and_weighs_by_earlier_votes():
    keys = torch.tensor([[4.0, 3], [0, -1], [1, 0]])[None, None]  # cosines with the last: 0.8 and 0
    layer = replace(plain_layer(torch.zeros_like(keys), keys, -keys), bias=torch.tensor([[[3.0, 5, 1]]]).log())
    merged = cut("keepkv:budget=1", layer)
    close(merged.keys.flatten(), [3.25, 2.25])
    close(merged.values, -merged.keys)
    close(merged.bias.exp().flatten(), [4.0])


def test_keepkv_takes_logits_that_would_overflow():
    layer = wavy_layer()
    merged = cut("keepkv:budget=30", replace(layer, queries=1000 * layer.queries))
    assert merged.keys.abs().max() <= layer.keys.abs().max() + 1e-5


@pytest.mark.parametrize("parameters", ["prefill_chunk=10", "prefill_chunk=10:decode_interval=3"])
def test_keepkv_reads_its_whole_default_window_while_feeding(engine, parameters):
    settings = [f"keepkv:budget=23:{parameters}{window}" for window in ("", ":num_recent=5")]
    [[default, given]] = engine.score([Request(tokens(60), tokens(20))], settings)
    close(default.token_logprobs, given.token_logprobs)


def test_cam_gives_its_authors_numbers():
    layer = wavy_layer()
    before = layer.values.clone()
    merged = cut("cam:budget=40", layer)
    close(merged.values[:, :, 4:].flatten(), REFERENCES["cam"]["values"])
    assert merged.indices.tolist() == [[[*range(4), *range(264, 300)]] * 2]
    assert torch.equal(merged.keys, layer.take(merged.indices).keys)
    assert torch.equal(merged.values[:, :, :4], before[:, :, :4])
    assert torch.equal(layer.values, before)  # other settings share them


@pytest.mark.parametrize(("window", "span"), [(1, 32), (10, 32), (20, 3), (200, 150)])
def test_cam_equals_a_loop_over_the_entries_that_leave(window, span):
    layer = wavy_layer(group=3)
    logits, values = causal_logits(layer.queries, layer.keys, layer.scale), layer.values.clone()
    for leaving in range(4, 300 - window):
        newest = leaving + window
        attention = logits[..., newest, leaving : newest + 1].softmax(-1).mean(2)
        merges = layer.random()[..., leaving] < attention[..., 0] / attention[..., 1:].mean(-1)
        share = merges[..., None] * values[:, :, leaving] / span
        values[:, :, leaving + 1 : min(leaving + span, newest) + 1] += share[:, :, None]
    close(cut(f"cam:budget={4 + window}:merge_span={span}", layer).values[:, :, 4:], values[:, :, -window:])


@pytest.mark.parametrize("parameters", ["online=true", "decode_interval=7", "prefill_chunk=9"])
def test_cam_while_feeding_merges_what_a_single_cut_would(engine, monkeypatch, parameters):
    """In the first layer, keys and values do not depend on earlier cuts. The draws are made equal."""
    kind, found = registered_methods()["cam"], []
    compress = kind.compress

    def recording(self, layer, budget):
        entries = compress(self, replace(layer, random=lambda: torch.full(layer.positions.shape, 0.5)), budget)
        if layer.index == 0:
            found.append(entries.values)
        return entries

    monkeypatch.setattr(kind, "compress", recording)
    text = tokens(60)
    engine.score([Request(text[:59], text[59:])], ["cam:budget=20"])
    context = 59 if "prefill_chunk" in parameters else 31
    engine.score([Request(text[:context], text[context:59] or text[59:])], [f"cam:budget=20:{parameters}"])
    assert len(found) > 3
    close(found[-1], found[0])


@pytest.mark.parametrize("name", ["keepkv", "cam"])
def test_memory_is_linear_in_length_and_nothing_is_read_back_from_the_device(name):
    """Meta tensors have no numbers to read, and do not mix with the host's."""
    largest = []
    for length in (1024, 4096):
        keys = torch.empty(1, 2, length, 8, device="meta")
        layer = plain_layer(torch.empty(1, 4, length, 8, device="meta"), keys, keys, draws=keys[..., 0])
        with LargestTensor() as watch:
            assert cut(f"{name}:ratio=2", layer).values.shape == (1, 2, length // 2, 8)
        largest.append(watch.nbytes)
    assert largest[1] <= 4.2 * largest[0]


def test_a_stand_in_never_runs_under_its_papers_name():
    with pytest.raises(UsageError, match="Did you mean 'simcalkv_pyramidinfer'"):
        Setting.parse("pyramidinfer:ratio=4")


@pytest.mark.parametrize("name", ["keepkv", "cam", "adakv"])
def test_results_of_the_first_version_are_not_reused(name):
    assert Setting.create(name, ratio=4).describe()["method_version"] > 1
