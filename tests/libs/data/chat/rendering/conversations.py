"""Short ways to write a conversation and to read what it was encoded to."""

from itertools import groupby

from libs.data.chat.conversation import Conversation
from libs.data.chat.encoding import ChatEncoder
from libs.data.chat.template import ChatTemplate
from tests.tiny_tokenizer import tiny_tokenizer

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:PROMPT{% endif %}"
)


def template_with(body="{{ m.content }}", prompt=""):
    """A template that writes `body` for each message `m`, and ends its generation prompt with `prompt`."""
    return PLAIN.replace("BODY", body).replace("PROMPT", "{{ '" + prompt + "' }}")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    return [say(("user", "assistant")[at % 2], text) for at, text in enumerate(contents)]


def tide(port):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


def encode(messages, template=None, source=None, trained=None, **fields):
    """Each branch as text with its trained tokens in ⟦brackets⟧, and the notes. `template` may be a tokenizer."""
    tokenizer = template if hasattr(template, "decode") else tiny_tokenizer(template)
    if trained is None:
        trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    notes, texts = [], []
    encoder = ChatEncoder(ChatTemplate(tokenizer, source))
    for ids, in_loss, _ in encoder.encode(Conversation(messages, trained, **fields), notes):
        runs = groupby(zip(ids.tolist(), in_loss, strict=True), lambda pair: pair[1])
        decoded = [(on, tokenizer.decode([id_ for id_, _ in run])) for on, run in runs]
        text = "".join(f"⟦{part}⟧" if on else part for on, part in decoded)
        texts.append(text.replace("<|im_start|>", "^").replace("<|im_end|>", "$"))
    return texts, notes
