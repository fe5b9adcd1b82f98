"""A setting's key covers a user's code as it was loaded, and the files that its parameters name."""

import importlib
import importlib.util
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from kv_lm_eval import Request, Setting, plugins
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Eviction
from kv_lm_eval.prompt import CompressorFactory

METHODS = """
from dataclasses import dataclass, field
from pathlib import Path

import my_helper
from kv_lm_eval.methods import Eviction
from kv_lm_eval.prompt import Scorer

@dataclass(frozen=True, kw_only=True)
class Mine(Eviction):
    pattern: str = ""
    table: Path | None = None
    quiet: float = field(default=1.0, repr=False)
    log: str = field(default="", compare=False)

    def score(self, layer, recent):
        from my_package import late
        return my_helper.weight() * late.FACTOR * layer.keys[..., 0]

@dataclass(frozen=True, kw_only=True)
class Words(Scorer):
    pattern: str = ""

    def score(self, model, chunks):
        return [chunk.ids for chunk in chunks]
"""
FILES = {
    "my_methods.py": METHODS,
    "my_helper.py": "from my_constants import WEIGHT\ndef weight():\n    return 1 * WEIGHT\n",
    "my_constants.py": "WEIGHT = 1\n",
    "my_package/__init__.py": "",
    "my_package/late.py": "from .inner import FACTOR\n",
    "my_package/inner.py": "FACTOR = 1\n",
    "my_unused.py": "",
    "pattern.json": "[1]",
    "patterns/first.json": "[1]",
}
CODE = [name for name in FILES if name.endswith(".py") and name != "my_unused.py"]


def restart():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]
    plugins.users_class.cache_clear()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    restart()
    yield tmp_path / "project"
    restart()


def edit(name):
    Path(name).write_text(Path(name).read_text() + "\nEDITED = 2\n")


def kv_method(parameters=""):
    return Setting.parse(f"my_methods:Mine:ratio=2{parameters}")


def prompt_method(parameters=""):
    return CompressorFactory.method(f"my_methods:Words{parameters}")


def new_key(make=kv_method, parameters=""):
    restart()
    return json.dumps(make(parameters).describe())


BOTH = pytest.mark.parametrize("make", [kv_method, prompt_method])


@BOTH
@pytest.mark.parametrize("name", CODE)
def test_an_edit_of_any_module_that_is_imported_gives_a_new_key(make, name):
    before = new_key(make)
    edit("my_unused.py")
    assert new_key(make) == before
    edit(name)
    assert new_key(make) != before


@BOTH
@pytest.mark.parametrize("name", CODE[:3])
def test_a_file_that_is_saved_after_loading_leaves_the_key_of_the_code_that_runs(make, name):
    before = new_key(make)
    restart()
    loaded = make()
    edit(name)
    assert json.dumps(loaded.describe()) == before != new_key(make)


def test_a_class_from_python_counts_as_it_was_imported(project, monkeypatch):
    before = new_key()
    restart()
    monkeypatch.syspath_prepend(project)
    module = importlib.import_module("my_methods")
    edit("my_methods.py")
    importlib.import_module("my_package.late")
    assert json.dumps(Setting(module.Mine(), ratio=2).describe()) == before
    assert json.dumps(Setting(importlib.reload(module).Mine(), ratio=2).describe()) == new_key() != before


def test_a_helper_that_was_edited_between_its_import_and_the_methods_never_passes_for_the_edit(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    importlib.import_module("my_helper")
    Path("my_helper.py").write_text(FILES["my_helper.py"].replace("1 *", "-1 *"))
    assert json.dumps(kv_method().describe()) != new_key()


def test_a_notebooks_method_counts_by_its_bytecode_and_constants(monkeypatch):
    cell = "from kv_lm_eval.methods import Eviction\nSIGN = 1\nclass Mine(Eviction):\n"
    cell += "    def score(self, layer, recent):\n        return SIGN * layer.keys[..., 0]\n"

    def key(text):
        monkeypatch.setitem(sys.modules, "my_notebook", notebook := ModuleType("my_notebook"))
        exec(compile(text, "<cell>", "exec"), vars(notebook))
        return Setting(notebook.Mine(), ratio=2).describe()["source"]

    assert key(cell) == key(cell)
    assert len({key(cell), key(cell.replace("keys", "values")), key(cell.replace("= 1", "= -1"))}) == 3


@BOTH
@pytest.mark.parametrize(("value", "file"), [("pattern.json", "pattern.json"), ("patterns", "patterns/first.json")])
def test_a_named_file_counts_by_its_contents_wherever_it_lies(make, value, file, project, tmp_path, monkeypatch):
    before = new_key(make, f":pattern={value}")
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "moved"))
    assert new_key(make, f":pattern={project / value}") == before
    Path(file).write_text("[2]")
    after = new_key(make, f":pattern={value}")
    assert json.loads(after)["source"] != json.loads(before)["source"]


def test_every_parameter_counts_but_a_file_that_is_only_written():
    parameters = ["", ":quiet=2", ":table=pattern.json", ":table=absent", ":log=pattern.json", ":pattern=" + "x" * 999]
    before = [new_key(kv_method, each) for each in parameters]
    assert len(set(before)) == len(before)
    Path("pattern.json").write_text("[2]")
    changed = [each for each, key in zip(parameters, before, strict=True) if new_key(kv_method, each) != key]
    assert changed == [":table=pattern.json"]


def test_a_file_that_changes_under_a_setting_stops_it(engine):
    setting, before = kv_method(":pattern=pattern.json"), new_key(kv_method, ":pattern=pattern.json")
    Path("pattern.json").write_text("[2]")
    assert json.dumps(setting.describe()) not in (before, new_key(kv_method, ":pattern=pattern.json"))
    with pytest.raises(UsageError, match=r"pattern\.json has changed since Mine"):
        engine.score([Request([5, 6, 7], [8])], [setting])


def test_a_scorer_within_adakv_counts_too():
    def adakv(_):
        return Setting.parse("adakv:ratio=2:scorer=my_methods+Mine+pattern=pattern.json")

    keys = {new_key(adakv)}
    for name in ("pattern.json", "my_constants.py"):
        edit(name)
        keys.add(new_key(adakv))
    assert len(keys) == 3


def test_a_class_that_is_made_by_a_call_counts_by_its_functions(project, monkeypatch):
    def made(_):
        score = importlib.import_module("my_helper").weight
        return Setting(type("Made", (Eviction,), {"score": score})(), ratio=2)

    monkeypatch.syspath_prepend(project)
    before = new_key(made)
    edit("my_constants.py")
    assert new_key(made) != before


def test_built_in_methods_count_by_their_version_alone():
    before = Setting.parse("snapkv:ratio=2").describe()
    Path("max").write_text("a file that is named as a parameter's value")
    assert Setting.parse("snapkv:ratio=2").describe() == before
    assert before["pool"] == "max" and "source" not in before


def test_a_function_from_a_module_outside_sys_modules_has_a_digest(project, monkeypatch):
    def load():
        restart()
        spec = importlib.util.spec_from_file_location("task_utils", project / "my_helper.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    monkeypatch.syspath_prepend(project)
    module = load()
    before = plugins.code_digest(module.weight)
    edit("my_constants.py")
    assert plugins.code_digest(module) == before != plugins.code_digest(load().weight)
