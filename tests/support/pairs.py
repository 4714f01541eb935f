"""Pairs of answers, and DPO's formula on transformers' logits."""

import random
from collections import defaultdict

import torch
import torch.nn.functional as F

from tests.support.chats import write_records

_WORDS = ["the", "cat", "dog", "sees", "chases", "a", "small", "bird", "and", "sleeps"]


def random_pairs(count, seed=0):
    """Returns pairs of uneven lengths. Only their rejected answers have a number."""
    chance = random.Random(seed)

    def text(most):
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, most)))

    return [
        {"prompt": text(3), "chosen": text(9), "rejected": f"{text(5)} seven"} for _ in range(count)
    ]


def write_pairs(path, count, seed=0):
    return write_records(path, random_pairs(count, seed))


def pairs_in(samples):
    """Returns a batch's pairs, each as its two sides' lists of (ids, labels)."""
    pairs = defaultdict(lambda: ([], []))
    arrays = (samples[x] for x in ("input_ids", "labels", "document_ids", "side_ids"))
    for row, (ids, labels, documents, sides) in enumerate(zip(*arrays, strict=True)):
        for own in (documents == n for n in range(documents.max() + 1)):
            pair, side = divmod(int(sides[own][0]), 2)
            pairs[row, pair][side].append((torch.tensor(ids[own]), torch.tensor(labels[own])))
    return list(pairs.values())


def dpo_by_formula(model, reference, pairs, beta=0.1, length_normalized=False, sft_weight=0):
    """Returns the loss and the metrics of those pairs. Each conversation is run alone."""

    def log_prob(of, side):
        logits = (of(ids[None]).logits[0].double() for ids, _ in side)
        pieces = zip(logits, side, strict=True)
        return -sum(F.cross_entropy(x, labels, reduction="sum") for x, (_, labels) in pieces)

    def table(measure):
        return torch.stack([torch.stack([measure(side) for side in pair]) for pair in pairs])

    ours = table(lambda side: log_prob(model, side))
    with torch.no_grad():
        theirs = table(lambda side: log_prob(reference, side))
    lengths = table(lambda side: sum((labels >= 0).sum() for _, labels in side))
    chosen, rejected = (beta * (ours - theirs) / (lengths if length_normalized else 1)).T
    chosen_loss = -ours[:, 0].sum() / lengths[:, 0].sum()
    return {
        "loss": -F.logsigmoid(chosen - rejected).mean() + sft_weight * chosen_loss,
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).double().mean(),
        "chosen_loss": chosen_loss,
    }
