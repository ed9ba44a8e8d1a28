"""Putting the model's tool calls back into a conversation's history."""

from libs.data import ChatTemplate
from libs.data.chat.conversation import Message
from libs.errors import UserError


def require_tool_template(template: ChatTemplate) -> None:
    if not (template.renders_tools and template.renders_calls and template.renders_results):
        raise UserError(
            f"--tools: the {template.name} would leave out the tools, their calls or their results. Pass a "
            "--chat_template that renders them, such as chatml."
        )


def for_history(answer: Message, history: list[Message]) -> Message:
    """The parsed answer as the chat template takes it: with its reasoning only once, and an id for each call."""
    if "</think>" in answer["content"]:
        answer.pop("reasoning_content", None)
    earlier = sum(len(message.get("tool_calls", ())) for message in history)
    for number, call in enumerate(answer.get("tool_calls", ()), earlier + 1):
        call.setdefault("id", f"call{number:05}")  # Mistral's templates insist on nine letters or digits.
    return answer | {"content": answer["content"].strip()}
