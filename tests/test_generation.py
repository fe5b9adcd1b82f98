from collections import Counter
from dataclasses import replace

import pytest
import torch
from simulated_device import SimulatedCuda
from tiny import stock_generation, tiny_model

from kv_lm_eval import Engine, Request
from kv_lm_eval.engine import limits
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.sampling import Sampler
from kv_lm_eval.errors import UsageError
from kv_lm_eval.suites.contract import byte_tokenizer, tokens

pytestmark = pytest.mark.any_transformers

PROMPTS = [Request(tokens(length)) for length in (1, 7, 20, 21, 33, 50, 51, 64, 80, 90)]


@pytest.fixture(params=[1, 16], autouse=True)
def check_interval(request, monkeypatch):
    """A GPU looks at its tokens only every 16 steps, and has to drop those past an answer's end."""
    monkeypatch.setattr(limits, "_CPU", replace(limits._CPU, check_interval=request.param))


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(10, 25))},
        {"eos_token_id": list(range(10, 90)), "min_new_tokens": 6},
        {"eos_token_id": list(range(10, 90)), "min_length": 25},
        {"repetition_penalty": 1.7, "eos_token_id": list(range(10, 20))},
    ],
)
def test_rows_that_end_at_different_times_equal_stock_generation(engine, options):
    answers = [answer for (answer,) in engine.generate(PROMPTS, ["dense"], max_new_tokens=40, **options)]
    assert len({len(answer.tokens) for answer in answers}) > 2
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert answer.tokens == stock_generation(engine.model, prompt.context, max_new_tokens=40, **options)
        assert (answer.finish_reason == "eos") == (answer.tokens[-1] in options["eos_token_id"])


def test_options_that_change_the_logits_equal_stock_generation(engine):
    prompts, common = PROMPTS[1:5], {"max_new_tokens": 14, "eos_token_id": [2]}
    free = [answer.tokens for (answer,) in engine.generate(prompts, ["dense"], **common)]
    first, second = free[0], free[1]
    for options in [
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 9.0]], "repetition_penalty": 1.2},
        {"suppress_tokens": [first[0], second[3]]},
        {"begin_suppress_tokens": [first[0], second[3]]},
        {"bad_words_ids": [[2], first[2:4], [prompts[1].context[-1], second[0]]]},
        {"sequence_bias": {(first[1], 77): 30.0, (second[2],): -30.0}},
        {"forced_eos_token_id": 2},
        {"exponential_decay_length_penalty": (3, 2.5)},
    ]:
        answers = [answer.tokens for (answer,) in engine.generate(prompts, ["dense"], **common, **options)]
        assert (
            answers == [stock_generation(engine.model, each.context, **common, **options) for each in prompts] != free
        )


def test_harmless_options_and_a_temperature_of_zero_leave_decoding_greedy(engine):
    options = {"use_cache": True, "pad_token_id": 0, "length_penalty": 2.0, "do_sample": True, "temperature": 0}
    [[answer]] = engine.generate(PROMPTS[3:4], ["dense"], max_new_tokens=9, **options)
    assert answer.tokens == stock_generation(engine.model, PROMPTS[3].context, max_new_tokens=9)


def test_the_models_own_options_apply():
    model = tiny_model("llama")
    plain = stock_generation(model, tokens(60), max_new_tokens=30)
    model.generation_config.update(repetition_penalty=2.0, no_repeat_ngram_size=2, suppress_tokens=plain[:1])
    [[answer]] = Engine(model).generate([Request(tokens(60))], ["dense"], max_new_tokens=30)
    assert answer.tokens == stock_generation(model, tokens(60), max_new_tokens=30) != plain


def test_an_answer_ends_at_its_first_stop_string(llama):
    tokenizer = byte_tokenizer()
    engine, stops = Engine(llama, tokenizer), list("aeK7&xyz")
    free = engine.generate(PROMPTS, ["tova:ratio=2"], max_new_tokens=50, eos_token_id=[])
    stopped = engine.generate(PROMPTS, ["tova:ratio=2"], max_new_tokens=50, eos_token_id=[], stop_strings=stops)
    for (whole,), (answer,) in zip(free, stopped, strict=True):
        ends = [end for end in range(51) if any(stop in tokenizer.decode(whole.tokens[:end]) for stop in stops)]
        assert answer.tokens == whole.tokens[: min(ends, default=50)]
        assert answer.finish_reason == ("stop" if ends else "length")
        assert whole.text.startswith(answer.text)
        assert not any(stop in answer.text for stop in stops)
    assert Counter(answer.finish_reason for (answer,) in stopped)["stop"] > 2


