"""What is judged: a message, and the turns before it."""

from dataclasses import dataclass
from typing import Any, Self

from nlt_dspy import limits
from nlt_dspy.errors import InputError
from nlt_dspy.program.turns import Turn, encodable, read_turns, write_turns


@dataclass(frozen=True)
class Conversation:
    message: str
    history: tuple[Turn, ...] = ()

    @classmethod
    def of(cls, message: Any, history: Any = None) -> Self:
        """From a user's values, which it checks."""
        return cls(check_message(message), read_turns(history))

    @property
    def inputs(self) -> dict[str, Any]:
        """As the arguments of a DSPy module."""
        return {"message": self.message, "history": write_turns(self.history)}

    @property
    def spoken(self) -> tuple[Turn, ...]:
        """The history without calls and results."""
        return tuple(Turn(t.role, t.content) for t in self.history if t.role != "tool" and t.content.strip())


def check_message(message: Any) -> str:
    if not isinstance(message, str) or not message.strip():
        raise InputError(f"The message must be text and not empty, but it is {message!r:.60}.")
    limits.at_most(len(message), limits.MESSAGE_CHARS, "Characters in the message", "Shorten it.")
    return encodable(message)


def transcript(conversation: Conversation) -> str:
    """The conversation as one block of text, for steps that judge it rather than take part in it."""
    earlier = "\n".join(f"{turn.role.capitalize()}: {turn.content}" for turn in conversation.spoken)
    return f"Earlier in the conversation:\n{earlier}\n\n" * bool(earlier) + f"Message: {conversation.message}"


def chat_text(messages: list[dict[str, Any]]) -> str:
    """A prompt, for a person to read."""
    return "\n\n".join(f"[{turn['role']}]\n{turn.get('content') or turn.get('tool_calls')}" for turn in messages)
