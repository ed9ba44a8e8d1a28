"""An environment to try `--environment` with, and to copy. docs/agents.md trains a model in it.

`python -m ladle.environments` prints conversations that teach a small model how tool calls are written.
"""

import json
import random
from typing import Any

NAMES = ["Ann", "Omar", "Maria", "Tom", "Ines", "Ravi", "Zoe", "Igor", "Kofi", "Lena", "Paul", "Sara"]


class Lookup:
    """Dial a person's mobile number. Only the phone book knows it, and it is new in every task."""

    def reset(self, index: int, **record: Any) -> str:
        draw = random.Random(index)  # The episodes of a group get the same task, so that their rewards compare.
        self.name, self.dialled = draw.choice(NAMES), list[int]()
        kinds, numbers = draw.sample(["home", "work", "mobile"], 3), draw.sample(range(100, 1000), 3)
        self.numbers = dict(zip(kinds, numbers, strict=True))
        return f"Please find {self.name}, then dial the mobile number."

    def find(self, name: str) -> str:
        """Find a person in the phone book.

        Args:
            name: The name.
        """
        if name != self.name:
            raise ValueError(f"{name} is not in the phone book.")
        return ", ".join(f"{kind} {number}" for kind, number in self.numbers.items())

    def dial(self, number: int) -> str:
        """Dial a phone number.

        Args:
            number: The number.
        """
        self.dialled.append(number)
        return "ok"

    def get_reward(self) -> float:
        return float(self.dialled == [self.numbers["mobile"]])  # Trying every number earns nothing.


def _format_lesson(seed: int) -> dict[str, Any]:
    """Two calls of other tools. Their arguments are in the request, so no lesson shows how to use a result."""
    draw = random.Random(seed)
    of_people = draw.choice(["greet", "invite", "thank", "warn", "pay", "visit", "hire", "follow"])
    of_things = draw.choice(["open", "close", "print", "lock", "ship", "cancel", "book", "check"])
    name, thing, number = draw.choice(NAMES), draw.choice(["box", "room", "order", "page"]), draw.randrange(100, 1000)
    jobs = [
        (of_people, "a person", f"{of_people} {name}", "name", "string", name),
        (of_things, f"a {thing}", f"{of_things} {thing} {number}", "number", "integer", number),
    ]
    draw.shuffle(jobs)
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Please {jobs[0][2]}, then {jobs[1][2]}."}]
    tools = []
    for verb, noun, _, key, kind, value in jobs:
        properties = {key: {"type": kind, "description": f"The {key}."}}
        parameters = {"type": "object", "properties": properties, "required": [key]}
        tool = {"name": verb, "description": f"{verb.title()} {noun}.", "parameters": parameters}
        tools.append({"type": "function", "function": tool | {"return": {"type": "string"}}})
        call = {"type": "function", "function": {"name": verb, "arguments": {key: value}}}
        result = draw.choice(["ok", "done", "sent", "no errors", "accepted, thank you"])
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": draw.sample(tools, 2)}


if __name__ == "__main__":
    for seed in range(96):
        print(json.dumps(_format_lesson(seed)))
