"""What a teacher is asked, to get better instructions or a better description of a tool."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence

import dspy
from gepa.strategies.instruction_proposal import InstructionProposalSignature

from nlt_dspy.lab.optimizers.confusions import Answer, Confusion
from nlt_dspy.lab.optimizers.metric import feedback, with_score
from nlt_dspy.program.privacy import without_long_numbers
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row

_LISTED_TOOLS = 40
_OWN_ROWS = 24
_ROWS_OF_A_NEIGHBOUR = 8
_DRAFTS_SHOWN = 2
_MESSAGE_CHARS = 1000
_EXAMPLE_CHARS = 300
_DESCRIPTION_CHARS = 600
_FORM = "Give only the new text, within ``` marks."


class Teacher:
    """It remembers its drafts, since the same request would only get the same reply."""

    def __init__(self, lm: dspy.BaseLM) -> None:
        self._lm, self._drafts = lm, defaultdict[str, list[str]](list)

    def instructions(self, present: str, setting: str, evidence: str, words: int) -> str:
        wanted = (
            f"Write better instructions, in at most {words} words. Keep what is right in the present ones, and state "
            "the general rule behind each mistake. Leave out the form of the reply, which is added later."
        )
        present_text = f"This is the present text:\n```\n{present}\n```"
        return self._ask(setting, present_text, f"Here is how it did on some messages:\n{evidence}", wanted) or present

    def selection_instructions(self, program: Program, answers: Sequence[Answer], words: int) -> str:
        involved = [name for answer in answers for name in (*answer.row.tools, *answer.chosen)]
        listed = list(dict.fromkeys([*involved, *program.task.names]))[:_LISTED_TOOLS]
        setting = "An assistant follows instructions to decide which of its tools a message needs. Its tools:\n- "
        setting += "\n- ".join(_tool(program, name) for name in listed)
        evidence = "\n\n".join(
            f"{_quoted(row)}\nChosen: {_listed(chosen)}\n{feedback(row.tools, chosen, scores, {})}"
            for row, chosen, scores in answers
        )
        return self.instructions(program.steps["select"].instructions or "", setting, evidence, words)

    def description(self, program: Program, confusion: Confusion, group: Sequence[str], rows: Sequence[Row]) -> str:
        """`group` are the tools that are confused with each other, and `rows` those that examples may come from."""
        name, mistaken = confusion.tool, {row.id for row in confusion.mistakes}

        def examples(tool: str, count: int) -> list[str]:
            needing = [row for row in rows if tool in row.tools and row.id not in mistaken]
            return [_quoted(row, _EXAMPLE_CHARS) for row in needing[:count]]

        sections = {
            "It was missed for these messages, which need it": [
                with_score(f"{_quoted(row)} (chosen: {_listed(chosen)})", scores.get(name))
                for row, chosen, scores in confusion.missed
            ],
            "It was wrongly chosen for these": [
                with_score(f"{_quoted(row)} (needed: {_listed(row.tools)})", scores.get(name))
                for row, _, scores in confusion.wrongly_chosen
            ],
            "These need it too": examples(name, _OWN_ROWS),
            "It is confused with these tools, each shown with messages of its own": [
                "\n  ".join([_tool(program, other), *examples(other, _ROWS_OF_A_NEIGHBOUR)])
                for other in group
                if other != name
            ],
        }
        return self._ask(
            "An assistant decides from a tool's description whether a message needs that tool.",
            f"The tool is {_tool(program, name)}",
            *("\n- ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines),
            f"Write a better description of when to use {name}, in at most 50 words. Say what its messages have in "
            "common, in words that set it apart from the other tools. Then quote two or three short, typical "
            "phrasings, with nobody's name or number. Name no other tool, and claim nothing that it cannot do.",
        )

    def _ask(self, *paragraphs: str) -> str:
        drafts = self._drafts[request := "\n\n".join(paragraphs)]
        tried = "".join(f"\n\nThis was tried already:\n{draft}" for draft in drafts[-_DRAFTS_SHOWN:])
        output = self._lm(f"{request} {_FORM}{tried}")[0]
        reply = (output["text"] if isinstance(output, dict) else output) or ""
        drafts.append(InstructionProposalSignature.output_extractor(reply.strip())["new_instruction"])
        return drafts[-1]


def _tool(program: Program, name: str) -> str:
    description = program.descriptions.get(name, program.task.by_name[name].description)
    return f"{name}: {textwrap.shorten(description, _DESCRIPTION_CHARS) or '(no description)'}"


def _quoted(row: Row, chars: int = _MESSAGE_CHARS) -> str:
    """With the turn before it, without which a reply such as "yes" says nothing."""
    texts = [row.message, *(turn.content for turn in row.history[-1:] if turn.content)]
    return ", after ".join(json.dumps(without_long_numbers(text[:chars]), ensure_ascii=False) for text in texts)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "no tool"
