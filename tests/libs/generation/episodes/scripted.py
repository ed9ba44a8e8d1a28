"""A generator that writes what a test tells it to, in other tokens than the tokenizer would choose."""

import json
import re

from libs.data import ChatTemplate, Prompt
from libs.generation import Episodes, Sampling, Token
from tests.tiny_tokenizer import tiny_tokenizer

END = "<|im_end|>"


class Scripted:
    """`reply(context)` gives a turn's text, with its stop token. A step ends every request."""

    max_tokens, prefilled_tokens = 10**6, 0

    def __init__(self, tokenizer, reply):
        self.tokenizer, self.reply, self.waiting, self.done, self.steps = tokenizer, reply, [], [], []

    def submit(self, request):
        request.left = request.sampling.max_new_tokens
        self.waiting.append(request)

    def step(self):
        self.steps.append(len(self.waiting))
        for request in self.waiting:
            for id_ in self.spell(self.reply(self.tokenizer.decode(request.prompt))):
                request.add(Token(id_, -id_ / 1000, []))
            assert request.done
        self.done, self.waiting = self.done + self.waiting, []

    def spell(self, text):
        pieces = re.findall("|".join([*map(re.escape, self.tokenizer.get_added_vocab()), "(?s:.)"]), text)
        return [id_ for piece in pieces for id_ in self.tokenizer.encode(piece, add_special_tokens=False)]

    def cancel(self, request):
        self.waiting.remove(request)

    def run(self, requests):
        return iter(requests)


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=',:')}</tool_call>{END}"


def in_turn(*turns):
    """A reply that gives these turns one after the other."""
    return lambda context: turns[context.count("<|im_start|>assistant") - 1]


def prompt(text="Go.", **record):
    return Prompt([1], [{"role": "user", "content": text}], None, text, None, [], record, "data.jsonl:1")


def play(reply, prompts=None, count=1, max_tokens=4000, max_new_tokens=400, template=None, seed=0, **options):
    """Every answer, and the generator."""
    template, prompts = template or ChatTemplate(tiny_tokenizer(), "chatml"), prompts or [prompt()]
    generator, episodes = Scripted(template.tokenizer, reply), Episodes(**options)
    sampling = Sampling(max_new_tokens, 1.0, seed=seed, stop_ids=template.stop_token_ids)
    episodes.check(template, prompts, max_tokens)
    groups = episodes.answer(generator, template, prompts, None, sampling, count, max_tokens)
    return [answer for group in groups for answer in group], generator


def assert_trains_each_call_once(answer, requests):
    """Each trained token has exactly the context that it was sampled in."""
    trained = [tuple(each.ids[: at + 1]) for each in answer.episode.branches for at in each.trained.nonzero()[0]]
    sampled = [(*each.prompt, *each.ids[: at + 1]) for each in requests for at in range(len(each.ids))]
    assert sorted(trained) == sorted(sampled)
    assert answer.ids == [ids[-1] for ids in trained] and answer.log_probs == [-id_ / 1000 for id_ in answer.ids]
