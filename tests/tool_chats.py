"""Made-up conversations that teach a model to call tools, and the flags of a short run on them."""

import json
import random

CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Delhi", "Quito", "Rome", "Seoul", "Accra", "Perth", "Sofia"]
NAMES = ["Ann", "Omar", "Li", "Maria", "Tom", "Ines", "Ravi", "Zoe", "Igor", "Kofi"]
WORDS = ["lamp", "river", "apple", "chair", "cloud", "tiger", "stone", "paper", "clock", "bread"]
NUMBERS = range(2, 99)

# Each tool's description, the values of its parameters, a question, and the answer once the result is known.
TASKS = {
    "get_temperature": ("The temperature in a city.", {"city": CITIES}, "How warm is {city}?", "It is {} degrees."),
    "multiply": ("Multiply two numbers.", {"x": NUMBERS, "b": NUMBERS}, "What is {x} times {b}?", "It is {}."),
    "get_age": ("A person's age.", {"name": NAMES}, "How old is {name}?", "{name} is {} years old."),
    "lookup": ("The value of a key.", {"key": WORDS}, "Look up {key}.", "The value of {key} is {}."),
    "count_stock": ("Count an item.", {"item": WORDS, "city": CITIES}, "How many of {item} in {city}?", "We have {}."),
    "distance": (
        "Miles between cities.",
        {"start": CITIES, "end": CITIES},
        "How far is {start} from {end}?",
        "{} miles.",
    ),
    "open_box": ("Open a box.", {"number": NUMBERS}, "What is in box {number}?", "Box {number} holds {}."),
    "find_page": ("Search the book.", {"query": WORDS}, "Which page mentions {query}?", "Page {}."),
}
TRAINING = [
    *("--base_model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--chat_template", "chatml", "--train_steps", 24),
    *("--global_batch_size", 4, "--learning_rate", 2e-4, "--seq_len", 512, "--val_set_size", 0, "--preview_tokens", 0),
]


def definition(name):
    description, values = TASKS[name][:2]
    properties = {key: {"type": "integer" if pool is NUMBERS else "string"} for key, pool in values.items()}
    parameters = {"type": "object", "properties": properties, "required": list(values)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def conversation(seed):
    """A question, a call of one of the two tools, its result and the answer."""
    draw = random.Random(seed)
    names = draw.sample(list(TASKS), 2)
    _, values, question, answer = TASKS[name := draw.choice(names)]
    arguments, result = {key: draw.choice(pool) for key, pool in values.items()}, draw.choice(NUMBERS)
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    messages = [
        {"role": "user", "content": question.format(**arguments)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(result)},
        {"role": "assistant", "content": answer.format(result, **arguments)},
    ]
    return {"messages": messages, "tools": list(map(definition, names))}


def write_training_data(path):
    path.write_text("".join(json.dumps(conversation(seed)) + "\n" for seed in range(96)))
    return path
