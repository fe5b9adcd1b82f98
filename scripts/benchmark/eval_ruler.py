"""Another spelling of `kv-eval ruler`."""

from kv_lm_eval.cli import run_command
from ruler_tasks.commands import sweep

if __name__ == "__main__":
    raise SystemExit(run_command(sweep))
