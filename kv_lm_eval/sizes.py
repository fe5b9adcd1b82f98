"""Limits on input, each far above any published benchmark. Past them a mistake would fill the memory."""

from kv_lm_eval.errors import UsageError

LIMITS = {
    "bytes in a row": 2**28,
    "bytes in a file that is read whole": 2**31,
    "bytes in a sweep file": 2**20,
    "tokens in a generated sample": 2**22,
    "generated samples": 10**6,
    "generated tokens": 10**10,
    "settings": 1000,
    "results in a run": 10**7,
}


def check_size(what: str, count: int, where: object) -> None:
    if count > LIMITS[what]:
        raise UsageError(f"{where} is past the limit of {LIMITS[what]:,} {what}. Split it, or ask for less.")


def check_generated(samples_per_length: int, lengths: list[int]) -> None:
    check_size("tokens in a generated sample", max(lengths), f"Length {max(lengths)}")
    check_size("generated samples", samples_per_length * len(lengths), "The run")
    check_size("generated tokens", samples_per_length * sum(lengths), "The run")
