"""The presets, what a sweep file makes of its options, and lengths that do not fit."""

import pytest
from running import PROSE, engine_calls, kv_eval, write_rows

from kv_lm_eval.cli import main
from kv_lm_eval.errors import UsageError
from kv_lm_eval.suites import sweep_file
from kv_lm_eval.suites.contract import byte_tokenizer
from kv_lm_eval.suites.session import sweep_settings
from longbench.infinite import INFINITEBENCH
from longbench.prompting import Prompting, samples_of


def suites_of(preset):
    common, entries = sweep_file._load(preset)
    return common, [(entry["suite"], sweep_file._parse(entry, common, {}, set())) for entry in entries]


@pytest.mark.parametrize("preset", ["minimum", "full"])
def test_the_presets_give_every_method_four_sinks_and_offer_lst(preset):
    common, suites = suites_of(preset)
    assert common["methods_if_trained"] == ["lst"]
    for _, options in suites:
        dense, *settings = sweep_settings(options)
        assert (str(dense), {setting.method.num_sink for setting in settings}) == ("dense", {4})


def test_full_has_ten_needle_trials_and_times_2k_to_32k():
    suites = dict(suites_of("full")[1])
    assert suites["niah"].num_trials == 10
    assert suites["efficiency"].context_lengths == [2048, 4096, 8192, 16384, 32768]


def test_simcalkvs_preset_removes_a_tenth_to_nine_tenths():
    [(_, options)] = suites_of("simcalkv")[1]
    assert [1 - 1 / ratio for ratio in options.ratios] == pytest.approx([n / 10 for n in range(1, 10)], abs=5e-4)
    assert (options.dataset, options.num_samples, len(sweep_settings(options))) == ("cnn_dailymail", 100, 1 + 4 * 9)


def test_lst_runs_once_the_model_has_a_checkpoint(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path / "home"))
    suite = f"{{suite: perplexity, dataset: '{PROSE}', seq_length: 32, limit: 1, ratios: 2}}"
    (sweep := tmp_path / "sweep.yaml").write_text(f"methods: tova\nmethods_if_trained: lst\nsuites: [{suite}]")

    def methods(*options):
        with engine_calls("score") as calls:
            kv_eval("run", sweep, f"--model={folder}", f"--output_dir={tmp_path}", *options)
        return {setting.partition(":")[0] for _, settings, _ in calls for setting in settings} - {"dense"}

    assert methods() == {"tova"}
    assert f"kv-eval train-lst --model {folder}" in caplog.text
    kv_eval("train-lst", f"--model={folder}", f"--dataset={PROSE}", "--steps=1", "--seq_length=64", "--num_samples=4")
    assert methods("--methods=knorm") == {"knorm"}
    assert methods() == {"lst"}
    assert main(["run", str(sweep), f"--model={folder}", f"--lst_checkpoint={tmp_path / 'none'}", "--dry_run"]) == 2


@pytest.mark.parametrize(
    ("common", "own", "command_line", "haystack"),
    [
        ({}, {"haystack": "mine.txt"}, {"data_dir": "data"}, "mine.txt"),
        ({"haystack": "mine.txt", "data_dir": "data"}, {}, {}, "mine.txt"),
        ({"data_dir": "data"}, {"haystack": "mine.txt"}, {}, "mine.txt"),
        ({}, {"data_dir": "old"}, {"data_dir": "data"}, "data"),
    ],
)
def test_a_data_folder_does_not_replace_a_named_haystack(common, own, command_line, haystack):
    assert sweep_file._parse({"suite": "niah", **own}, common, command_line, set()).haystack.name == haystack


def test_summarize_takes_an_input_length(folder, tmp_path, capsys):
    write_rows(tmp_path / "xsum.jsonl", [{"document": PROSE.read_text(), "summary": "The tide."}])
    command = ["summarize", f"--model={folder}", "--dataset=xsum", f"--data_dir={tmp_path}", "--methods=dense"]
    command += [f"--output_dir={tmp_path}", "--max_new_tokens=2", "--timed_samples=0"]
    with engine_calls() as calls:
        kv_eval(*command, "--max_length=700")
    [([request], _, _)] = calls
    assert len(request.context) == 700
    assert "max_length=700" in capsys.readouterr().out
    assert main([*command, "--max_length=2047"]) == 2
    assert "exceed the model's 2048 positions" in capsys.readouterr().err


def test_math_calc_is_refused_where_its_answer_would_crowd_out_its_prompt():
    def prompt(task, positions, max_new_tokens=None):
        row = {"context": "1 + " * 10_000, "input": "", "answer": [1]}
        samples = samples_of(INFINITEBENCH, task, [("row 1", row)], {"file": "rows", "limited": False})
        prompting = Prompting(INFINITEBENCH, byte_tokenizer(), positions, None, True, None, max_new_tokens, None)
        return prompting.task(samples).prompts[0]

    for positions in (32_768, 65_536):
        with pytest.raises(UsageError, match="math_calc writes 30000 new tokens"):
            prompt("math_calc", positions)
    assert not prompt("math_calc", 131_072).truncated
    assert len(prompt("math_calc", 32_768, max_new_tokens=2000).tokens) > 30_000
    assert len(prompt("longbook_sum_eng", 4096).tokens) > 2800
