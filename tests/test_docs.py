"""The docs' commands and programs, run on a tiny model and a few made-up rows. Later options override their sizes."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
from running import PROSE, ROOT, longbench_rows, write_letters_task, write_rows

from kv_lm_eval import DEFAULT_MODEL
from kv_lm_eval.cli import main, run_command, with_commands
from kv_lm_eval.prompt import CompressorFactory
from longbench import commands
from ruler_tasks import commands as ruler

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN = "--model tiny --limit 1"
SMALL = {
    "longbench": "--model tiny --data_dir data --max_new_tokens 2",
    "ruler": f"{RUN} --context_lengths 1024 --methods tova",
    "niah": f"{RUN} --context_lengths 600 --haystack my_text.txt --methods tova",
    "inspect": "--model tiny --context_length 600 --haystack my_text.txt",
    "perplexity": f"{RUN} --data_dir data --seq_length 64",
    "zeroshot": f"{RUN} --tasks letters --include_path tasks --methods tova",
    "summarize": f"{RUN} --data_dir data --max_new_tokens 2",
    "fixed-size": f"{RUN} --data_dir . --max_tokens 64",
    "efficiency": f"{RUN} --context_lengths 64 --max_new_tokens 2",
    "train-lst": "--model tiny --steps 1 --seq_length 64",
    "calibrate": "--model tiny --dataset train.txt --seq_length 200 --num_samples 1",
    "check": "",
    "run": f"{RUN} --data_dir data --methods lst,kvquant:ratio=4 --dry_run",
    "longbench/compress.py": f"{RUN} --data_dir data",
    "longbench/pred.py": f"{RUN} --data_dir data --tasks qasper",
    "longbench/eval.py": "",
    "generate": f"{RUN} --context_lengths 1024",
    "predict": RUN,
    "score": "",
}
SCRIPTS = {
    "longbench/compress.py": commands.compress,
    "longbench/pred.py": commands.predict,
    "longbench/eval.py": commands.evaluate,
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


def run_lm_eval(arguments):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    given = dict(zip(arguments[::2], arguments[1::2], strict=True))
    manager = TaskManager(include_path="tasks", include_defaults=False)
    model_args = re.sub("pretrained=[^,]*,", "", given["--model_args"]) + ",pretrained=tiny"
    results = simple_evaluate(given["--model"], model_args, ["letters"], limit=1, task_manager=manager, device="cpu")
    return int(not results["config"]["kv_compression"]["measured"]["kept_fraction"] < 0.3)


def run(words):
    if words[0] in ("torchrun", "accelerate"):  # the launchers have tests of their own
        words = words[words.index("-m") + 1 :]
    match words:
        case ["lm_eval", *arguments]:
            return run_lm_eval(arguments)
        case ["kv-eval", "selftest", *_]:  # it takes minutes, and has tests of its own
            with mock.patch("kv_lm_eval.suites.selftest.run_selftest", return_value=0):
                return main(words[1:])
        case ["kv-eval" | "kv_lm_eval", name, *_]:
            rows = ["--limit", "1"] * (name == "longbench" and "--inspect" not in words)
            return main([*words[1:], *SMALL[name].split(), *rows])
        case ["python", "-m", "ruler_tasks", name, *_]:
            return run_command(with_commands({name: getattr(ruler, name)}), [*words[3:], *SMALL[name].split()])
        case ["python", script, *arguments]:
            arguments = [word.replace("<name>", "tiny_snapkv_r4") for word in arguments]
            return run_command(SCRIPTS[script], [*arguments, *SMALL[script].split()])
    assert words[0] == "make" and f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    return 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:sh|python|yaml)")], ids=lambda page: page.name
)
def test_a_pages_commands_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path))
    monkeypatch.setattr(CompressorFactory, "_registered", {})
    shutil.copytree(folder, "tiny")
    write_letters_task(tmp_path)
    for task in ("narrativeqa", "qasper", "hotpotqa"):
        write_rows(tmp_path / "data" / f"{task}.jsonl", longbench_rows(18, length=600))
    write_rows(tmp_path / "data" / "cnn_dailymail.jsonl", [{"article": "The tide came in.", "highlights": "Tide."}])
    for name in ("my_text.txt", "train.txt", "data/wiki.test.raw", "data/essay.txt"):
        shutil.copy(PROSE, name)
    shutil.copytree(ROOT / "examples", "examples")
    Path("prompt.txt").write_text("Ada built the engine. " * 9)
    for program in blocks(page, "python"):
        Path("my_method.py").write_text(program)
        exec(program.replace(DEFAULT_MODEL, "tiny"), {"__name__": __name__})
    for sweep in blocks(page, "yaml"):
        Path("sweep.yaml").write_text(sweep)
        assert main(["run", "sweep.yaml", *RUN.split(), "--data_dir", "data"]) == 0
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            assert run(words) == 0, line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
