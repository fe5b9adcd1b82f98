"""Methods that store every entry in fewer bits."""

import copy

import pytest
import torch
from running import PROSE, kv_eval, table
from test_more_methods import layer_of
from tiny import stock_generation, tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.cli import main
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import kivi, kvquant, minicache, palu
from kv_lm_eval.methods.checkpoints import checkpoint_bytes
from kv_lm_eval.runs.files import write_bytes
from kv_lm_eval.suites.calibration import calibrate
from kv_lm_eval.suites.contract import close, stock_logprobs, tokens

WINDOWS = torch.tensor([tokens(300, seed) for seed in range(3)])


def calibrated(name, engine, folder, **parameters):
    write_bytes(folder / name, checkpoint_bytes(name, engine.facts, calibrate(name, engine, WINDOWS), {}))
    return Setting.create(name, checkpoint=folder / name, **parameters)


def test_a_ratio_picks_the_mildest_form_that_reaches_it():
    assert [Setting.create("kivi", ratio=ratio).method.bits for ratio in (2, 3.2, 4)] == [4, 4, 2]
    assert [Setting.create("kvquant", ratio=ratio).method.bits for ratio in (3.7, 4, 6)] == [4, 3, 2]


def test_kivi_rounds_a_group_to_whole_steps():
    assert kivi.rounded(torch.tensor([[0, 0.9, 2.2, 3], [5, 5, 5, 5]]), 2, 1).tolist() == [[0, 1, 2, 3], [5, 5, 5, 5]]


def test_kivi_groups_keys_by_channel_and_values_by_token_and_counts_its_bytes():
    def recode(length):
        layer = layer_of(torch.randn(1, 1, length, 128))
        return layer, kivi.KIVI().recode(layer, layer.take(layer.positions), None, 0, 1)[0]

    assert recode(4096)[1].bytes == 419_840
    layer, recoded = recode(300)
    keys, values = recoded.entries.keys[0, 0], recoded.entries.values[0, 0]
    assert (len(keys[224:256, 5].unique()), len(values[171, 32:64].unique())) == (4, 4)
    assert torch.equal(keys[256:], layer.keys[0, 0, 256:])
    assert torch.equal(values[172:], layer.values[0, 0, 172:])


def test_eviction_and_a_quantiser_stack(engine):
    settings = ["snapkv:ratio=2", "snapkv:ratio=2:quantize=kivi+bits=4", "snapkv:ratio=2:quantize=kivi"]
    [[plain, mild, harsh]] = engine.score([Request(tokens(1025), tokens(20))], settings)
    errors = [
        (torch.tensor(each.token_logprobs) - torch.tensor(plain.token_logprobs)).abs().mean() for each in (mild, harsh)
    ]
    assert 0 < errors[0] < errors[1] / 2
    per_head = 512 * 8 / 2 + 16 * 8 * 4 + 384 * (8 / 2 + 4) + 128 * 8 * 2
    assert (mild.cache.kept, mild.cache.bytes, mild.cache.dense_bytes) == (512, 2 * 6 * per_head, 1024 * 6 * 2 * 8 * 4)
    assert str(Setting.parse(settings[1])) == settings[1]


def test_kvquant_keeps_outliers_exact():
    levels, low, high = torch.tensor([-1, -1 / 3, 1 / 3, 1]), torch.tensor(0.0), torch.tensor(6.0)
    numbers, outliers = kvquant.nearest_levels(torch.tensor([0.9, 3.2, 50]), low, high, levels)
    close(numbers, [0.0, 4, 50])
    assert outliers.tolist() == [False, False, True]


def test_kvquants_error_halves_with_each_bit(engine, tmp_path):
    settings = [calibrated("kvquant", engine, tmp_path, bits=bits) for bits in (4, 3, 2)]
    [scores] = engine.score([Request(tokens(200), tokens(60))], settings, compare=True)
    assert scores[0].divergence * 2.5 < scores[1].divergence < scores[2].divergence / 2.5
    # With 16 channels, 2 of a token's values are outliers, and their range takes 32 bits more.
    assert [score.cache.bytes / score.cache.dense_bytes for score in scores] == pytest.approx(
        [0.45, 0.39, 0.33], abs=0.02
    )


def test_minicache_shares_a_direction_and_retains_the_widest_angle():
    lower, upper = torch.tensor([[[[2.0, 0], [1, 0], [1, 0]]]]), torch.tensor([[[[0.0, 3], [4, 0], [-1, 0.1]]]])
    *merged, size = minicache.merge_directions(lower, upper, 0.5, 0.05)
    close(merged[0][0, 0], [[2**0.5, 2**0.5], [1, 0], [1, 0]])
    close(merged[1][0, 0], [[3 / 2**0.5, 3 / 2**0.5], [4, 0], [-1, 0.1]])
    assert size.item() == 2 * 4 * 2 + (2 * 2 * 2 + 4)


