"""Every command takes a revision, config overrides, a chat template, and the engine's kernels and fusion."""

import argparse
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import PROSE, engine_calls, kv_eval, longbench_rows, stored, write_letters_task, write_rows
from tiny import tiny_model

from kv_lm_eval import Engine, Source
from kv_lm_eval.cli import main, run_command
from kv_lm_eval.engine.fingerprint import checkpoint_identity
from kv_lm_eval.engine.loading import load_config, load_tokenizer
from kv_lm_eval.errors import UsageError
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.source import nested, parse_config
from kv_lm_eval.suites.contract import byte_tokenizer
from kv_lm_eval.suites.options import SOURCE_OPTIONS, installed_commands
from longbench import commands as longbench
from ruler_tasks import commands as ruler

TEMPLATE = "USER: {{ messages[0].content }} ASSISTANT:"


@pytest.fixture
def engines(monkeypatch):
    """The keyword arguments of each engine that is started, with its model as `source`."""
    started, real = [], Engine.__init__

    def recording(engine, model, *others, **options):
        started.append({"source": model, **options})
        real(engine, model, *others, **options)

    monkeypatch.setattr(Engine, "__init__", recording)
    return started


@pytest.fixture
def perplexity(folder, tmp_path):
    options = {"model": folder, "dataset": PROSE, "seq_length": 32, "limit": 1, "methods": "dense"}
    return ["perplexity", f"--output_dir={tmp_path}", *(f"--{name}={value}" for name, value in options.items())]


def test_every_command_that_loads_a_model_has_the_options():
    scripts = {"compress": longbench.compress, "pred": longbench.predict, "generate": ruler.generate}
    for name, command in (installed_commands() | scripts | {"predict": ruler.predict}).items():
        command(parser := argparse.ArgumentParser())
        flags = {action.dest for action in parser._actions}
        assert name == "check" or flags >= set(SOURCE_OPTIONS), name
        assert name in ("check", "generate") or flags >= {"kernels", "fuse"}, name


