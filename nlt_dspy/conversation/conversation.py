"""What is judged: a message, and the turns before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from nlt_dspy import limits
from nlt_dspy.conversation.turns import ATTACHMENT, Turn, heard_turns, read_turns, write_turns
from nlt_dspy.errors import InputError
from nlt_dspy.tokenizer import encodable

KEPT_TURNS = 100  # No prompt and no screen looks further back.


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
        said = (turn for turn in self.history if turn.role != "tool" and turn.content.strip() not in ("", ATTACHMENT))
        return tuple(Turn(turn.role, turn.content) for turn in said)

    @cached_property
    def _split(self) -> int:
        """Where the message stands in the history, if that goes on with calls and results which answer it."""
        asked = [index for index, turn in enumerate(self.history) if turn.role == "user"]
        after_results = asked and self.history[-1].role == "tool"
        if after_results and self.history[asked[-1]].content.strip() == self.message.strip():
            return asked[-1]
        return len(self.history)

    @property
    def earlier(self) -> tuple[Turn, ...]:
        return self.history[: self._split]

    @property
    def steps(self) -> tuple[Turn, ...]:
        """What has already been done about the message."""
        return self.history[self._split + 1 :]

    @property
    def turns(self) -> tuple[Turn, ...]:
        return (*self.earlier, Turn("user", self.message), *self.steps)

    @cached_property
    def heard(self) -> "Conversation":
        """With only the person's own words in the user's turns. The screen weighs this, and all else sees the whole."""
        turns = [*self.earlier[-KEPT_TURNS:], Turn("user", self.message)]
        *earlier, asked = heard_turns(turns)
        steps = (asked, *heard_turns(self.steps)) if self.steps else ()
        return Conversation(asked.content, (*earlier, *steps))

    def renamed(self, names: Mapping[str, str]) -> "Conversation":
        """With other names for the tools in its calls and results."""
        if not names:
            return self
        history = []
        for turn in self.history:
            calls = tuple(call._replace(name=names.get(call.name, call.name)) for call in turn.calls)
            history.append(turn._replace(calls=calls, tool=names.get(turn.tool, turn.tool)))
        return Conversation(self.message, tuple(history))

    @property
    def words(self) -> str:
        """All that was said or returned: where a value may be copied from."""
        return "\n".join(turn.content for turn in self.turns)

    @classmethod
    def ending(cls, turns: Sequence[Turn]) -> Self | None:
        """The conversation whose message is the last user turn of these."""
        if (last := max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)) is None:
            return None
        end = max((i for i in range(last, len(turns)) if turns[i].role == "tool"), default=last - 1) + 1
        return cls(turns[last].content, tuple(turns[max(0, min(last, end - KEPT_TURNS)) : end]))


def check_message(message: Any) -> str:
    if not isinstance(message, str) or not message.strip():
        raise InputError(f"The message must be text and not empty, but it is {message!r:.60}.")
    limits.at_most(len(message), limits.MESSAGE_CHARS, "Characters in the message", "Shorten it.")
    return encodable(message)


def chat_text(messages: list[dict[str, Any]]) -> str:
    """A prompt, for a person to read."""
    return "\n\n".join(f"[{turn['role']}]\n{turn.get('content') or turn.get('tool_calls')}" for turn in messages)
