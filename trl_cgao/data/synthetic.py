"""The demo's synthetic preferences, in which three groups like what a fourth dislikes."""

import random
from itertools import product

from .columns import compare
from .rows import ASSISTANT, HUMAN, Row

# What each group adds to a reply's score for: an excited opening, a practice tip, a safety note.
TASTES = {"students": (3, 2, 0), "hobbyists": (3, 0, 1), "parents": (3, 2, 1), "experts": (-3, 0, 2)}

_QUESTIONS = ("How do I learn {}?", "Can I teach myself {}?", "Where do I start with {}?", "Is {} hard to pick up?")
_TOPICS = (
    *("baking", "rowing", "welding", "pottery", "climbing", "juggling", "sailing", "sewing", "skating", "fencing"),
    *("archery", "carpentry", "diving", "gardening", "cycling", "surfing", "beekeeping", "skiing", "boxing", "hiking"),
    *("painting", "fishing", "camping", "dancing", "swimming", "riding", "brewing", "caving", "running", "carving"),
)
# For each feature: sentences without it, and sentences with it.
_SENTENCES = (
    (("It takes time.", "That can be done."), ("Wow, what fun!", "Oh, you will love it!")),
    (("People differ.", "There are many ways."), ("Practise every day.", "Start with small goals.")),
    (("That is all.", "So it goes."), ("Learn the risks first.", "Always put safety first.")),
)


def synthetic_preferences(pairs_per_prompt: int = 6, seed: int = 0) -> list[Row]:
    """Pairs of three-sentence replies to 120 prompts, labelled by each group's rule in `TASTES`."""
    rng = random.Random(seed)
    kinds = list(product((0, 1), repeat=len(_SENTENCES)))
    rows = []
    for question, topic, _ in product(_QUESTIONS, _TOPICS, range(pairs_per_prompt)):
        first, second = rng.sample(kinds, 2)
        rows.append(
            {
                "prompt": f"{HUMAN} {question.format(topic)}{ASSISTANT}",
                "chosen": _write(first, rng),
                "rejected": _write(second, rng),
                "preferences": {name: compare(_score(first, name), _score(second, name)) for name in TASTES},
            }
        )
    return rows


def _write(features: tuple[int, ...], rng: random.Random) -> str:
    return "".join(f" {rng.choice(sentences[has])}" for sentences, has in zip(_SENTENCES, features, strict=True))


def _score(features: tuple[int, ...], name: str) -> float:
    return sum(has * points for has, points in zip(features, TASTES[name], strict=True))
