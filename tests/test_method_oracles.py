"""Methods against what their authors' code gave for one layer of a real model. The data's README names each source."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from plain_layer import cut, kept_by_head, plain_layer
from safetensors.torch import load_file
from tiny import tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.engine import forking, replay
from kv_lm_eval.methods import Entries, kvquant
from kv_lm_eval.methods.checkpoints import checkpoint_bytes
from kv_lm_eval.methods.kivi import KIVI
from kv_lm_eval.methods.rotation import Rotation
from kv_lm_eval.prompt import CompressorFactory, CompressorModel
from kv_lm_eval.suites.calibration import calibrate
from kv_lm_eval.suites.contract import close


@pytest.fixture(scope="module")
def oracle(data):
    folder = data / "method-oracles"
    if not folder.is_dir():
        pytest.skip("no outputs of the methods' own code")
    tensors = {name: load_file(folder / f"{name}.safetensors") for name in ("inputs", "outputs")}
    texts = {name: json.loads((folder / f"{name}.json").read_text("utf-8")) for name in ("kept", "dapc", "palu_ranks")}
    return SimpleNamespace(**tensors, **texts)


def real_layer(oracle, grouped=True):
    """Code that has no grouped form was given one query head per KV head."""
    queries, keys, values = (oracle.inputs[name].float() for name in ("queries", "keys", "values"))
    rotation = Rotation(tuple(oracle.inputs["rope_frequencies"].tolist()))
    draws = oracle.outputs["simcalkv_cam.uniform"]
    return plain_layer(queries if grouped else queries[:, ::3], keys, values, 1 / 8, draws, rotation)


@pytest.mark.parametrize(
    ("case", "setting", "grouped"),
    [
        ("snapkv_avg", "snapkv:kernel=5:pool=avg", False),
        ("h2o", "h2o", False),
        ("adakv_alpha0.0", "adakv:scorer=snapkv+pool=avg:alpha=0", True),
        ("adakv_alpha0.0", "adakv:scorer=snapkv+pool=avg:alpha=0:rule=floor", True),
        ("adakv_alpha0.2", "adakv:scorer=snapkv+pool=avg", True),
        ("rkv_lambda0.1", "rkv", True),
        ("rkv_lambda0.07", "rkv:importance=0.07", True),
        ("compactor", "compactor", True),
        ("keep_low", "keep_low:keep_ratio=0.7", True),
        ("keep_high", "keep_high:keep_ratio=0.7", True),
        ("keepkv", "keepkv:num_recent=33", False),
    ],
)
def test_the_same_positions_stay(oracle, case, setting, grouped):
    assert kept_by_head(cut(f"{setting}:budget=67", real_layer(oracle, grouped))) == oracle.kept[case]


def test_snapkv_differs_only_where_max_pooling_makes_ties(oracle):
    layer = real_layer(oracle, grouped=False)
    scores = Setting.parse("snapkv:budget=67").method.score(layer, 32)[0]
    ours = kept_by_head(cut("snapkv:budget=67", layer))
    for head, theirs in enumerate(oracle.kept["snapkv_max"]):
        assert ours[head][35:] == theirs[35:]
        assert torch.equal(scores[head, ours[head][:35]].sort().values, scores[head, theirs[:35]].sort().values)


@pytest.mark.parametrize(("index", "count"), [(0, 123), (12, 77), (29, 11)])
def test_pyramidkv_keeps_a_subset_of_what_the_code_that_overspends_keeps(oracle, index, count):
    ours = kept_by_head(cut("pyramidkv:budget=67:pool=avg", real_layer(oracle), index, layers=30))
    for own, theirs in zip(ours, oracle.kept[f"pyramidkv_layer{index}"], strict=True):
        assert len(own) == count
        assert set(own) < set(theirs)


def test_keepkv_gives_the_same_entries_and_votes(oracle):
    """The authors' cosines are float16, which lets one entry at 0.7995 merge."""
    merged = cut("keepkv:budget=67:num_recent=33", real_layer(oracle, grouped=False))
    missing_votes = oracle.outputs["keepkv.votes"] - merged.bias.exp().round()
    assert missing_votes.abs().sum() == 1
    same = missing_votes == 0
    torch.testing.assert_close(merged.keys.half()[same], oracle.outputs["keepkv.keys"][same])
    torch.testing.assert_close(merged.values.half()[same], oracle.outputs["keepkv.values"][same])


def test_simcalkv_and_its_cam_give_the_same_entries(oracle):
    merged = cut("simcalkv:ratio=4", real_layer(oracle, grouped=False))
    close(merged.keys, oracle.outputs["simcalkv.keys"], 1e-5)
    close(merged.values, oracle.outputs["simcalkv.values"], 1e-5)
    close(cut("simcalkv_cam:ratio=4", real_layer(oracle)).values, oracle.outputs["simcalkv_cam.values"], 1e-5)


