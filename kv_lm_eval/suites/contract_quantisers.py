"""What a quantiser must also do, at each of its widths."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from kv_lm_eval.engine import Request
from kv_lm_eval.engine.observing import observe
from kv_lm_eval.methods import Entries, Layer, Quantiser, Setting
from kv_lm_eval.methods.mistakes import checked_recode
from kv_lm_eval.methods.recoding import EXACT_BYTES
from kv_lm_eval.suites.subject import Subject, tokens

_LENGTH = 600  # well beyond the newest entries, which a quantiser may leave exact


def _widths(subject: Subject) -> Iterator[Quantiser]:
    """Mildest first, and with any checkpoint found."""
    method = subject.engine.resolve_settings([Setting(subject.method)])[0].method
    assert isinstance(method, Quantiser)
    return (replace(method, bits=bits) for bits in method.widths)


def _errors(subject: Subject, method: Quantiser) -> list[float]:
    """Of the keys and of the values, over all layers, as shares of their norms."""
    count = len(subject.engine.anatomy.compressed)
    exact: list[Entries] = []
    rounded: list[Entries] = []

    def recode(layer: Layer) -> None:
        entries, below = layer.take(layer.positions), exact[-1] if exact else None
        exact.append(entries)
        rounded.append(entries)
        recoded = checked_recode(method, layer, entries, below, count - len(exact), count)
        rounded[len(rounded) - len(recoded) :] = [each.entries for each in recoded]

    observe(subject.engine, tokens(_LENGTH), recode)
    errors = []
    for part in ("keys", "values"):
        before, after = (torch.stack([getattr(each, part) for each in layers]) for layers in (exact, rounded))
        errors.append(float((after - before).norm() / before.norm()))
    return errors


def fewer_bits_give_a_larger_error(subject: Subject) -> None:
    milder = 0.0
    for method in _widths(subject):
        error = max(_errors(subject, method))
        assert error < 1, f"at {method.bits} bits, entries are no closer to the exact ones than zeros are"
        assert error > milder or (not error and method.bits >= 8 * EXACT_BYTES), (
            f"at {method.bits} bits the relative error is {error:.3g}, and with more it is {milder:.3g}"
        )
        milder = error


def the_size_agrees_with_the_bits(subject: Subject) -> None:
    for method in _widths(subject):
        [[score]] = subject.engine.score([Request(tokens(_LENGTH), tokens(1))], [Setting(method)])
        bits = 8 * EXACT_BYTES * score.cache.bytes / score.cache.dense_bytes
        most = max(8 * EXACT_BYTES, method.bits + method.overhead_bits)
        assert method.bits - 0.01 <= bits <= most, f"at {method.bits} bits it reports {bits:.3g} per number"


def it_can_follow_an_eviction(subject: Subject) -> None:
    request, evicting = Request(tokens(300), tokens(2)), Setting.parse("tova:budget=200")
    stacked = replace(evicting, quantize=next(_widths(subject)))
    assert subject.kept(request, stacked) == subject.kept(request, evicting), "it changed which entries are kept"
    [[alone, both]] = subject.engine.score([request], [evicting, stacked])
    assert both.cache.bytes <= alone.cache.bytes, "its size counts entries that were evicted"


CHECKS = [
    fewer_bits_give_a_larger_error,
    the_size_agrees_with_the_bits,
]
