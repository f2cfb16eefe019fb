"""The adapter of each style."""

from nlt_dspy.styles.action import Action
from nlt_dspy.styles.ask import Ask
from nlt_dspy.styles.base import StyleAdapter
from nlt_dspy.styles.grid import Grid
from nlt_dspy.styles.json import Json
from nlt_dspy.styles.names import Names
from nlt_dspy.styles.native import Native

ADAPTERS: dict[str, type[StyleAdapter]] = {
    "grid": Grid,
    "ask": Ask,
    "names": Names,
    "action": Action,
    "json": Json,
    "native": Native,
}
