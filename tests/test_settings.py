import pytest
from hypothesis import given
from hypothesis import strategies as st

from kv_lm_eval import Setting
from kv_lm_eval.cli import main
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import registered_methods


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snap_kv:ratio=4", "Did you mean 'snapkv'.*dense, .*h2o"),
        ("snapkv:ratio=4:kernal=5", "Did you mean 'kernel'.*num_sink"),
        ("h2o:ratio=4:kernel=5", "Unknown h2o parameter 'kernel'"),
        ("snapkv:ratio=0.75", "4 means 4:1. To remove 75%, give 4"),
        ("snapkv:ratio=-2", "at least 1"),
        ("snapkv:ratio=nan", "a number"),
        ("snapkv:ratio=inf", "a number"),
        ("snapkv:ratio=true", "a number"),
        ("snapkv:ratio=4:budget=8", "ratio or budget, not both"),
        ("snapkv", "needs a size"),
        ("dense:ratio=4", "keeps everything"),
        ("snapkv:budget=0", "at least 1"),
        ("snapkv:budget=0.25", "a whole number"),
        ("snapkv:ratio=4:kernel=4", "odd"),
        ("snapkv:ratio=4:pool=mean", "max or avg"),
        ("snapkv:ratio=4:num_sink=-1", "at least 0"),
        ("snapkv:ratio=4:kernel=3:pool_size=5", "given twice"),
        ("snapkv:ratio=4:online=true", "no online form"),
        ("mean:ratio=4:prefill_chunk=8", "no online form"),
        ("pyramidkv:ratio=4:decode_interval=8", "no online form"),
        ("h2o:ratio=4:online=maybe", "true or false"),
        ("h2o:ratio=4:skip_layers=0+x", "a number"),
        ("rkv:ratio=4", "needs a budget"),
        ("simcalkv:ratio=4:bias=big", "Invalid bias='big'"),
        ("adakv:ratio=4:scorer=mean", "only scores entries"),
        ("adakv:ratio=4:scorer=tova+kernel=3", "Unknown tova parameter"),
        ("nowhere:Mine:ratio=4", "no module nowhere"),
        ("json:JSONDecoder:ratio=4", "is not a method"),
        ("kivi:budget=64", "not budget"),
        ("kivi:ratio=8", "5.33 at most"),
        ("kivi:ratio=4:bits=2", "not both"),
        ("kivi:bits=3", "4 or 2"),
        ("minicache:ratio=3", "2 at most"),
        ("snapkv:ratio=2:quantize=palu", "takes kivi or kvquant"),
        ("adakv:ratio=2:quantize=kivi", "equal length"),
        ("snapkv:4", "Cannot read '4'"),
        ("streaming:ratio=4:window_size=8", "one of ratio, budget and window_size"),
        ("pyramidkv:ratio=4:beta=2:pyramid_ratio=2", "not both"),
        ("h2o:ratio=4:num_recent=2:heavy_hitter_ratio=0.1", "not both"),
    ],
)
def test_bad_settings_name_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        Setting.parse(text)


def test_spellings_of_one_setting_are_equal():
    plain = Setting.create("snapkv", ratio=4, num_recent=8, kernel=5)
    assert Setting.parse(" SnapKV : ratio = 4.0 :observation_window=8:pool_size=5") == plain
    assert str(plain) == "snapkv:ratio=4:num_recent=8:kernel=5"


def test_a_ratio_is_floored_as_the_decimal_typed():
    assert Setting.parse("tova:ratio=1.1").allot(33, 1)[0].total == 30
    assert Setting.parse("tova:ratio=8").allot(5, 1)[0].total == 1


@given(
    st.lists(st.sampled_from(["snapkv", "h2o", ":", "=", "ratio", ":ratio=4", ":kernel=", "3", "-", ".", "e9", " "]))
)
def test_any_text_is_a_setting_or_a_clear_error(pieces):
    try:
        setting = Setting.parse("".join(pieces))
    except UsageError as error:
        assert str(error).endswith(".")
    else:
        assert Setting.parse(str(setting)) == setting


def test_the_methods_command_lists_every_method_and_parameter(capsys):
    assert main(["methods"]) == 0
    printed = capsys.readouterr().out
    assert set(registered_methods()) <= set(printed.splitlines())
    assert "num_recent=32  kernel=7  pool=max" in printed
