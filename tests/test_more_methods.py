"""Merging, adaptive and learned methods, and a user's own."""

import csv
import json
import math
import re
import sys
from dataclasses import dataclass, replace

import pytest
import torch
from running import PROSE, ROOT, kv_eval, table, write_rows
from tiny import tiny_model

from kv_lm_eval import Engine, Request, Setting, plugins
from kv_lm_eval.cli import main
from kv_lm_eval.engine import forking, replay
from kv_lm_eval.engine.gradients import continuation_loss, frozen
from kv_lm_eval.errors import UsageError
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.methods import Budget, Compressor, Layer, registry
from kv_lm_eval.methods.compactor import leverage
from kv_lm_eval.methods.networks import sidecar
from kv_lm_eval.methods.rkv import mean_similarity
from kv_lm_eval.methods.runs import merge_runs, run_means
from kv_lm_eval.suites import delta_k, lst_training
from kv_lm_eval.suites.contract import byte_tokenizer, close, masked_logprobs, stock_logprobs, tokens


def layer_of(keys, scores=None, values=None):
    torch.manual_seed(1)
    values = torch.randn_like(keys) if values is None else values
    scores = torch.rand(keys.shape[:3]) if scores is None else scores
    queries, positions = torch.randn_like(keys).abs(), torch.arange(keys.shape[2]).expand(keys.shape[:3])
    return Layer(
        keys,
        values,
        queries,
        positions,
        0.5,
        0,
        column_sums=lambda _: scores,
        random=lambda: torch.full_like(scores, 0.5),
    )


def compress(text, layer):
    setting = Setting.parse(text)
    return setting.method.compress(layer, setting.allot(layer.length, 1)[0])


def output(queries, entries):
    bias = 0 if entries.bias is None else entries.bias[:, :, None]
    return (0.5 * queries @ entries.keys.mT + bias).softmax(-1) @ entries.values


def test_simcalkv_by_hand():
    keys = torch.tensor([[1.0, 0], [0, 1], [3, 1], [5, 1], [-1, -1]])[None, None]
    layer = layer_of(keys, torch.tensor([[[9.0, 8, 1, 1, 1]]]))
    merged = compress("repair:budget=2", layer)
    close(merged.keys[0, 0], [[2.5 + math.log(2), 0.5 + math.log(2)], [0, 1]])
    weights = (0.5 * keys[0, 0, [0, 2, 3]] @ layer.queries[0, 0, -1]).softmax(0)
    close(merged.values[0, 0], torch.stack([weights @ layer.values[0, 0, [0, 2, 3]], layer.values[0, 0, 1]]))
    close(compress("simcalkv:budget=2:bias=0", layer).keys[0, 0, 0], [2.5, 0.5])


def test_without_merging_they_are_h2o(engine):
    settings = ["h2o:ratio=4:num_recent=0"]
    settings += [f"{name}:ratio=4:sim_threshold=1.1" for name in ("simcalkv", "simcalkv_keepkv")]
    [scores] = engine.score([Request(tokens(80), tokens(5))], settings)
    close([score.token_logprobs for score in scores], [scores[0].token_logprobs] * 3)


def test_a_logit_bias_makes_merging_identical_keys_exact():
    keys = torch.randn(2, 2, 5, 4).repeat(1, 1, 3, 1)
    layer = layer_of(keys, -torch.arange(15.0).expand(2, 2, 15))
    close(output(layer.queries, compress("simcalkv:budget=5:bias=logit", layer)), output(layer.queries, layer))


def test_simcalkv_keepkv_keeps_the_newest_querys_output_also_when_it_merges_again():
    layer = layer_of(torch.rand(2, 2, 600, 4) + 0.1)
    once = compress("simcalkv_keepkv:budget=40", layer)
    again = replace(layer_of(once.keys, values=once.values), queries=layer.queries, bias=once.bias)
    for merged in (once, compress("simcalkv_keepkv:budget=7", again)):
        close(output(layer.queries[:, :, -1:], merged), output(layer.queries[:, :, -1:], layer))
        close(merged.bias.exp().sum(-1), torch.full((2, 2), 600.0), 1e-2)