@pytest.mark.parametrize(("setting", "pairs"), [("minicache", 1), ("minicache:ratio=2", 2)])
def test_minicache_equals_the_stock_model_on_a_merged_cache(setting, pairs):
    model = tiny_model("llama", num_hidden_layers=4)
    with torch.no_grad():
        cache = model(torch.tensor([tokens(30)]), use_cache=True)[1]
        for lower, upper in [cache.layers[2:], cache.layers[:2]][:pairs]:
            lower.keys, upper.keys, _ = minicache.merge_directions(lower.keys, upper.keys, 0.6, 0.05)
            lower.values, upper.values, _ = minicache.merge_directions(lower.values, upper.values, 0.6, 0.05)
        expected = model(torch.tensor([[5]]), None, None, cache).logits[0, -1].log_softmax(-1)[6]
    close(Engine(model).score([Request([*tokens(30), 5], [6])], [setting])[0][0].logprob, expected)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_palu_equals_a_model_with_projected_weights_and_spares_its_batch_mates(name, tmp_path):
    model = tiny_model(name)
    for layer in model.model.layers:
        if layer.self_attn.k_proj.bias is not None:
            torch.nn.init.normal_(layer.self_attn.k_proj.bias)
    engine, projected = Engine(model), copy.deepcopy(model)
    [setting] = engine.resolve_settings([calibrated("palu", engine, tmp_path, ratio=2, uniform=True)])
    for index, layer in enumerate(projected.model.layers):
        for part in palu.PROJECTIONS:
            weight = getattr(layer.self_attn, part).weight
            weight.data = setting.method.projector(index, part, weight.device)[0] @ weight.data
    request, settings = Request(tokens(40), tokens(5)), ["dense", setting, "tova:ratio=2"]
    [[dense, low, _]] = engine.score([request], settings, compare=True)
    [answers] = engine.generate([request], settings, max_new_tokens=8)
    for each, score, answer in [(model, dense, answers[0]), (projected, low, answers[1])]:
        close(score.token_logprobs, stock_logprobs(each, request.context, request.tail))
        assert answer.tokens == stock_generation(each, request.context + request.tail, max_new_tokens=8)
    assert (low.cache.bytes * 2, low.divergence > 0) == (low.cache.dense_bytes, True)


def test_palus_error_is_the_sum_of_the_dropped_eigenvalues(engine, tmp_path):
    [setting] = engine.resolve_settings([calibrated("palu", engine, tmp_path, ratio=4, uniform=True)])
    seen = []
    with (
        torch.no_grad(),
        engine.model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, out: seen.append(out)),
    ):
        engine.model(WINDOWS)
    outputs = seen[0].flatten(0, 1)
    error = (outputs - outputs @ setting.method.projector(1, "v_proj", outputs.device)[0]).square().sum()
    assert float(error) == pytest.approx(torch.linalg.eigvalsh(outputs.T @ outputs)[:-4].sum().item(), rel=1e-3)


def test_palus_ranks_follow_importance_up_to_the_cap():
    assert palu.share_ranks(torch.tensor([1.0, 1, 2, 12]), 160, 64).tolist() == pytest.approx(
        [86 / 3, 86 / 3, 116 / 3, 64]
    )
    with pytest.raises(UsageError, match="needs a k_proj"):
        Engine(tiny_model("gpt_neox")).resolve_settings(["palu:ratio=2"])


def test_calibration_is_cached_and_simulated_bytes_are_labelled_and_never_timed(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path))
    sweep = [
        "--model",
        folder,
        "--methods",
        "kivi,kvquant:bits=2,palu:uniform=true,minicache,h2o",
        "--ratios",
        "2",
        "--output_dir",
        str(tmp_path),
    ]
    text = ["--dataset", str(PROSE), "--seq_length", "400"]
    assert main(["perplexity", *sweep, *text]) == 2
    assert "kv-eval calibrate --method kvquant" in capsys.readouterr().err
    for method in ("kvquant", "palu"):
        kv_eval("calibrate", "--model", folder, "--method", method, *text)
    monkeypatch.setattr("kv_lm_eval.suites.calibration.calibrate", lambda *_: pytest.fail("calibrated again"))
    kv_eval("calibrate", "--model", folder, "--method", "palu", *text)
    kv_eval("perplexity", *sweep, *text, "--limit", 2)
    flags = {name.split("_")[1]: row["flags"] for name, row in table(tmp_path, "perplexity").items()}
    assert flags == {"dense": "", "h2o": ""} | dict.fromkeys(
        ["kivi", "kvquant", "minicache", "palu"], "bytes: computed"
    )
    kv_eval("efficiency", *sweep, "--context_lengths", 20, "--batch_sizes", 1, "--limit", 1, "--max_new_tokens", 2)
    assert (tmp_path / "tables/efficiency_summary.csv").read_text().count("simulated, so not timed") == 4


def test_palu_refuses_a_ratio_that_its_rank_step_cannot_reach(engine, tmp_path):
    with pytest.raises(UsageError, match="uniform=true"):
        engine.resolve_settings([calibrated("palu", engine, tmp_path, ratio=4)])
