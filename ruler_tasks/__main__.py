from kv_lm_eval.cli import run_command, with_commands
from ruler_tasks.commands import generate, predict, score

if __name__ == "__main__":
    raise SystemExit(run_command(with_commands({"generate": generate, "predict": predict, "score": score})))
