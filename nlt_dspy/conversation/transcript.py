"""A conversation as text in a prompt. Each turn takes one line, so nothing inside it can pass for another turn."""

import json
import re
from collections.abc import Sequence

from nlt_dspy.conversation.conversation import KEPT_TURNS, Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.tools.repeats import mentions_a_repeat
from nlt_dspy.tools.tool import written_call

HISTORY_BUDGET = 8000  # In characters, as are the next three.
DEMO_BUDGET = 1500  # Each demo is paid for in every request.
_OLD_RESULT_CHARS = 600  # Of a result before the latest calls.
_GIST_CHARS = 300  # Of a result, where only tools are chosen.
# A server's tokenizer would take these for its chat template's own.
_TEMPLATE_MARK = re.compile(
    r"<(?=[|｜]|/?s>|<?/?SYS>|[be]os>|(?:start|end)_of_turn>|/?(?:think|tool_call|tool_response)>)"
    r"|\[(?=/?(?:INST|THINK|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\])"
)


def transcript(conversation: Conversation, budget: int = HISTORY_BUDGET) -> str:
    """For steps that judge the conversation rather than take part in it."""
    earlier = _lines(conversation.earlier, budget)
    opening = f"Earlier in the conversation:\n{earlier}\n\n" if earlier else ""
    return f"{opening}Message: {inert(conversation.message)}{steps_taken(conversation, budget)}"


def gist(conversation: Conversation) -> Conversation:
    """With earlier turns' results cut short. They are most of a prompt, and a choice of tools copies no value."""
    earlier, rest = conversation.earlier, conversation.history[len(conversation.earlier) :]
    short = (
        turn._replace(content=_cut(turn.content, _GIST_CHARS)) if turn.role == "tool" else turn for turn in earlier
    )
    return Conversation(conversation.message, (*short, *rest))


def steps_taken(conversation: Conversation, budget: int = HISTORY_BUDGET) -> str:
    steps = _lines(conversation.steps, budget)
    rule = "" if mentions_a_repeat(conversation.message) else ", and not to be done again"
    return f"\n\nAlready done for this message{rule}:\n{steps}" if steps else ""


def briefing(system: str) -> str:
    """A caller's system prompt, which may hold values and rules that the conversation lacks."""
    return f"The assistant was told: {one_line(_cut(system, HISTORY_BUDGET))}\n\n" if system.strip() else ""


def newest(turns: Sequence[Turn], budget: int = HISTORY_BUDGET) -> list[Turn]:
    """The latest turns that fit the budget. One turn takes at most half, and an older result far less."""
    kept, most, left = list[Turn](), budget // 2, budget
    for turn in reversed(turns[-KEPT_TURNS:]):
        turn = turn._replace(content=_cut(turn.content, most if turn.role == "tool" else budget // 2))
        left -= len(turn.content) + min(len(str(turn.calls)), budget // 4) + 12
        if left < 0:
            break
        kept.append(turn)
        most = min(most, _OLD_RESULT_CHARS) if turn.calls else most
    return kept[::-1]


def inert(text: str) -> str:
    return _TEMPLATE_MARK.sub(r"\g<0> ", text)


def one_line(text: str) -> str:
    return inert(" ".join(text.split()))


def _cut(text: str, most: int) -> str:
    """A turn's end matters as much as its start: that is where a question stands."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"


def _lines(turns: Sequence[Turn], budget: int) -> str:
    lines = []
    for turn in newest(turns, budget):
        if turn.role == "tool":
            # As written, JSON needs no quotes, and escaping its own would double its tokens.
            text = turn.content if turn.content[:1] in ("[", "{") else json.dumps(turn.content, ensure_ascii=False)
            lines.append(f"Result of {turn.tool[:200] or 'the call'}: {text}")
        elif turn.content.strip():
            lines.append(f"{turn.role.capitalize()}: {turn.content}")
        if turn.calls:
            lines.append(_cut("Assistant called " + ", ".join(written_call(*call) for call in turn.calls), budget // 4))
    return "\n".join(map(one_line, lines))