@pytest.mark.real_model
def test_a_stop_string_may_span_tokens_and_end_inside_one(smol):
    [[answer]] = smol.generate(["Monday, Tuesday, Wednesday,"], ["dense"], stop_strings="day, Fri", max_new_tokens=20)
    assert (answer.text, len(answer.tokens)) == (" Thurs", 3)


def test_a_sample_depends_on_seed_prompt_and_repeat_only(engine):
    def sample(requests, settings=("dense",), seed=0):
        results = engine.generate(
            requests, settings, do_sample=True, max_new_tokens=12, seed=seed, eos_token_id=[9, 70]
        )
        return [row[-1].tokens for row in results]

    together = sample(PROMPTS)
    assert together == sample(PROMPTS[::-1], ["h2o:ratio=2", "dense"])[::-1]
    assert together[3:4] == sample(PROMPTS[3:4])
    assert together != sample(PROMPTS, seed=1)
    assert together != sample([replace(prompt, repeat=1) for prompt in PROMPTS])


@pytest.mark.parametrize("options", [{"top_k": 4, "temperature": 0.5}, {"top_p": 0.2, "top_k": 0}, {}])
def test_samples_follow_the_stock_distribution(engine, options):
    options = options | {"do_sample": True, "max_new_tokens": 1}
    stock = engine.model.generate(
        torch.tensor([tokens(9)]), output_scores=True, return_dict_in_generate=True, **options
    )
    expected = stock.scores[0][0].softmax(-1)
    results = engine.generate([Request(tokens(9), repeat=repeat) for repeat in range(2000)], ["dense"], **options)
    shares = torch.tensor([answer.tokens[0] for (answer,) in results]).bincount(minlength=len(expected)) / 2000
    assert not shares[expected == 0].any()
    assert (shares - expected).abs().max() < 0.035


@pytest.mark.parametrize(
    "options", [{"min_p": 0.3}, {"typical_p": 0.3}, {"epsilon_cutoff": 0.02}, {"eta_cutoff": 0.3}, {"top_h": 0.4}]
)
def test_each_cutoff_leaves_the_tokens_that_stock_generation_leaves(options):
    model, sampling = tiny_model("llama"), {"do_sample": True, "max_new_tokens": 1, "temperature": 0.8}
    model.generation_config.update(do_sample=True, **options)
    stock = model.generate(
        torch.tensor([tokens(9)]), output_scores=True, output_logits=True, return_dict_in_generate=True, **sampling
    )
    expected = stock.scores[0][0].softmax(-1)
    requests = [Encoded((), (5,), 0, repeat) for repeat in range(1000)]
    sampler = Sampler(requests, Options.resolve(model, None, sampling), len(expected), model.device)
    drawn = sampler(stock.logits[0].repeat(1000, 1), 0)
    assert set(drawn.tolist()) == set(expected.nonzero().flatten().tolist())
    assert (expected > 0).sum() < 50


def test_the_sampler_does_not_wait_for_the_device():
    options = Options(
        eos_token_id=[2],
        min_new_tokens=3,
        repetition_penalty=1.2,
        suppress_tokens=[7],
        begin_suppress_tokens=[8],
        do_sample=True,
        top_p=0.9,
        min_p=0.01,
        epsilon_cutoff=0.001,
    )
    with SimulatedCuda() as gpu:
        sampler = Sampler([Encoded((4, 5), (6,), 0, 0)] * 2, options, 99, torch.device("cuda"))
        logits = torch.randn(2, 99).to("cuda")
        with gpu.measure() as cost:
            for step in range(4):
                sampler(logits, step)
    assert cost.launches > 0 and not cost.sync_sites


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4}, "num_beams=4 is not supported"),
        ({"do_sample": True, "min_p": 2}, "from 0 to 1"),
        ({"sequence_bias": [3, 1.0]}, "pairs"),
        ({"bad_words_ids": [[9999]]}, "outside the model's vocabulary"),
        ({"max_tokens": 4}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"do_sample": True, "temperature": -1}, "above 0"),
    ],
)
def test_other_options_are_refused(engine, options, message):
    with pytest.raises(UsageError, match=message):
        engine.generate(PROMPTS, ["dense"], **options)


def test_an_unsupported_option_in_the_models_config_is_refused_until_turned_off():
    engine = Engine(tiny_model("llama"))
    engine.model.generation_config.num_beams = 3
    with pytest.raises(UsageError, match="generation config; pass num_beams=1"):
        engine.generate(PROMPTS, ["dense"])
    assert len(engine.generate(PROMPTS, ["dense"], num_beams=1, max_new_tokens=1)) == len(PROMPTS)
