"""One endpoint of an OpenAI-compatible server: waits out its rate limit, and learns which fields it refuses."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

REFUSED_REQUEST = (400, 413, 422)  # statuses that blame one request, and not the server
_PATIENCE_SECONDS = 600  # with the rate limit, per request
_LONGEST_GUESS_SECONDS = 60  # where the server does not say how long to wait

# The fields that a request can do without, each with what is lost. Those outside OpenAI's protocol come first.
_EXTENSIONS = {
    "chat_template_kwargs": "its own default decides whether the model thinks",
    "stop_token_ids": "it alone decides where a turn ends",
    "skip_special_tokens": "it may hide the tokens that mark reasoning",
}
_OPTIONAL = _EXTENSIONS | {
    "max_tokens": "max_completion_tokens is sent instead",
    "seed": "sampled replies cannot be repeated",
    "temperature": "replies are sampled at its own temperature, not the benchmark's",
}
logger = logging.getLogger(__name__)


def _without(body: Mapping[str, Any], refused: set[str]) -> dict[str, Any]:
    kept = {field: value for field, value in body.items() if field not in refused}
    if "max_tokens" in refused:
        kept["max_completion_tokens"] = body["max_tokens"]
    return kept


def _blamed_field(response: requests.Response, sent: Mapping[str, Any]) -> str | None:
    """The optional field that a refusal names. One that names none may mean any that OpenAI's protocol lacks."""
    if response.status_code not in (400, 422):
        return None
    named = [field for field in _OPTIONAL if field in sent and field in response.text]
    if "max_tokens" in named and "max_completion_tokens" not in response.text:  # the prompt is too long
        named.remove("max_tokens")
    unusual = [field for field in _EXTENSIONS if field in sent]
    return next(iter(named + unusual), None)


def _seconds_to_wait(response: requests.Response, waited: float) -> float | None:
    """None unless the server is only busy."""
    if response.status_code not in (429, 503) or "insufficient_quota" in response.text:
        return None
    try:
        return max(1, Retry().parse_retry_after(response.headers["Retry-After"]))
    except (KeyError, InvalidHeader):
        return min(max(1, waited), _LONGEST_GUESS_SECONDS) if response.status_code == 429 else None


class Endpoint:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._refused: set[str] = set()
        self._lock = threading.Lock()
        self.interrupted = threading.Event()  # ends every wait

    def post(self, body: Mapping[str, Any]) -> Any:
        """The reply's JSON. A field counts as refused only once a request has succeeded without it."""
        with self._lock:
            refused = set(self._refused)
        while True:
            sent = _without(body, refused)
            response = self._post_when_free(sent)
            field = _blamed_field(response, sent)
            if field is None:
                break
            refused.add(field)
        response.raise_for_status()
        with self._lock:
            for field in sorted(refused - self._refused):
                logger.warning("The server refuses %s, so %s.", field, _OPTIONAL[field])
            self._refused |= refused
        return response.json()

    def _post_when_free(self, body: Mapping[str, Any]) -> requests.Response:
        waited = 0.0
        while True:
            response = requests.post(self._url, json=body, headers=self._headers, timeout=self._timeout)
            seconds = _seconds_to_wait(response, waited)
            if seconds is None or waited + seconds > _PATIENCE_SECONDS or not self._wait(seconds):
                return response
            waited += seconds

    def _wait(self, seconds: float) -> bool:
        logger.info("The server is busy. Waiting %.0f seconds.", seconds)
        return not self.interrupted.wait(seconds)
