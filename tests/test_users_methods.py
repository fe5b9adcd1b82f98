"""A user's method sees only what it may, is never skipped, and hears of its mistakes."""

from dataclasses import dataclass, field, replace

import faulty_methods as own
import pytest
import torch
from tiny import tiny_model
from token_loop import TokenLoop

from kv_lm_eval import Engine, Request, Setting, plugins
from kv_lm_eval.cli import main
from kv_lm_eval.engine import streams
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Budget, Compressor, Entries, Eviction, Method, Recoded, per_entry, registered_methods
from kv_lm_eval.prompt import CompressorFactory, Scorer
from kv_lm_eval.suites import contract, contract_online, contract_quantisers
from kv_lm_eval.suites.contract import Subject, checks_for, close
from kv_lm_eval.suites.subject import distinct_tokens

TEXT = distinct_tokens(200)
REQUEST = Request(TEXT[:30], TEXT[30:50])
FORMS = [
    ({"online": True}, {}),
    ({"decode_interval": 5}, {"interval": 5}),
    ({"prefill_chunk": 9}, {"chunk": 9, "interval": None}),
]


def logprobs(engine, method, request=REQUEST, budget=12, **others):
    return engine.score([request], [Setting(method, budget=budget, **others)])[0][0].token_logprobs


def far_from_mean(keys):
    return (keys - keys.mean(1, keepdim=True)).norm(dim=-1)