def test_simcalkv_keepkv_does_not_blow_up_a_key_whose_logit_is_near_zero():
    layer = layer_of(torch.tensor([[5.0, 0.6], [5, -2]])[None, None])
    layer.queries = torch.tensor([0.0, 2]).expand(1, 1, 2, 2)
    for offset in torch.linspace(-0.6, -0.2, 41):  # the weighted mean logit crosses 0
        shifted = replace(layer, keys=layer.keys + torch.tensor([0, offset]), _shared={})
        merged = compress("simcalkv_keepkv:budget=1", shifted)
        assert 0 < merged.keys[0, 0, 0, 0] < 10
        mass = (0.5 * layer.queries[0, 0, 0] @ shifted.keys[0, 0].T).logsumexp(0)
        close(0.5 * layer.queries[0, 0, 0] @ merged.keys[0, 0, 0] + merged.bias[0, 0, 0], mass)


def test_simcalkv_cam_spreads_the_values_that_it_picks():
    layer = layer_of(torch.randn(1, 1, 4, 3), torch.tensor([[[4.0, 4, 3, 1]]]))  # chances 0.75 and 0.25; draws 0.5
    spread = compress("simcalkv_cam:budget=2", layer)
    close(spread.keys, layer.keys[:, :, :2])
    close(spread.values, layer.values[:, :, :2] + layer.values[:, :, 2:3] / 2)


def test_simcalkv_pyramidinfer_never_grows_and_leaves_an_entry():
    budgets = Setting.parse("simcalkv_pyramidinfer:ratio=40").allot(1000, 5)
    assert [each.total for each in budgets] == [25, 15, 5, 1, 1]


@dataclass(frozen=True, kw_only=True)
class Halves(Compressor):
    """Keeps the first half of its context, and counts each entry twice."""

    changes_entries = True

    def compress(self, layer, budget):
        kept = layer.take(layer.positions[..., : budget.total])
        return replace(kept, bias=torch.full(kept.indices.shape, math.log(2)))


def test_the_engine_applies_a_logit_bias():
    """In one layer without positions, a text said twice is its first half counted twice."""
    model = tiny_model("gpt2", num_hidden_layers=1)
    torch.nn.init.zeros_(model.transformer.wpe.weight)
    context = [*tokens(20), *tokens(20), 5]
    [[score, _]] = Engine(model).score([Request(context, tokens(6))], [Setting(Halves(), ratio=2), "tova:ratio=2"])
    close(score.token_logprobs, stock_logprobs(model, context, tokens(6)))


@pytest.mark.parametrize("method", ["keepkv", "cam", "simcalkv:bias=logit", "rkv", "keydiff"])
def test_a_method_that_recompresses_equals_its_one_cut_form_until_the_interval_ends(engine, method):
    once = f"{method}:budget=20" + ":decode_interval=900" * (method == "rkv")
    [[cut_once, again]] = engine.score(
        [Request(tokens(70), tokens(30))], [once, f"{method}:budget=20:decode_interval=10"]
    )
    close(again.token_logprobs[:10], cut_once.token_logprobs[:10])
    assert again.token_logprobs[10:] != pytest.approx(cut_once.token_logprobs[10:], abs=1e-3)
    assert again.cache.kept == 20


def test_rkv_decodes_as_it_scores(engine):
    setting = ["rkv:budget=20:decode_interval=5"]
    [[answer]] = engine.generate([Request(tokens(40))], setting, max_new_tokens=30, eos_token_id=[])
    assert engine.score([Request(tokens(40), answer.tokens)], setting)[0][0].is_greedy


@pytest.mark.parametrize(
    ("parameters", "lengths"),
    [
        ("alpha=0", [4, 0]),
        ("alpha=0.4", [3, 1]),
        ("alpha=1", [2, 2]),
        ("rule=floor:alpha=0.4", [4, 0]),
        ("rule=floor:alpha=0.5", [3, 1]),
        ("rule=floor:alpha=1", [2, 2]),
    ],
)
def test_adakv_shares_a_layers_budget(parameters, lengths):
    layer = layer_of(torch.randn(1, 2, 4, 2), torch.tensor([[[9.0, 8, 7, 6], [4, 3, 2, 1]]]))
    kept = compress(f"adakv:budget=2:scorer=h2o:num_recent=0:{parameters}", layer)
    assert kept.lengths.tolist() == [lengths]
    assert kept.indices.tolist() == [[*range(lengths[0]), *range(lengths[1])]]


