"""Makes the stock `lm_eval` command know hf-kvcompressed.

lm-eval 0.4.13 has no plug-in discovery, so kv_lm_eval.pth installs this import hook when Python starts. It does
nothing until `lm_eval.models` is imported, and registers after that module: lm-eval loads its own models only while
its registry is empty.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

NAME = "hf-kvcompressed"
TARGET = "kv_lm_eval.harness.model:KVCompressedLM"


def register() -> None:
    from lm_eval.api.registry import model_registry

    if NAME not in model_registry:
        model_registry.register(NAME, target=TARGET)


class _RegisterAfterModels:
    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "lm_eval.models" or self.searching:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: "ModuleType") -> None:
            execute(module)
            register()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if not any(isinstance(finder, _RegisterAfterModels) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RegisterAfterModels())
