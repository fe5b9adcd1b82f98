"""What is hidden, and how it is asked for."""

from dataclasses import dataclass
from random import Random

from kv_lm_eval.errors import UsageError

_NAMES = [
    "Pepper",
    "Maple",
    "Ginger",
    "Copper",
    "Willow",
    "Amber",
    "Biscuit",
    "Velvet",
    "Comet",
    "Olive",
    "Marble",
    "Clover",
    "Thunder",
    "Peanut",
    "Saffron",
    "Lantern",
    "Walnut",
    "Pebble",
    "Mango",
    "Cobalt",
    "Juniper",
    "Button",
    "Falcon",
    "Nutmeg",
]


@dataclass(frozen=True)
class Needle:
    """`{word}` and `{number}` in any of its texts are drawn anew for each sample."""

    text: str
    question: str
    answer: str
    answer_prefix: str = ""  # starts the reply
    new_tokens: int = 30

    def __post_init__(self) -> None:
        for blank in ("{word}", "{number}"):
            if blank in self.question + self.answer + self.answer_prefix and blank not in self.text:
                raise UsageError(f"The needle has no {blank}, so its question and answer cannot use one.")

    def drawn(self, random: Random) -> "Needle":
        word, number = random.choice(_NAMES), str(random.randrange(10_000, 100_000))
        texts = self.text, self.question, self.answer, self.answer_prefix
        text, question, answer, prefix = (each.replace("{word}", word).replace("{number}", number) for each in texts)
        return Needle(text, question, answer, prefix, self.new_tokens)


NEEDLES = {
    "standard": Needle(  # Greg Kamradt's
        "The best thing to do in San Francisco is eat a sandwich and sit in Dolores Park on a sunny day.",
        "What is the best thing to do in San Francisco?",
        "eat a sandwich and sit in Dolores Park on a sunny day.",
        "The best thing to do in San Francisco is",
    ),
    "word": Needle(
        "The zookeeper's oldest tortoise is called {word}.",
        "What is the zookeeper's oldest tortoise called?",
        "{word}",
        "The zookeeper's oldest tortoise is called",
        new_tokens=4,
    ),
    "number": Needle(
        "The code of the museum's vault is {number}.",
        "What is the code of the museum's vault?",
        "{number}",
        "The code of the museum's vault is",
        new_tokens=8,
    ),
}
