"""`python -m kv_lm_eval` is `kv-eval`, in the form that torchrun and accelerate launch."""

from kv_lm_eval.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
