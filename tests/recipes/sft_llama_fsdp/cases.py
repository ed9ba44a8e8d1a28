"""A small chat data set, the plain transformers loop to compare with, and many runs to one launch."""

import json
import random

import torch

from tests.launch import load_recipe, on_ranks, read_metrics
from tests.tiny_models import reference_loss
from tests.tiny_tokenizer import tiny_tokenizer

RECIPE = "sft_llama_fsdp"
BATCH, RATE, DECAY, CLIP = 6, 2e-3, 0.1, 1.0
COMMON = {
    **{"global_batch_size": BATCH, "seq_len": 128, "shuffle": False, "val_set_size": 0, "preview_tokens": 0},
    **{"learning_rate": RATE, "lr_scheduler": "constant", "warmup_ratio": 0, "weight_decay": DECAY},
    **{"grad_clip": CLIP, "adam_eps": 1e-6, "dtype": "float32", "device": "cpu"},
}


def conversations(count=13, seed=0):
    """Unequal in length, with shared starts, a duplicate, a prefix of another and an untrained turn.

    The default count leaves a last step of one example, so that some ranks have none.
    """
    generator = random.Random(seed)

    def turn(role):
        words = generator.choices(["the", "cat", "is", "of", "going", "to", "sea"], k=generator.randint(1, 5))
        return {"role": role, "content": " ".join(words)}

    system = {"role": "system", "content": "Answer in the style of a sailor."}
    chats = [[system] * (index % 2) + [turn("user"), turn("assistant")] for index in range(count)]
    chats[1] = chats[3]
    chats[2] = [*chats[0], turn("user"), turn("assistant")]
    chats[4] = [turn("user"), turn("assistant") | {"weight": 0}, turn("user"), turn("assistant")]
    return [{"messages": messages} for messages in chats]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def encode(record, tokenizer=None):
    """(ids, trained), from apply_chat_template alone."""
    tokenizer, messages = tokenizer or tiny_tokenizer(), record["messages"]

    def ids_of(messages, prompt=False):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)

    ids = ids_of(messages)
    trained = [False] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            start = len(ids_of(messages[:index], prompt=True))
            stop = ids.index(tokenizer.eos_token_id, start) + 1
            trained[start:stop] = [True] * (stop - start)
    return ids, trained


def mean_loss(model, records):
    tokenizer = tiny_tokenizer()
    examples = [encode(record, tokenizer) for record in records]
    return reference_loss(model, examples) / sum(sum(trained) for _, trained in examples)


def train_reference(model, records, epochs=1, loss_of=mean_loss):
    """Trains `model` in place, one example at a time. Returns each step's loss and gradient norm."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, history = torch.optim.AdamW(groups, RATE, (0.9, 0.95), 1e-6), {"loss": [], "grad_norm": []}
    for start in [*range(0, len(records), BATCH)] * epochs:
        optimizer.zero_grad()
        loss = loss_of(model, records[start : start + BATCH])
        loss.backward()
        history["grad_norm"].append(torch.nn.utils.clip_grad_norm_(parameters, CLIP).item())
        history["loss"].append(loss.item())
        optimizer.step()
    return history


def history_of(folder):
    return {key: read_metrics(folder, key) for key in ("loss", "grad_norm")}


def command_line(flags):
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


def call(script, recipe=RECIPE, **flags):
    """Runs one of the recipe's scripts in this process. A refusal is a UserError."""
    from libs.training.flags.parsing import parse_flags

    module = load_recipe(recipe, script)
    function = getattr(module, script)
    [flags_class] = [kind for kind in function.__annotations__.values() if kind]
    try:
        function(parse_flags(flags_class, command_line(flags)))
    except SystemExit as stop:
        assert not stop.code


def train_each(runs, ranks=1, env=None):
    """Starts `ranks` once, and trains with each set of flags in turn."""

    def train():
        from tests.recipes.sft_llama_fsdp.cases import call

        for flags in runs:
            call("train", **COMMON | flags)

    on_ranks(ranks, train, env=env)


RELATIONS = {"NA": "near", "/place/in": "in", "/place/in_part": "partly in", "/person/from": "from"}


def relation_records(count):
    """OpenNRE records in which the words between the entities give the relation away."""
    records = []
    for index in range(count):
        relation, words = list(RELATIONS.items())[index % len(RELATIONS)]
        head, tail = "ab"[: 1 + index % 2], "xyz"[index % 3]
        text = f"{head} {words} {tail}"
        spans = {"h": {"name": head, "pos": [0, len(head)]}, "t": {"name": tail, "pos": [len(text) - 1, len(text)]}}
        records.append({"text": text, "relation": relation, **spans})
    return records
