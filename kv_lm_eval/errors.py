"""Errors that a user can act on."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause, and the command line prints it without a traceback."""


class MissingDataError(UsageError):
    """A data folder lacks a file."""


class IncompleteError(OSError):
    """A run ended with work missing. All that it finished is stored."""


class TooLargeError(IncompleteError):
    """Some requests do not fit in memory even alone. All the others have finished."""

    cause = "Out of memory even alone"
    remedy = (
        "Shorten the prompt (max_length), take a 16-bit dtype, give a method prefill_chunk, or spread the model "
        "over devices (--device auto, or parallelize=True)."
    )

    def __init__(self, requests: dict[int, int], names: Iterable[str] = ()) -> None:
        """`requests` gives the tokens of each, by its place."""
        self.requests = requests
        names = list(names) or [f"request {index}" for index in requests]
        listed = [f"{name} ({tokens} tokens)" for name, tokens in zip(names, requests.values(), strict=True)]
        more = f" and {len(listed) - 5} more" if listed[5:] else ""
        super().__init__(f"{self.cause}: {', '.join(listed[:5])}{more}. {self.remedy}")

    def named(self, names: Iterable[str]) -> "TooLargeError":
        """The same error, with a name for each request."""
        return type(self)(self.requests, names)


class ReplayTooLongError(TooLargeError, UsageError):
    """The same where the room that lacks is positions, for a method that has the model repeat its context."""

    cause = "A replay would run past the model's positions, window or RoPE switch"
    remedy = "Shorten the prompt (max_length), or lower chunk."


class UnfitDocumentsError(IncompleteError):
    """The same for an lm-eval task, which cannot be scored without them."""


class UnsupportedModelError(UsageError):
    """The engine cannot run this model exactly."""


class NonFiniteLogitsError(UsageError):
    def __init__(self, setting: str) -> None:
        super().__init__(f"The model gave non-finite logits under {setting}. Try dtype bfloat16 or float32.")


def unknown_name(kind: str, name: object, choices: Iterable[str], where: str = "") -> UsageError:
    """`where` points to a list of choices too long to print."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Valid choices: {where or ', '.join(choices)}.")