def test_adakv_really_holds_a_quarter(engine):
    request = Request(tokens(401), [5])
    [[kept]], [[score]] = (
        engine.kept_positions([request], ["adakv:ratio=4"]),
        engine.score([request], ["adakv:ratio=4"]),
    )
    assert len({len(run) for layer in kept for run in layer}) > 1
    assert score.cache.bytes * 4 == score.cache.dense_bytes


@pytest.mark.parametrize("name", ["kvzip", "kvgrad"])
def test_replay_scores_equal_those_of_a_plain_pass_over_context_and_replay(name, monkeypatch):
    model, context, found = tiny_model("llama"), tokens(40), []
    monkeypatch.setattr(
        forking, "replay_scores", lambda *given: found.append(replay.replay_scores(*given)) or found[-1]
    )
    engine, request = Engine(model, byte_tokenizer()), Request([*context, 5], [6])
    [scores] = engine.score([request], [f"{name}:ratio={ratio}" for ratio in (2, 4, 8)])
    assert len(found) == 1  # one replay for all budgets
    assert [score.cache.dense_bytes / score.cache.bytes for score in scores] == [2, 4, 8]
    assert all(weight.grad is None for weight in model.parameters())

    text = replay.replay_tokens(byte_tokenizer(), tuple(context), range(4, 40), first=True)
    assert byte_tokenizer().decode(text[:-36]) == "\n\nCopy out the text above word for word.[assistant]"
    layers, added, values, last = model.model.layers, [], [], []
    for layer in layers:
        layer.self_attn.o_proj.register_forward_hook(lambda _, __, out: added.append(out))
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, out: values.append(out[0, :40].view(40, 2, 8)))
    layers[-1].register_forward_hook(lambda _, __, out: last.append(out))
    attentions = model(torch.tensor([context + text]), output_attentions=True).attentions
    slopes = torch.autograd.grad(last[0][0, 40:].square().sum(), added)
    for layer, ours, attention, slope, value in zip(layers, found[0], attentions, slopes, values, strict=True):
        weights = attention[0, :, 40:, :40]
        if name == "kvgrad":
            slices = layer.self_attn.o_proj.weight.view(64, 8, 8)
            effects = torch.einsum("ohd,nhd->hno", slices, value.repeat_interleave(4, 1)).norm(dim=-1)
            weights = weights * effects[:, None] * slope[0, 40:].norm(dim=-1)[:, None]
        torch.testing.assert_close(ours[0, :, 4:], weights.amax(1).view(2, 4, 40).amax(1)[:, 4:], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "opt", "gpt_neox"])
def test_a_replay_in_chunks_on_other_architectures(name):
    engine, request = Engine(tiny_model(name), byte_tokenizer()), Request(tokens(61), tokens(3))
    [[kept]], [[score]] = (run([request], ["kvgrad:ratio=4:chunk=20"]) for run in (engine.kept_positions, engine.score))
    assert score.cache.kept == 15
    close(score.token_logprobs, masked_logprobs(engine.model, kept, request.context, request.tail))


def test_a_replay_must_fit_the_models_positions():
    engine = Engine(tiny_model("llama", max_position_embeddings=128), byte_tokenizer())
    with pytest.raises(UsageError, match="lower chunk"):
        engine.score([Request(tokens(60), [5])], ["kvzip:ratio=2"])


def test_leverage_and_redundancy():
    close(leverage(torch.tensor([[0.0], [0], [3]]), 0), [1 / 6, 1 / 6, 2 / 3])
    close(mean_similarity(torch.eye(2)[[0, 0, 0, 1]]), [0.5, 0.25, 0, 0])


