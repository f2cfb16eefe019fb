"""Selecting with a model that no compile has fitted, and that may be weak. The screen steadies it."""

from functools import partial

from nlt_dspy.agent.consent import SELECTED, screen_scores
from nlt_dspy.concurrency import off_loop
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.errors import ReplyError
from nlt_dspy.lm.sending import Usage
from nlt_dspy.program.task import Style
from nlt_dspy.selection import Selection
from nlt_dspy.selector import Selector

_MANY_TOOLS = 3
_LIKELIEST = 0.4  # The score with which the screen still backs its top tool. Set on development requests.


async def steadied_selection(selector: Selector, conversation: Conversation) -> Selection:
    """Untuned, a small model says Yes to most tools, if it keeps the form at all. The screen then holds it back."""
    program = selector.program
    may_ask = not (program.fitted_for or program.task.style.kind == "ask" or program.task.deadline)
    screen = partial(off_loop, lambda: screen_scores(program, conversation))
    try:
        selection = await selector.acall(**conversation.inputs)
    except ReplyError as error:
        spent = getattr(error, "usage", Usage())
        if spent.malformed < 2 or not may_ask:
            raise
    else:
        spent = selection.usage
        if not program.fitted_for and len(selection.tools) >= _MANY_TOOLS:
            selection.tools = _held_back(selection, await screen(), is_weak=False)
        # Told to mend its reply, such a model may write No on every line.
        gave_up = may_ask and spent.malformed and not selection.tools
        if not (gave_up and (scores := await screen()) and max(scores.values()) >= SELECTED):
            return selection
    # It can still say Yes or No about one tool at a time.
    asking = Selector(program.but(task=program.task.but(style=Style(kind="ask"))), lm=selector.get_lm())
    selection = await asking.acall(**conversation.inputs)
    selection.usage.add(spent)
    selection.tools = _held_back(selection, await screen(), is_weak=True)
    return selection


def _held_back(selection: Selection, screen: dict[str, float] | None, is_weak: bool) -> list[str]:
    """Of a model that picks mostly what the screen finds no sign of, only the picks that the screen backs."""
    if screen is None:
        return sorted(selection.tools, key=lambda name: -selection.scores[name])[:1] if is_weak else selection.tools
    enough = min(SELECTED, max(_LIKELIEST, *screen.values()))
    backed = [name for name in selection.tools if screen[name] >= enough]
    return backed if is_weak or 2 * len(backed) < len(selection.tools) else selection.tools
