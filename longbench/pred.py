"""Writes LongBench predictions."""

from kv_lm_eval.cli import run_command
from longbench.commands import predict

if __name__ == "__main__":
    raise SystemExit(run_command(predict))
