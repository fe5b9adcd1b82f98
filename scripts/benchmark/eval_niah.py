"""Another spelling of `kv-eval niah`."""

from kv_lm_eval.cli import run_command
from niah.commands import sweep

if __name__ == "__main__":
    raise SystemExit(run_command(sweep))
