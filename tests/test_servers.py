"""Readers on OpenAI-compatible servers and on vLLM, against stand-ins."""

import json
import threading
import time
from argparse import ArgumentParser
from array import array
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import requests
from checkpoints import CHECKPOINTS, save_checkpoint
from running import longbench_rows, table, write_rows

from kv_lm_eval.cli import run_command
from kv_lm_eval.runs.prompts import Prompt
from kv_lm_eval.suites import readers
from kv_lm_eval.suites.endpoint import Endpoint
from longbench import commands


def message(content, finish_reason="stop", **others):
    return 200, {"choices": [{"message": {"content": content, **others}, "finish_reason": finish_reason}]}


@contextmanager
def serving(reply):
    """`reply(body)` gives the status, the answer and any headers. Yields the address, and the bodies so far."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, answer, *headers = reply(body)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()


@pytest.fixture
def predict(tmp_path):
    """Runs three samples, whose answer is cat, on a served look-alike. Gives the score and the flags."""
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(3, answers=["cat"]))

    def run(name, url, *options):
        places = ["--model", save_checkpoint(CHECKPOINTS[name], tmp_path), "--data_dir", tmp_path]
        arguments = [*places, "--output_dir", tmp_path, "--base_url", url, "--concurrency", 1, *options]
        assert run_command(commands.predict, list(map(str, arguments))) == 0
        [row] = table(tmp_path).values()
        return row["hotpotqa"]["score"], row["flags"]

    return run


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(Endpoint, "_wait", lambda _, wait: seconds.append(wait) or True)
    return seconds


def test_a_served_model_is_told_not_to_think(predict):
    def reply(body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        return message("<think>A dog", "length") if thinks else message("cat")

    with serving(reply) as (url, _):
        assert predict("Qwen3-8B", url) == (100, "")


def test_reasoning_that_the_servers_template_opened_is_not_scored(predict, caplog):
    replies = iter([message("A dog?</think>cat"), message("cat", "length"), message("cat", "length", reasoning="Dog?")])
    with serving(lambda _: next(replies)) as (url, _):
        assert predict("DeepSeek-R1-Distill-Qwen-7B", url) == (pytest.approx(66.67, abs=0.01), "unfinished thinking: 1")
    assert "--backend completions turns that off" in caplog.text


def test_a_completions_server_is_asked_for_the_markers(predict):
    def reply(body):
        assert body["prompt"].endswith("[/INST]")
        text = "A dog?cat" if body.get("skip_special_tokens", True) else "[THINK]A dog?[/THINK]cat</s>"
        return 200, {"choices": [{"text": text}]}

    with serving(reply) as (url, _):
        options = "--backend", "completions", "--thinking_tokens", 9
        assert predict("Ministral-3-3B-Reasoning-2512", url, *options) == (100, "")


def test_a_given_template_wins_over_longbenchs_wrapper(predict):
    with serving(lambda _: (200, {"choices": [{"text": "cat"}]})) as (url, bodies):
        options = "--backend", "completions", "--chat_template", "Mine: {{ messages[0].content }}"
        assert predict("longchat-v1.5-7b-32k", url, *options) == (100, "")
    assert bodies[0]["prompt"].startswith("Mine: Answer")


def test_fields_that_a_server_refuses_are_learnt_once(predict, caplog):
    refusals = {
        "chat_template_kwargs": "Bad request.",
        "stop_token_ids": "Unknown field: stop_token_ids",
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
        "stop": "Unsupported parameter: 'stop'.",
    }

    def reply(body):
        said = [text for field, text in refusals.items() if field in body]
        return (400, {"error": {"message": said[0]}}) if said else message("cat")

    with serving(reply) as (url, bodies):
        assert predict("gemma-2-9b-it", url) == (100, "")
    assert len(bodies) == 4 + 3 and bodies[0]["stop_token_ids"]
    assert (bodies[-1]["max_completion_tokens"], bodies[-1]["seed"]) == (32, 0)
    assert caplog.text.count("The server refuses temperature") == 1


def test_one_bad_prompt_takes_no_field_from_the_others():
    def reply(body):
        return (400, {"error": f"Too long: {body}"}) if body["prompt"] == "long" else (200, {})

    fields = {"max_tokens": 4, "temperature": 0, "chat_template_kwargs": {}}
    with serving(reply) as (url, bodies):
        endpoint = Endpoint(url, "", timeout=5)
        with pytest.raises(requests.HTTPError):
            endpoint.post(fields | {"prompt": "long"})
        endpoint.post(fields | {"prompt": "short"})
    assert bodies[-1] == fields | {"prompt": "short"}


def test_a_rate_limit_is_waited_out(predict, waits):
    limited = [(429, {}, ("Retry-After", "15"))] * 9 + [(429, {}, ("Retry-After", formatdate(time.time() + 90)))]
    with serving(lambda _: limited.pop(0) if limited else message("cat")) as (url, _):
        assert predict("Qwen3-8B", url) == (100, "")
    assert waits[:9] == [15] * 9 and 30 < waits[9] <= 90


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        ((429, {}), [1, 1, 2, 4, 8, 16, 32, *[60] * 8]),
        ((429, {}, ("Retry-After", "86400")), []),
        ((429, {"error": {"code": "insufficient_quota"}}), []),
    ],
)
def test_a_limit_that_does_not_lift_is_a_failure(refusal, expected, waits):
    with serving(lambda _: refusal) as (url, _), pytest.raises(requests.HTTPError):
        Endpoint(url, "", timeout=5).post({})
    assert waits == expected


@pytest.mark.parametrize(
    ("name", "script", "expected"),
    [
        ("gemma-2-9b-it", "cat<end_of_turn>dog", "cat"),
        ("Ministral-3-3B-Reasoning-2512", "[THINK]A\ndog[/THINK]cat\ndog", "[THINK]A\ndog[/THINK]cat"),
    ],
)
def test_vllm_ends_with_the_turn_and_not_inside_reasoning(name, script, expected, tmp_path, monkeypatch):
    """lm-eval's vLLM model is replaced by one that writes the script, up to a stop token."""
    monkeypatch.setattr(readers, "find_spec", bool)
    monkeypatch.setattr(readers, "version", str)
    commands.predict(parser := ArgumentParser())
    options = parser.parse_args([])
    reader = readers.VLLM(str(save_checkpoint(CHECKPOINTS[name], tmp_path)), options)
    tokens = reader.tokenizer.encode(script, add_special_tokens=False)

    def generate_until(instances, disable_tqdm):
        [(_, asked)] = [instance.args for instance in instances]
        end = next((at for at, token in enumerate(tokens) if token in asked["stop_token_ids"]), None)
        return [reader.tokenizer.decode(tokens[:end], skip_special_tokens=asked["skip_special_tokens"])]

    reader._model = SimpleNamespace(generate_until=generate_until)
    newline = reader.tokenizer.encode("\n")[-1]
    replies = reader.replies([Prompt(array("I"), 0, text="Q")], {"max_new_tokens": 99, "stop_token_ids": [newline]})
    assert list(replies) == [(0, expected)]
