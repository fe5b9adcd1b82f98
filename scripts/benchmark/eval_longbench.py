"""Another spelling of `kv-eval longbench`."""

from kv_lm_eval.cli import run_command
from longbench.commands import sweep

if __name__ == "__main__":
    raise SystemExit(run_command(sweep))