def test_methods_that_undo_rope_refuse_a_model_without_it():
    with pytest.raises(UsageError, match="needs RoPE"):
        Engine(tiny_model("gpt2")).resolve_settings(["adakv:ratio=2:scorer=expected_attention"])


def test_the_sidecar_has_the_published_size():
    assert sum(weight.numel() for weight in sidecar.Sidecar(128).parameters()) == 2_048_513


@pytest.mark.parametrize("slots", [3, 30, 99])
def test_the_sidecar_keeps_a_runs_mean_norm_and_untrained_its_mean_direction(slots):
    layer, network, budget = layer_of(torch.randn(2, 2, 110, 8)), sidecar.untrained(8).eval(), Budget(0, slots, 0)
    mean = merge_runs(layer, budget, run_means).keys
    norms = merge_runs(layer_of(layer.keys.norm(dim=-1, keepdim=True)), budget, run_means).keys
    with torch.no_grad():
        close(merge_runs(layer, budget, network).keys, mean / mean.norm(dim=-1, keepdim=True) * norms)
        torch.nn.init.normal_(network.change.weight)
        moved = merge_runs(layer, budget, network).keys
    close(moved.norm(dim=-1, keepdim=True), norms)
    assert not torch.allclose(moved, mean, atol=0.1)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_training_sees_the_loss_that_scoring_gives_and_moves_only_the_sidecar(name):
    engine, text, budget = Engine(tiny_model(name)), torch.tensor([tokens(60), tokens(60, 1)]), Budget(4, 3, 8)
    scores = engine.score([Request(row[:31], row[31:]) for row in text.tolist()], ["mean:budget=15"])
    network = sidecar.untrained(engine.anatomy.layers[0].head_dim)
    with frozen(engine.model):
        loss = continuation_loss(
            engine.model, engine.anatomy, text, 30, lambda layer: merge_runs(layer, budget, run_means)
        )
        lst_training.step_loss(engine, network, text, budget, 300, torch.Generator())[0].backward()
    close(loss, -sum(score.logprob for (score,) in scores) / 58)
    assert network.change.weight.grad.any()
    assert all(weight.grad is None and weight.requires_grad for weight in engine.model.parameters())


def test_training_resumes_and_its_checkpoint_serves_only_its_model(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path))
    sweep = ["perplexity", "--model", folder, "--dataset", str(PROSE), "--seq_length", "64", "--limit", "2"]
    sweep += ["--methods", "lst,lst:untrained=true", "--output_dir", str(tmp_path)]
    assert main(sweep) == 2
    assert "kv-eval train-lst --model" in capsys.readouterr().err
    train = ["train-lst", "--model", folder, "--dataset", PROSE, "--seq_length", 64, "--batch_size", 2]
    kv_eval(*train, "--steps", 2)
    kv_eval(*sweep)
    kv_eval(*train, "--steps", 4)
    kv_eval(*sweep)
    assert len({row["perplexity"]["score"] for row in table(tmp_path, "perplexity").values()}) == 4
    kv_eval(*train, "--steps", 4, "--output_file", tmp_path / "whole.safetensors")
    [resumed] = tmp_path.glob("lst/*.safetensors")
    assert (tmp_path / "whole.safetensors").read_bytes() == resumed.read_bytes()
    assert main([*map(str, train), "--ratio", "2"]) == 2

    setting = Setting.create("lst", ratio=4, checkpoint=tmp_path / "whole.safetensors")
    assert Engine(tiny_model("llama").bfloat16()).resolve_settings([setting])[0].method.weights
    with pytest.raises(UsageError, match="was made for"):
        Engine(tiny_model("llama", initializer_range=0.14)).resolve_settings([setting])
    with pytest.raises(UsageError, match="not a checkpoint"):
        Engine(tiny_model("llama")).resolve_settings([Setting.create("lst", ratio=4, checkpoint=PROSE)])


