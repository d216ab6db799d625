"""Refuses a message that the chat template would drop, or would show under another role."""

import re
from collections.abc import Callable

from baton.errors import InvalidRequestError
from orchestrator.inputs.chat.messages import Message
from orchestrator.inputs.chat.template_features import TemplateFeatures

_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_SAMPLE_TEXT = re.compile(r"sample_(\d+)_text", re.IGNORECASE)


def require_known_roles(
    messages: list[Message], features: TemplateFeatures, template_source: str
) -> None:
    """Refuses a role that the template does not know.

    A role beyond OpenAI's passes if the template names it, or writes out whatever role it is given.
    """
    if features.shows_any_role:
        return
    known = set(_STANDARD_ROLES)
    for index, message in enumerate(messages):
        role = message["role"]
        if role in known:
            continue
        if f"'{role}'" not in template_source and f'"{role}"' not in template_source:
            raise InvalidRequestError(
                f"messages[{index}].role is {role!r:.64}, which the model's chat template "
                "does not know; use system, user, assistant or tool"
            )
        known.add(role)


def require_all_shown(
    messages: list[Message], features: TemplateFeatures, render: Callable[[list[Message]], str]
) -> None:
    """Refuses a chat if the template leaves one of its messages out.

    To find out, an unusual chat is rendered once more, with a sample text in each message.
    """
    if features.shows_every_turn and _is_usual(messages, features):
        return
    # Tool use is not checked: calls and results have a fallback, and a template may rightly leave
    # out the text beside a call.
    samples = {
        index: message | {"content": f"sample_{index}_text"}
        for index, message in enumerate(messages)
        if message["content"] and message["role"] != "tool" and "tool_calls" not in message
    }
    text = render([samples.get(index, message) for index, message in enumerate(messages)])
    shown = set(_SAMPLE_TEXT.findall(text))
    for index, message in samples.items():
        if str(index) not in shown:
            raise InvalidRequestError(
                f"messages[{index}] would not reach the model, whose chat template leaves out "
                f"a message with the role {message['role']!r:.64} at that place; "
                "move its text into another message"
            )


def _is_usual(messages: list[Message], features: TemplateFeatures) -> bool:
    """Returns whether a chat is like the samples that the template was tested with.

    Those have OpenAI's roles, a system message only at the start, and a user's or tool's message
    last.
    """
    roles = [message["role"] for message in messages]
    turns = roles[1:] if features.shows_system_message and roles[:1] == ["system"] else roles
    return set(turns) <= {"user", "assistant", "tool"} and turns[-1:] in (["user"], ["tool"])