@pytest.mark.parametrize("bits", [2, 4])
def test_kivi_differs_only_where_float16_rounds_to_another_step(oracle, bits):
    layer = real_layer(oracle)
    entries = Entries(oracle.inputs["keys"], oracle.inputs["values"], layer.positions)
    [recoded] = KIVI(bits=bits).recode(layer, entries, None, 0, 1)
    for part in ("keys", "values"):
        theirs, ours = oracle.outputs[f"kivi{bits}.{part}"], getattr(recoded.entries, part)
        rounded = theirs.shape[2]
        assert ((ours[:, :, :rounded] - theirs).abs() < 0.02).float().mean() > 0.995
        assert torch.equal(ours[:, :, rounded:], oracle.inputs[part][:, :, rounded:])


def test_kvquant_rounds_alike_given_the_authors_tables(oracle, monkeypatch):
    layer, theirs = real_layer(oracle), oracle.outputs
    tables = {
        "0.low": theirs["kvquant.low"],
        "0.high": theirs["kvquant.high"],
        "0.keys.3": theirs["kvquant.key_levels"].sort().values,
        "0.values.3": theirs["kvquant.value_levels"].sort().values,
    }
    monkeypatch.setattr(kvquant.KVQuant, "tensors", lambda *_: tables)
    [recoded] = kvquant.KVQuant(bits=3).recode(layer, layer.take(layer.positions), None, 0, 1)
    unrotated = layer.rotation.turn(recoded.entries.keys, -layer.positions)
    close(kvquant.by_token(unrotated)[0, 1:49], theirs["kvquant.keys"])
    close(kvquant.by_token(recoded.entries.values)[0, 1:49], theirs["kvquant.values"])


def test_palus_eigenvectors_give_the_whitened_svd(oracle, tmp_path):
    inputs, weight = oracle.outputs["palu.inputs"], oracle.outputs["palu.weight"]
    model = tiny_model("llama", hidden_size=24, num_attention_heads=2, num_key_value_heads=2, head_dim=8)
    engine, projection = Engine(model), model.model.layers[0].self_attn.v_proj
    projection.weight.data = weight.clone()
    with projection.register_forward_pre_hook(lambda *_: inputs[None]):
        tensors = calibrate("palu", engine, torch.arange(len(inputs))[None])
    (tmp_path / "palu").write_bytes(checkpoint_bytes("palu", engine.facts, tensors, {}))
    method = Setting.create("palu", rank_share=6 / 16, uniform=True, checkpoint=tmp_path / "palu").method
    [projector] = method.for_model(engine.facts).projector(0, "v_proj", weight.device)
    close(projector @ weight, oracle.outputs["palu.low_rank_weight"])


@pytest.mark.parametrize(("share", "differing"), [("0.5", 0), ("0.25", 1)])
def test_palu_shares_ranks_alike(oracle, engine, tmp_path, share, differing):
    places = [(index, name) for index in range(30) for name in ("k_proj", "v_proj")]
    tensors = {f"{index}.{name}": torch.eye(192)[None] for index, name in places}
    tensors["importance"] = torch.tensor(oracle.palu_ranks["importance"])
    (tmp_path / "palu").write_bytes(checkpoint_bytes("palu", engine.facts, tensors, {}))
    method = Setting.create("palu", rank_share=share, checkpoint=tmp_path / "palu").method.for_model(engine.facts)
    ranks = [int(method.projector(index, name, torch.device("cpu")).sum()) for index, name in places]
    assert np.count_nonzero(np.subtract(ranks, oracle.palu_ranks["ranks"][share])) == differing


@pytest.mark.real_model
def test_kvzip_gives_the_same_scores(oracle, smol, monkeypatch):
    found = []

    def recording(*arguments):
        found.append(replay.replay_scores(*arguments))
        return found[-1]

    monkeypatch.setattr(forking, "replay_scores", recording)
    smol.kept_positions([Request([*oracle.outputs["kvzip.context"].tolist(), 5])], ["kvzip:ratio=4:chunk=200"])
    close(torch.cat(found[0])[..., 4:].cpu(), oracle.outputs["kvzip.scores"], 2e-4)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "setting",
    [
        *("ppl", "attn", "dac", "attn-qa", "p-contrast-qa", "rollout-qa", "contrast-rollout-qa", "rollout-contrast-qa"),
        "ehpc:layer=15:heads=0+3+5:window=1:kernel=1:question=false",
    ],
)
def test_prompt_scores_rank_as_dapcs_do(oracle, smol, setting):
    compressor = CompressorFactory.create(setting, CompressorModel(smol))
    context = compressor.split(oracle.dapc["text"], oracle.dapc["question"])
    assert context.ids == oracle.dapc["ids"]
    first = int(compressor.method.first_token_ranks_first)  # DAPC gives that token a constant
    ours = compressor.score([context])[0][first:]
    theirs = np.ravel(oracle.dapc["scores"][compressor.method.name])[first:]
    quarter = len(ours) // 4
    assert set(np.argsort(-ours)[:quarter]) == set(np.argsort(-theirs)[:quarter])
    assert np.corrcoef(ours, theirs)[0, 1] > 0.9999