def test_delta_k_uses_the_real_queries(folder, tmp_path):
    model, seen = tiny_model("gpt2"), []
    engine = Engine(model)
    scale, sums = delta_k.query_sums(engine, tokens(9), 4)[1]
    answer = engine.generate([Request(tokens(9))], ["dense"], max_new_tokens=4, eos_token_id=[])[0][0].tokens
    with model.transformer.h[1].attn.c_attn.register_forward_hook(lambda _, __, out: seen.append(out[0, 8:12, :64])):
        model(torch.tensor([tokens(9) + answer]))
    close(sums, seen[0].detach().view(4, 8, 8).sum(-1).T)
    assert delta_k.describe(scale, torch.tensor([8**0.5] * 3 + [0]).numpy())["delta_k median"] == pytest.approx(
        math.log(2)
    )
    write_rows(tmp_path / "xsum.jsonl", [{"document": PROSE.read_text(), "summary": ""}])
    kv_eval(
        "delta-k", "--model", folder, "--data_dir", tmp_path, "--steps", 5, "--heads", "1,2", "--output_dir", tmp_path
    )
    assert [row["head"] for row in csv.DictReader((tmp_path / "delta_k.csv").read_text().splitlines())] == ["1", "2"]
    assert (tmp_path / "delta_k.png").is_file()


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    """Writes my_method.py in the current folder, as a new process would find it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "my_method.py").write_text(source)
        sys.modules.pop("my_method", None)
        plugins.users_class.cache_clear()

    return write


TUTORIAL = (ROOT / "docs/your-method.md").read_text()
SOURCE = re.search(r"```python\n(.*?)```", TUTORIAL, re.S)[1]


def test_the_tutorial(own_file, folder, llama, tmp_path):
    own_file(SOURCE)
    check, sweep = (line.split()[1:] for line in TUTORIAL.splitlines() if line.startswith("kv-eval "))
    kv_eval(*check)
    sweep += ["--model", folder, "--dataset", PROSE, "--seq_length", 64, "--limit", 2]
    kv_eval(*sweep)
    before = table(tmp_path / "results/perplexity", "perplexity")
    own_file(SOURCE.replace("return ", "return -"))
    kv_eval(*sweep)
    after = table(tmp_path / "results/perplexity", "perplexity")
    assert after.items() > before.items()
    assert len({row["perplexity"]["score"] for name, row in after.items() if "LoudValues_r4" in name}) == 4
    model = KVCompressedLM(llama, tokenizer=byte_tokenizer(), method="my_method:LoudValues", ratio=4, power=2)
    assert json.dumps(model.setting.describe()).count('"power": 2.0') == 1


def test_the_check_catches_a_method_that_depends_on_its_batch(own_file, capsys):
    own_file(re.sub("return .*", "return (layer.keys - layer.keys.mean(0)).norm(dim=-1)", SOURCE))
    assert main(["check", "my_method:LoudValues"]) == 2
    assert "FAILED  a batch equals its rows alone" in capsys.readouterr().out


def test_a_method_from_an_entry_point(own_file, tmp_path, monkeypatch):
    own_file(SOURCE)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[kv_lm_eval.methods]\nloud = my_method:LoudValues\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.registered_methods.__wrapped__()["loud"].__name__ == "LoudValues"


@pytest.mark.parametrize("name", ["expected_attention", "adakv:scorer=expected_attention", "kvzip", "kvgrad"])
def test_sinks_that_a_tiny_budget_drops_do_not_take_the_methods_slots(llama, name):
    [[kept]] = Engine(llama, byte_tokenizer()).kept_positions([Request(tokens(33))], [f"{name}:budget=4"])
    assert all(list(run[:2]) == [0, 1] and not {2, 3} & set(run) for layer in kept for run in layer)


def test_adakv_takes_its_scorers_sinks_but_not_its_skipped_layers():
    assert Setting.parse("adakv:window_size=16:scorer=expected_attention").budget == 20
    assert Setting.parse("adakv:ratio=4:scorer=random").method.skip_layers == ()


@pytest.mark.parametrize("text", ["rkv:budget=64:online=false", "adakv:ratio=4:scorer=knorm+skip_layers=1", ":Name"])
def test_parameters_that_would_be_ignored_are_refused(text):
    with pytest.raises(UsageError):
        Setting.parse(text)
