"""Compresses LongBench's and InfiniteBench's contexts."""

from kv_lm_eval.cli import run_command
from longbench.commands import compress

if __name__ == "__main__":
    raise SystemExit(run_command(compress))
