"""Tools' names, resolved once.

Thresholds belong to the prompt that they were fitted on. So a program that is given other tools still scores the fitted
ones, under their fitted names. Whatever scores works on `task` or `tuned`. A conversation comes in through
`named_as_in`, and results leave through `by_name`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.program.task import Task
from nlt_dspy.tools.tool import Tool, match_names, match_tools


class ScoredTools:
    def __init__(
        self, offered: Task, fitted: Sequence[Tool], wording: Mapping[str, str] | None, descriptions: Mapping[str, str]
    ) -> None:
        known = match_tools(offered.tools, fitted) if fitted else {}
        self.names = {name: known.get(name, name) for name in offered.names}  # By present name.
        self.present = {scored: name for name, scored in self.names.items()}  # And back.
        tools = {tool.name: tool for tool in fitted}
        for tool, name in zip(offered.tools, self.names.values(), strict=True):
            tools[name] = tool.renamed(name) if tool.aliases else tool.but(name=name)
        self.task = offered.but(tools=tuple(tools.values()))  # Arrays of scores are in its order.
        # Added or reworded since the thresholds were fitted. Their tuning is dropped.
        self.changed = [name for name, tool in tools.items() if wording and wording.get(name) != tool.wording]
        self.descriptions = {name: text for name, text in descriptions.items() if name not in self.changed}
        self.tuned = self.task.with_descriptions(self.descriptions)  # As a language model is told of them.
        place = {name: index for index, name in enumerate(tools)}
        self.places = [place[name] for name in self.names.values()]  # Of the tools that are offered now.

    def by_name(self, values: np.ndarray | Mapping[str, Any]) -> dict[str, Any]:
        """The values of the tools that are offered now, under their present names."""
        if isinstance(values, np.ndarray):
            return dict(zip(self.names, values[self.places].tolist(), strict=True))
        return {name: values[scored] for name, scored in self.names.items() if scored in values}


def named_as_in(task: Task, conversation: Conversation) -> Conversation:
    """Calls that were made under a tool's alias get the name that it has in this task."""
    if not task.aliases:
        return conversation
    called = dict.fromkeys(call.name for turn in conversation.history for call in turn.calls)
    matched = match_names(called, [*task.names, *task.aliases])
    return conversation.renamed({name: task.aliases[old] for name, old in matched.items() if old in task.aliases})