@pytest.mark.parametrize("kind", [own.FarFromMean, own.FarFromMeanH2O, own.FarFromMeanByCompress])
@pytest.mark.parametrize(("form", "loop"), FORMS)
def test_a_score_that_reads_all_entries_equals_a_token_loop(engine, kind, form, loop, monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK", 16)
    expected = TokenLoop(engine.model, far_from_mean, lambda _: 12, sinks=2, recent=3)
    found = logprobs(engine, kind(num_sink=2, num_recent=3, **form))
    close(found, expected.score(REQUEST.context, REQUEST.tail, **loop))


@pytest.mark.parametrize("form", [form for form, _ in FORMS])
def test_score_is_shown_the_live_entries_and_the_queries_fed(form, monkeypatch):
    """In one layer, an entry depends on its token and position alone, so a plain cut shows what each must be."""
    engine, seen = Engine(tiny_model("llama", num_hidden_layers=1)), []

    class Spy(own.LastFourQueries):
        stochastic = True

        def score(self, layer, recent):
            seen.append((layer, layer.attention(last=4), layer.random()))
            return layer.positions * 7 % 11

    monkeypatch.setattr(streams, "_BLOCK", 16)
    logprobs(engine, Spy(), Request(TEXT[:51], [5]))
    whole = seen.pop()[0]
    logprobs(engine, Spy(**form))
    assert len(seen) > 2
    survivors, fed = [[], []], 0
    for layer, attention, draws in seen:
        newest = int(layer.positions.max())
        if fed or "prefill_chunk" not in form:
            assert layer.positions[0].tolist() == [[*kept, *range(fed, newest + 1)] for kept in survivors]
        expected = whole.take(layer.positions)
        close(layer.keys, expected.keys)
        close(layer.values, expected.values)
        count = layer.queries.shape[2]
        close(layer.queries, whole.queries[:, :, newest + 1 - count : newest + 1])
        logits = layer.scale * layer.grouped(layer.queries[:, :, -4:]) @ layer.keys[:, :, None].mT
        future = layer.positions[:, :, None, None] > torch.arange(newest + 1)[-min(4, count) :, None]
        close(attention, logits.masked_fill(future, -torch.inf).softmax(-1).sum(3).mean(2))
        assert draws.shape == layer.positions.shape
        ranked = [sorted(run, key=lambda at: (at * 7 % 11, at)) for run in layer.positions[0].tolist()]
        survivors, fed = [sorted(run[-12:]) for run in ranked], newest + 1


def test_a_users_score_takes_one_masked_pass_per_block(engine, monkeypatch):
    sizes, output = [], streams.Block.output
    monkeypatch.setattr(
        streams.Block, "output", lambda block, **named: sizes.append(block.size) or output(block, **named)
    )
    logprobs(engine, own.FarFromMean(online=True), Request(TEXT[:20], TEXT[20:170]))
    assert sizes == [128, 22] * 3


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_the_shortcut_changes_nothing_under_a_window_softcap_or_sinks(name):
    engine = Engine(tiny_model(name, **({"sliding_window": 16} if name == "mistral" else {})))
    settings = [Setting.parse(f"{text}:budget=9:num_recent=1") for text in ("h2o:online=true", "tova:prefill_chunk=7")]
    [scores] = engine.score([REQUEST], [*settings, *map(contract_online.without_shortcut, settings)])
    close([score.token_logprobs for score in scores[:2]], [score.token_logprobs for score in scores[2:]])


@pytest.mark.parametrize("marked", [False, True])
def test_infinite_scores_never_cost_the_sinks_or_the_window(engine, marked):
    def score(self, layer, recent):
        return torch.full(layer.positions.shape, torch.inf)

    kind = type("Infinite", (own.FarFromMean,), {"score": per_entry(score) if marked else score})
    [[expected]] = engine.score([REQUEST], ["streaming:budget=12:online=true"])
    close(logprobs(engine, kind(online=True, num_sink=4, num_recent=2)), expected.token_logprobs)


def test_a_users_compress_goes_on_accumulating_attention(engine):
    class Wrapped(registered_methods()["h2o"]):
        def compress(self, layer, budget):
            return super().compress(layer, budget)

    close(logprobs(engine, Wrapped(online=True)), logprobs(engine, registered_methods()["h2o"](online=True)))


def test_a_method_that_keeps_every_entry_and_changes_them_is_called(engine):
    [[score]] = engine.score([REQUEST], [Setting(own.ZeroesAllValues(), ratio=2)], compare=True)
    assert score.cache.kept == 29 and score.divergence > 1


@pytest.mark.parametrize("form", [{"online": True}, {"prefill_chunk": 9}])
@pytest.mark.parametrize("kind", [own.ZeroesValues, own.ZeroesAllValuesOnline])
def test_a_users_compress_is_called_at_every_cut(engine, kind, form, monkeypatch):
    cuts, cut = [], streams.Stream._cut
    monkeypatch.setattr(streams.Stream, "_cut", lambda *given: cuts.append(cut(*given)) or cuts[-1])
    logprobs(engine, kind(**form))
    assert cuts[-1].positions.shape[2] >= 12 and not cuts[-1].values.any()


def test_a_method_may_write_to_the_attention_it_is_given(engine):
    class Overwrites(Eviction):
        def score(self, layer, recent):
            return layer.attention().neg_()

    [[_, beside]] = engine.score([REQUEST], [Setting(Overwrites(), budget=12), "h2o:budget=12"])
    close(beside.token_logprobs, engine.score([REQUEST], ["h2o:budget=12"])[0][0].token_logprobs)


def mine(base, **members):
    return type("Mine", (base,), members)


def norms(layer):
    return layer.keys.norm(dim=-1)


def first(layer, count):
    return layer.take(torch.arange(count).expand(*layer.keys.shape[:2], -1))


def uneven(layer, lengths):
    kept = first(layer, 12)
    return Entries(*(x.flatten(1, 2) for x in (kept.keys, kept.values, kept.indices)), torch.tensor([lengths]))


SCORES = [
    (lambda layer: norms(layer) * torch.nan, "score gave NaN scores"),
    (lambda layer: layer.keys, r"score gave scores of shape \(1, 2, \d+, 8\), not \(1, 2, \d+\)"),
    (lambda layer: norms(layer)[0], "score gave scores of shape"),
    (lambda layer: norms(layer)[..., 1:], "score gave scores of shape"),
    (lambda layer: None, "score gave scores of type NoneType"),
    (lambda layer: norms(layer).numpy(), "score gave scores of type ndarray"),
    (lambda layer: norms(layer) * 1j, "score gave scores of dtype torch.complex"),
    (lambda layer: layer.keys.mul_(2)[..., 0], "changed the layer's keys in place"),
    (lambda layer: layer.random(), "needs stochastic = True"),
]


@pytest.mark.parametrize(("function", "message"), SCORES)
@pytest.mark.parametrize("path", ["once", "chunks", "per_entry", "adakv"])
def test_a_mistake_in_score_is_named(engine, function, message, path, monkeypatch):
    def score(self, layer, recent):
        return function(layer)

    kind = mine(own.FarFromMean, score=per_entry(score) if path == "per_entry" else score)
    monkeypatch.setitem(registered_methods(), "mine", kind)
    text = {"once": "mine", "adakv": "adakv:scorer=mine"}.get(path, "mine:prefill_chunk=9")
    with pytest.raises(UsageError, match=f"Mine.*{message}"):
        engine.score([REQUEST], [f"{text}:budget=12"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda layer: first(layer, 13), r"indices of shape \(1, 2, 13\), not \(1, 2, 12\)"),
        (lambda layer: first(layer, 11), "each KV head keeps 12 entries"),
        (lambda layer: first(layer, 12).indices, "a Tensor, not Entries"),
        (lambda layer: layer.take(first(layer, 12).indices // 2), "repeated indices"),
        (lambda layer: replace(kept := first(layer, 12), indices=kept.indices - 1), "indices outside 0 to"),
        (lambda layer: replace(kept := first(layer, 12), indices=kept.indices * 1.0), "indices of dtype torch.float"),
        (lambda layer: replace(kept := first(layer, 12), keys=kept.keys.long()), "keys of dtype torch.int64"),
        (lambda layer: replace(kept := first(layer, 12), keys=kept.keys[..., :4]), "keys of shape"),
        (lambda layer: replace(kept := first(layer, 12), values=kept.values / 0), "NaN or infinite values"),
        (lambda layer: replace(kept := first(layer, 12), bias=kept.indices * torch.nan), "NaN or infinite bias"),
        (lambda layer: uneven(layer, [12, 13]), "lengths"),
    ],
)
@pytest.mark.parametrize("form", [{}, {"prefill_chunk": 9}])
def test_a_mistake_in_compress_is_named(engine, function, message, form):
    kind = mine(Compressor, has_online_form=True, compress=lambda self, layer, budget: function(layer))
    with pytest.raises(UsageError, match=f"Mine.compress gave .*{message}"):
        logprobs(engine, kind(**form))


@pytest.mark.parametrize(
    ("members", "form", "message"),
    [
        ({"allot": lambda *_: [Budget(0, 5, 0)]}, {}, "allot gave .* each of 3 layers"),
        ({"allot": lambda *_: [5, 5, 5]}, {}, "allot gave 5, not a Budget"),
        ({"allot": lambda *_: [Budget(0, 2.5, 0)] * 3}, {}, "allot gave .* whole numbers"),
        ({"allot": lambda *_: [Budget(0, 5, 0)] * 3}, {"online": True}, "overrides allot"),
        ({"split": lambda *_: Budget(4, -1, 4)}, {"online": True}, "split gave .* from 0 up"),
        ({"score": lambda _, layer, __: layer.attention()}, {"online": True}, "needs accumulates = True"),
        ({"score": lambda _, layer, __: layer.attention(last=4)}, {"online": True}, "queries_read must return"),
        ({"score": per_entry(lambda _, layer, __: layer.attention(last=4))}, {"online": True}, "cannot be @per_entry"),
        ({"__post_init__": lambda _: None}, {}, r"must call super\(\)"),
    ],
)
def test_a_mistake_in_budgets_or_declarations_is_named(engine, members, form, message):
    with pytest.raises(UsageError, match=f"Mine.*{message}"):
        logprobs(engine, mine(own.FarFromMean, **members)(**form))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda entries: Recoded(entries, 1), "a list of Recoded"),
        (lambda entries: [Recoded(entries, 1)] * 2, "gave 2 layers"),
        (lambda entries: [Recoded(entries, -1)], "-1 bytes"),
        (lambda entries: [Recoded(entries, torch.ones(5))], "bytes, not a size"),
        (lambda entries: [Recoded(replace(entries, keys=entries.keys.char()), 1)], "keys of dtype torch.int8"),
        (lambda entries: [Recoded(replace(entries, indices=entries.indices.flip(2)), 1)], "changed the indices"),
        (lambda entries: [Recoded(replace(entries, values=entries.values.round_()), 1)], "values in place"),
    ],
)
def test_a_mistake_in_recode_is_named(engine, function, message):
    kind = mine(own.Rounding, recode=lambda self, layer, entries, *_: function(entries))
    with pytest.raises(UsageError, match=f"Mine.*{message}"):
        logprobs(engine, kind(), budget=None)


