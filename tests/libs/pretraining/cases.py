"""Multiple-choice files with short texts, and their scores from a transformers model, one choice at a time."""

import json
import random

import numpy as np
import torch


def write_arc(path, count=40):
    """Some questions are too long for a context of 12 bytes, and some choices begin alike or are equal."""
    draw = random.Random(0)

    def word(most):
        return "".join(draw.choices("abcé", k=draw.randint(1, most)))

    records = []
    for _ in range(count):
        labels = draw.choice(["ABC", "ABCD", "12345"])
        choices = {"text": [word(4) for _ in labels], "label": list(labels)}
        records.append({"question": word(9), "choices": choices, "answerKey": draw.choice(labels)})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


@torch.no_grad()
def reference_scores(model, records, seq_len):
    """For a model of bytes: every choice's log-probability, the accuracy, and the accuracy per character."""
    every, right = [], []
    for record in records:
        texts, scores = record["choices"]["text"], []
        for text in texts:
            ids = torch.tensor(list(f"Question: {record['question']}\nAnswer: {text}".encode()))[-seq_len - 1 :]
            log_probs = model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])
            scores.append(log_probs[-len(text.encode()) - 1 :].sum().item())
        answer = record["choices"]["label"].index(record["answerKey"])
        right.append([np.argmax(scores) == answer, np.argmax(np.divide(scores, list(map(len, texts)))) == answer])
        every += scores
    return every, *np.mean(right, 0)
