"""Another spelling of `kv-eval zeroshot`."""

from kv_lm_eval.cli import run_command
from kv_lm_eval.suites.zeroshot import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