@pytest.mark.parametrize("base", [own.FarFromMean, Scorer])
@pytest.mark.parametrize(
    ("name", "hint", "default", "message"),
    [
        ("power", float, field(), "needs a default for power"),
        ("source", str, "", "cannot have a parameter called source"),
        ("heads", list[int], field(default_factory=list), "heads cannot be a list"),
        ("power", float, None, "Invalid power=None"),
    ],
)
def test_a_bad_parameter_is_named_however_the_class_arrives(base, name, hint, default, message, monkeypatch):
    members = {"__annotations__": {name: hint}, name: default, "score": own.FarFromMean.score}
    kind = dataclass(frozen=True, kw_only=True)(mine(base, **members))
    monkeypatch.setattr(own, "Mine", kind, raising=False)
    monkeypatch.setattr(CompressorFactory, "_registered", {})
    plugins.users_class.cache_clear()
    with pytest.raises(UsageError, match=f"Mine.*{message}"):
        kind(**({"power": 1} if "default" in message else {}))
    with pytest.raises(UsageError, match=f"Mine.*{message}"):
        if base is Scorer:
            CompressorFactory.register("Mine", kind)
            CompressorFactory.method("Mine")
        else:
            Setting.parse("faulty_methods:Mine:ratio=2")


def test_a_class_that_the_engine_would_ignore_is_refused():
    with pytest.raises(UsageError, match="Mine would never be called"):
        Setting(mine(Method, score=own.FarFromMean.score)())
    with pytest.raises(UsageError, match="Mine has parameters, so it needs @dataclass"):
        mine(own.FarFromMean, __annotations__={"power": float}, power=1.0)()


