"""Hides a fact in a text and asks for it under every method, from one prefill."""

from kv_lm_eval import Engine, Request

LOG = [f"On day {day} the crew mended the sails, counted the stores and watched the weather." for day in range(1, 21)]
LOG.insert(8, "The captain's parrot is called Marmalade.")
PROMPT = " ".join(LOG) + "\nWhat is the captain's parrot called? The captain's parrot is called"
SETTINGS = ["dense", *(f"{name}:ratio=4" for name in ["snapkv", "pyramidkv", "h2o", "tova", "streaming", "mean"])]

engine = Engine()
[answers] = engine.generate([PROMPT], SETTINGS, max_new_tokens=6, stop_strings=".")
[scores] = engine.score([Request(PROMPT, " Marmalade")], SETTINGS)

print(f"{'setting':20}{'kept':>6}{'MiB':>7}{'log p(right)':>14}  answer")
for setting, answer, score in zip(SETTINGS, answers, scores, strict=True):
    size = answer.cache
    print(f"{setting:20}{size.kept_fraction:6.0%}{size.bytes / 2**20:7.1f}{score.logprob:14.2f}  {answer.text!r}")
