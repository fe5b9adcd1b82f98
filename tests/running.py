"""Runs commands as users do, and reads what they write."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from kv_lm_eval import Engine
from kv_lm_eval.cli import main

ROOT = Path(__file__).parents[1]
PROSE = ROOT / "examples" / "haystack.txt"


def kv_eval(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_letters_task(folder):
    """An lm-eval task of nine documents. Returns the folder to include."""
    write_rows(folder / "rows.jsonl", [{"text": "the tide " * (4 + n), "gold": n % 2} for n in range(9)])
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": ["a", "b"],
        "doc_to_target": "gold",
    }
    write_rows(folder / "tasks" / "letters.yaml", [task])
    return folder / "tasks"


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def stored(output_dir, kind):
    records = (record for path in sorted(output_dir.glob("kv-eval-store/*.jsonl")) for record in whole_lines(path))
    return [record for record in records if record["kind"] == kind]


def whole_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def table(output_dir, benchmark="longbench"):
    """{experiment: {column: cell}} of a folder's JSON report."""
    studies = json.loads((output_dir / "tables" / f"{benchmark}.json").read_text())["studies"]
    return {
        each["name"]: each["columns"] | {"flags": each["flags"]} for study in studies for each in study["experiments"]
    }


@contextmanager
def engine_calls(method="generate"):
    """Records the (requests, settings, options) that reach the engine."""
    calls, real = [], getattr(Engine, method)

    def recording(engine, requests, settings, **options):
        calls.append((requests, [str(setting) for setting in settings], options))
        return real(engine, requests, settings, **options)

    with mock.patch.object(Engine, method, recording):
        yield calls


@contextmanager
def quick_reports():
    """No plots, and scoring in a thread: together they take most of a small report's time."""

    class Thread(ThreadPoolExecutor):
        def shutdown(self, **_):
            super().shutdown()

    with (
        mock.patch("kv_lm_eval.runs.scoring.ProcessPoolExecutor", lambda *_, **__: Thread(1)),
        mock.patch("kv_lm_eval.report.plots.plot_against_size"),
        mock.patch("ruler_tasks.scoring.Ruler.plot"),
        mock.patch("niah.scoring.Niah.plot"),
    ):
        yield


def longbench_rows(count, length=120, **fields):
    words = "north river stone lamp quiet harbour seven window".split()  # noqa: SIM905
    return [
        {
            "context": " ".join(words[(row * 3 + at * at) % 8] for at in range(length // 6)) + f" {row}.",
            "input": f"Which is number {row}?",
            "answers": [words[row % 8], "e", "x"],
            "all_classes": words,
            "length": 100,
            **fields,
        }
        for row in range(count)
    ]