def test_loading_options_change_a_results_key_and_the_engines_do_not(perplexity, tmp_path):
    changes = ["--config=rope_theta=50", "--position_limit=99", f"--chat_template={TEMPLATE}", "--trust_remote_code"]
    for count, option in enumerate(["--kernels=auto", *changes], 1):
        kv_eval(*perplexity, option)
        assert len(stored(tmp_path, "result")) == count
    with engine_calls("score") as calls:
        kv_eval(*perplexity, "--kernels=pytorch", "--fuse=false")
        kv_eval(*perplexity, '--config={"rope_theta": 50}')
    assert not calls


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, offline, with two branches of some/model."""
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, layers in [("main", "a" * 40, 3), ("old", "b" * 40, 2)]:
        (repository / "refs" / branch).write_text(commit)
        tiny_model("llama", num_hidden_layers=layers).save_pretrained(repository / "snapshots" / commit)
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = branch + TEMPLATE
        tokenizer.save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository


def test_a_revision_picks_the_weights_the_config_and_the_tokenizer(hub, tmp_path):
    old = Source("some/model", revision="old", config={"rope_theta": 50})
    for engine in (Engine(old), KVCompressedLM("some/model", method="dense", revision="old", rope_theta=50).engine):
        assert len(engine.anatomy.layers) == 2 and engine.tokenizer.chat_template == "old" + TEMPLATE
    assert load_config("some/model").num_hidden_layers == 3
    assert checkpoint_identity(Source("some/model", revision="old")) == "b" * 40 != checkpoint_identity(old)
    with pytest.raises(UsageError, match="is a folder, which has no revision"):
        Source(tmp_path, revision="old")


def test_a_chat_template_wraps_the_prompts(folder, tmp_path):
    (file := tmp_path / "vicuna.jinja").write_text(TEMPLATE)
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1))
    options = f"--model={folder}", f"--data_dir={tmp_path}", f"--output_dir={tmp_path}", "--max_new_tokens=1"
    with engine_calls() as calls:
        kv_eval("longbench", *options, "--methods=dense", f"--chat_template={file}")
    [([request], _, _)] = calls
    prompt = byte_tokenizer().decode([*request.context, *request.tail], skip_special_tokens=True)
    assert prompt.startswith("USER: Answer") and prompt.endswith(" ASSISTANT:")

    lm, plain = (KVCompressedLM(folder, method="dense", **given) for given in ({"chat_template": str(file)}, {}))
    assert lm.apply_chat_template([{"role": "user", "content": "Hi"}]) == "USER: Hi ASSISTANT:"
    assert lm.tokenizer_name != plain.tokenizer_name and lm._identity() != plain._identity()
    assert Engine(Source(folder, chat_template=file), plain.tokenizer).tokenizer.chat_template == TEMPLATE
    assert plain.tokenizer.chat_template == byte_tokenizer().chat_template


@pytest.mark.parametrize(
    ("template", "cause"),
    [("vicuna.jinja", "neither Jinja text nor a file"), ("{% if %}", "fails on"), ("{{ prompt }}", "leaves the user")],
)
def test_a_bad_chat_template_is_refused(template, cause, folder):
    with pytest.raises(UsageError, match=cause):
        load_tokenizer(Source(folder, chat_template=template))


def test_ruler_runs_at_the_length_that_yarn_gives(tmp_path, capsys):
    tiny_model("qwen2", max_position_embeddings=512).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    command = ["ruler", f"--model={tmp_path / 'model'}", f"--output_dir={tmp_path}", "--tasks=niah_single_1"]
    command += ["--context_lengths=1536", "--limit=1", "--dry_run"]
    assert main(command) == 2 and "--position_limit" in capsys.readouterr().err
    kv_eval(*command, "--config=rope_scaling.rope_type=yarn", "--config=rope_scaling.factor=4")
    kv_eval(*command, "--position_limit=1536")


def test_a_sweep_file_passes_them_to_every_engine(folder, tmp_path, engines):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    write_letters_task(tmp_path)
    (tmp_path / "sweep.yaml").write_text(
        f"""
        model: {json.dumps(folder)}
        config: {{rope_scaling: {{rope_type: linear, factor: 2.0}}, rope_theta: 1e3}}
        chat_template: chat.jinja
        trust_remote_code: true
        kernels: pytorch
        output_dir: out
        suites:
          - {{suite: efficiency, context_lengths: 5000}}
          - {{suite: zeroshot, tasks: letters, include_path: tasks}}
        """
    )
    kv_eval("run", tmp_path / "sweep.yaml", "--fuse=false", "--config=rope_theta=50", "--dry_run")
    config = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 50}
    assert engines[0]["source"] == Source(folder, config=config, chat_template=TEMPLATE, trust_remote_code=True)
    assert [(each["backend"], each["fuse"]) for each in engines] == [("pytorch", False)] * 3


def test_a_compressor_takes_them_and_its_scores_serve_no_other_config(folder, tmp_path, engines, capsys):
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1))
    model = shutil.copytree(folder, tmp_path / "model")
    command = ["--method=ppl", f"--model={model}", f"--data_dir={tmp_path}", f"--save_dir={tmp_path}"]
    assert run_command(longbench.compress, [*command, "--config=rope_theta=50", "--kernels=pytorch"]) == 0
    assert (engines[0]["source"].config, engines[0]["backend"]) == ({"rope_theta": 50}, "pytorch")
    assert run_command(longbench.compress, command) == 2
    assert "was made with checkpoint" in capsys.readouterr().err


def test_lm_eval_takes_kernels_and_fuse(folder, engines):
    KVCompressedLM.create_from_arg_string(f"pretrained={folder},method=dense,kernels=pytorch,fuse=false")
    assert (engines[0]["backend"], engines[0]["fuse"]) == ("pytorch", False)
    with pytest.raises(UsageError, match="kernels='cuda': it should be auto or triton or pytorch"):
        KVCompressedLM("no/model", method="dense", kernels="cuda")


KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.just("yarn")


@given(st.dictionaries(st.lists(KEYS, min_size=1, max_size=3).map(".".join), VALUES, min_size=1))
def test_pairs_and_json_spell_the_same_config(entries):
    pairs = ",".join(f"{key}={value if value == 'yarn' else json.dumps(value)}" for key, value in entries.items())
    assert parse_config(pairs) == parse_config(json.dumps(entries)) == nested(entries)


def test_saved_scores_are_cut_again_with_the_compressors_own_revision(hub, folder, tmp_path):
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1))
    shared = ["--method=ppl", f"--data_dir={tmp_path}", f"--save_dir={tmp_path}"]
    assert run_command(longbench.compress, [*shared, "--model=some/model", "--revision=old"]) == 0
    (hub / "refs" / "main").unlink()
    reader = [f"--model={folder}", "--target_token=20", "--max_new_tokens=1"]
    assert run_command(longbench.predict, [*shared, *reader]) == 0