@pytest.mark.parametrize("text", ["h2o:online=true", "tova:prefill_chunk=8", "snapkv", "kivi"])
def test_a_gpu_is_not_waited_for_per_layer(text, simulate):
    gpu, waits = simulate(), []
    for layers in (1, 3):
        engine = Engine(tiny_model("llama", num_hidden_layers=layers).to("cuda"), backend="pytorch")
        settings = engine.resolve_settings([text + ":budget=12" * (text != "kivi")])  # it reads the weights, once
        with gpu.measure() as cost:
            engine.score([REQUEST], settings)
        waits.append(cost.syncs)
    assert waits[0] == waits[1]


FAULTS = {
    contract.a_budget_that_fits_reproduces_the_stock_model: ["Raises"],
    contract.any_budget_is_met_exactly: ["Overspends", "ZeroesAllValues"],
    contract.sinks_and_window_are_kept: ["KeepsTheStart"],
    contract.eviction_equals_a_masked_dense_run: ["ZeroesValues"],
    contract.a_batch_equals_its_rows_alone: ["MixesRows"],
    contract.a_fork_equals_its_setting_alone: ["SharesAcrossBudgets"],
    contract.the_method_never_sees_the_tail: ["DrawsItsOwn"],
    contract_online.online_budgets_are_met: ["Overspends"],
    contract_online.no_online_cut_depends_on_a_later_token: ["FalselyPerEntry"],
    contract_online.an_online_batch_equals_its_rows_alone: ["MixesRows"],
    contract_online.online_decoding_equals_scoring: ["DrawsItsOwn"],
    contract_online.a_per_entry_score_needs_no_other_entry: ["FalselyPerEntry"],
    contract_quantisers.fewer_bits_give_a_larger_error: ["RoundsNothing", "RoundsToZero"],
    contract_quantisers.the_size_agrees_with_the_bits: ["ClaimsTooFewBytes"],
    contract_quantisers.it_can_follow_an_eviction: ["RoundsTheWholeLayer"],
}


def test_every_check_has_a_faulty_method():
    assert {*checks_for(Subject("h2o")), *checks_for(Subject("kivi"))} == set(FAULTS)


@pytest.mark.parametrize(("check", "name"), [(check, name) for check, names in FAULTS.items() for name in names])
def test_each_check_can_fail(check, name):
    subject = Subject(f"faulty_methods:{name}")
    assert check in checks_for(subject)
    errors = {"Raises": RuntimeError, "RoundsTheWholeLayer": UsageError}
    with pytest.raises(errors.get(name, AssertionError)), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        check(subject)


@pytest.mark.parametrize(
    "text",
    [
        "h2o:online=true",
        "streaming:prefill_chunk=64:rerotate=true",
        "faulty_methods:LastFourQueries",
        "faulty_methods:FarFromMeanByCompress",
        "faulty_methods:Rounding",
    ],
)
def test_sound_methods_pass_the_check(text, capsys):
    assert main(["check", text]) == 0, capsys.readouterr().out


def test_the_check_shows_where_a_method_raised(capsys):
    assert main(["check", "faulty_methods:Raises"]) == 2
    printed = capsys.readouterr().out
    assert "passed" not in printed
    assert "RuntimeError at faulty_methods.py:" in printed
