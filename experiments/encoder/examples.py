"""Training examples: rows as they were written, joined in pairs, put into frames, padded, and mistyped."""

import random
import re
from collections import defaultdict
from typing import NamedTuple

from experiments.encoder.catalogs import HERE, About, Catalog, Line, lines_of, turns_of
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.screen.features import in_words

# The stances that a row's kind allows for a tool that it mentions, in the order of `nlt_dspy.encoder.heads.STANCES`.
_ASKED, _QUESTIONED, _REFUSED, _NOT_NOW = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 1, 1)
_STANCES = {"about": _QUESTIONED, "state": _QUESTIONED, "refusal": _REFUSED, "mention": _NOT_NOW, "dialogue": _NOT_NOW}
_UNWANTED = (0, 1, 1, 1)
_IDLE = {"foreign": 6, "notes": 2, "made note": 3, "smalltalk": 2, "handovers": 3, "captions": 1.5, "background": 7}
_IDLE |= {"signatures": 1, "made signature": 0.7, "accept": 0.5, "pictures": 0.7}
_JOINS = (". ", ". ", " and ", " and ", ", and ", ", also ", ". Also, ", ", then ", " ", ", ", " plus ", "; ", " + ")
_REQUEST = re.compile(
    r"(?:(?P<question>(?:what|when|where|which|who|why|how) [^.?!]+)"
    r"|(?:i need|i want|i'd like|can i (?:get|have)|(?:show|give|get) me) (?P<thing>(?:an?|the|my|some) [^.?!]+)"
    r"|(?P<verb>is|are|can|does|will) (?P<who>i|it|there|we|(?:my|the) \w+) (?P<rest>[^.?!]+)"
    r"|(?P<wish>please |(?:can|could) you |i (?:want|need|would like) to |i'd like to )?(?P<do>[^.?!]+))[.?!]?"
)
_SHORTHAND = {"you": "u", "please": "pls", "to": "2", "are": "r", "thanks": "thx", "your": "ur", "what": "wat"}


class Example(NamedTuple):
    parts: list[tuple[str, bool | None]]  # Each with whether it is the person's own point, if that is known.
    stances: dict[About, tuple[int, ...]]
    line: Line
    plain: str = ""  # The person's own point, with no slips. The stock embedder's vector for it is an anchor.
    leans: float = 0.0  # On the earlier turns.
    assent: float | None = None
    foreign: bool = False


class Composer:
    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._padding = {path.stem: lines_of(path) for path in (HERE / "padding").glob("*.txt")}
        self._frames: dict[str, list[str]] = defaultdict(list)
        for line in self._padding.pop("frames"):
            kind, _, frame = line.partition(" | ")
            self._frames[kind].append(frame)
        self._verbs, self._tags = set(self._frames["verbs"][0].split()), self._frames["tags"][0].split()

    def example(self, line: Line, catalog: Catalog) -> Example:
        """The row, or at times something else that is made from its catalog."""
        draw, example = self._chance.random(), _as_written(line)
        if line.history:
            return self._mistyped(example)
        if draw < 0.08:
            return self._mistyped(self._reply(catalog) or example)
        if draw < 0.14:
            example = self._framed(catalog) or example
        elif draw < 0.8:
            example = self._reworded(line) or example
        if self._chance.random() < 0.16:
            example = self._joined(example, _as_written(self._chance.choice(catalog.lines)))
        if self._chance.random() < 0.08:
            example = example._replace(line=example.line._replace(history=self._earlier(catalog)))
        return self._padded(self._mistyped(example), catalog)

    def _pad(self, kind: str) -> str:
        return self._chance.choice(self._padding[kind]).replace("\\n", "\n")

    def _action(self, tool: About) -> str:
        """What the tool does, as a command, if its name or description is one."""
        verb, *rest = in_words(tool.name).lower().split()
        named = " ".join([verb, self._chance.choice(["my", "the", "the", "a", "this"]), *rest]) if rest else ""
        described = re.split(r"[.,;:(]", tool.description.lower())[0]
        described = re.sub(r"^(\w+)s\b", r"\1", re.sub(r"the (user|customer|member)'s", "my", described))
        actions = [text for text in (named, described) if text.partition(" ")[0] in self._verbs and len(text) < 70]
        return self._chance.choice(actions) if actions else ""

    def _framed(self, catalog: Catalog) -> Example | None:
        kind = self._chance.choice(["plain", "plain", "refusal", "refusal", "refusal", "mention", "about"])
        frame, line = self._chance.choice(self._frames[kind]), self._chance.choice(catalog.lines)
        if len(line.asked) != 1 or line.history or line.mentioned or not (action := self._action(line.asked[0])):
            return None
        if kind == "about" and not line.asked[0].changes:
            return None
        text = frame.format(do=action, request=line.message.rstrip(".?!"))
        return _as_written(Line(kind, text, line.asked) if kind == "plain" else Line(kind, text, (), line.asked))

    def _reworded(self, line: Line) -> Example | None:
        """The row's own words, refused or asked for in another way."""
        if len(line.asked) != 1 or line.mentioned or not (parts := _REQUEST.fullmatch(line.message.lower())):
            return None
        if parts["do"] and parts["do"].split()[0] not in self._verbs and not parts["wish"]:
            return None
        asked = parts["question"] or f"if {parts['who']} {parts['verb']} {parts['rest']}"
        form = "" if parts["do"] else " of a thing" if parts["thing"] else " of a question"
        kind = self._chance.choice(["plain", "refusal", "refusal"])
        text = self._frame(kind + form).format(do=parts["do"], thing=parts["thing"], asked=asked, request=line.message)
        return _as_written(Line(kind, text, line.asked) if kind == "plain" else Line(kind, text, (), line.asked))

    def _reply(self, catalog: Catalog) -> Example | None:
        """A yes or a no to an offer."""
        tool, agrees = self._chance.choice(catalog.tools), self._chance.random() < 0.45
        declined = [line for line in catalog.lines if line.history and len(line.mentioned) == 1 and not line.asked]
        if declined and self._chance.random() < 0.3:  # What was declined was an offer, in natural words.
            line = self._chance.choice(declined)
            tool, history = line.mentioned[0], line.history
            if history[-1].role != "assistant" or not history[-1].content.endswith("?"):
                return None
        elif not (history := self._offer(tool, catalog)):
            return None
        text = self._pad("accept" if agrees else "decline")
        line = Line("dialogue", text, (tool,) * agrees, (tool,) * (not agrees), history)
        reply = _as_written(line)._replace(leans=1.0, assent=float(agrees))
        if self._chance.random() < 0.25:
            return self._joined(reply, _as_written(self._chance.choice(catalog.lines)))
        return reply

    def _offer(self, tool: About, catalog: Catalog) -> tuple[Turn, ...]:
        if not (action := self._action(tool)):
            return ()
        history = self._earlier(catalog) if self._chance.random() < 0.2 else ()
        if openings := [line for line in catalog.lines if tool in line.asked + line.mentioned and not line.history]:
            history += turns_of("U", self._chance.choice(openings).message) * (self._chance.random() < 0.5)
        return history + turns_of("A", self._chance.choice(self._frames["offer"]).format(do=action))

    def idle(self, catalog: Catalog) -> Example:
        """Text that asks for nothing, or that is not English."""
        kind = self._chance.choices(list(_IDLE), list(_IDLE.values()))[0]
        made = {"made note": self._note, "made signature": self._signature}
        text = made[kind](catalog) if kind in made else self._pad(kind)
        if kind == "pictures":
            return _as_written(Line("plain", text, unsure=tuple(catalog.tools)))
        if kind == "foreign":
            words = text.split()[: self._chance.choice([3, 5, None])]
            if len(words) > 2 and self._chance.random() < 0.4:  # Names and numbers are the same in any language.
                shared = self._chance.choice(self._frames[self._chance.choice(["people", "values"])][0].split(", "))
                words.insert(self._chance.randint(1, len(words)), shared)
            text = " ".join(words)
            example = _as_written(Line("plain", text, unsure=tuple(catalog.tools)))._replace(foreign=True, plain="")
            return self._tagged(example) if self._chance.random() < 0.15 else example
        history = self._earlier(catalog, offers=False) if kind == "smalltalk" and self._chance.random() < 0.5 else ()
        example = _as_written(Line("aside", text, history=history))
        return example._replace(parts=[(text, None)]) if kind == "accept" else example

    def _note(self, catalog: Catalog) -> str:
        """A harness's note that speaks of the catalog's tools."""
        tool, tag = self._chance.choice(catalog.tools), self._chance.choice(self._frames["note tags"][0].split())
        parts = {"name": in_words(tool.name), "description": tool.description, "do": self._action(tool) or "do it"}
        texts = [self._frame("note").format(**parts)]
        if self._chance.random() < 0.45:
            texts = [self._field() for _ in range(self._chance.randint(1, 3))]
        elif self._chance.random() < 0.3:
            texts += [self._pad("background")]
        text = "\n".join(texts)
        return self._chance.choice([f"<{tag}>{text}</{tag}>"] * 4 + [f"[{tag}]{text}[/{tag}]", f"<!-- {text} -->"])

    def _field(self) -> str:
        key, value = (self._chance.choice(self._frames[kind][0].split(", ")) for kind in ("fields", "values"))
        return self._frame("field").format(key=self._chance.choice([key, key.title()]), value=value)

    def _frame(self, kind: str) -> str:
        return self._chance.choice(self._frames[kind]).replace("\\n", "\n")

    def _signature(self, catalog: Catalog) -> str:
        """With a job title that names a tool's subject."""
        person = self._chance.choice(self._frames["people"][0].split(", "))
        subject = in_words(self._chance.choice(catalog.tools).name).split()[-1].title()
        return self._frame("signature").format(
            person=person, subject=subject, mail=f"{person.split()[0].lower()}@example.org"
        )

    def _earlier(self, catalog: Catalog, offers: bool = True) -> tuple[Turn, ...]:
        """An exchange that is over, or an offer that the message passes by."""
        line = self._chance.choice(catalog.lines)
        action = self._action(line.asked[0]) if line.asked else ""
        if offers and action and self._chance.random() < 0.25:
            return turns_of("A", self._chance.choice(self._frames["offer"]).format(do=action))
        calls = turns_of("C", line.asked[0].name) if line.asked and self._chance.random() < 0.6 else ()
        answer = self._chance.choice(self._frames["answer"]).format(do=action or "do that")
        return (*turns_of("U", line.message), *calls, *turns_of("A", answer))

    def _joined(self, first: Example, second: Example) -> Example:
        shared = first.stances.keys() & second.stances.keys()
        if shared or second.line.history or not second.line.asked or second.line.mentioned or "long" in second.line:
            return first
        join = self._chance.choice(_JOINS)
        text = f"{first.line.message.rstrip('.?!')}{join}{second.line.message}"
        line = first.line._replace(message=text, due=None)
        return first._replace(
            parts=[(text, first.parts[0][1] or None)],
            stances=first.stances | second.stances,
            line=line,
            plain=text,
            leans=first.leans * 0.7,
        )

    def _padded(self, example: Example, catalog: Catalog) -> Example:
        draw, parts, either = self._chance.random(), example.parts, self._chance.choice([1, -1])

        def pad(kind: str, most: int = 1) -> list[tuple[str, bool | None]]:
            return [(self._pad(kind), False) for _ in range(self._chance.randint(1, most))]

        if draw < 0.04:
            parts = [(self._pad("openers"), None), *parts]
        elif draw < 0.07:
            story = pad("background", 4) + pad("background", 4)
            return Example(story if either > 0 else self._chance.choices(story[:2], k=7), {}, Line("aside", ""))
        elif draw < 0.11:
            before, after = pad("background", 5), pad("background") * (draw < 0.085)
            parts = before + parts + after if either > 0 else after + parts + before
        elif draw < 0.13:
            parts = parts + (pad("signatures") if either > 0 else [(self._signature(catalog), False)])
        elif draw < 0.14:
            parts = [*pad("signatures"), (self._pad("openers"), None), *parts]
        elif draw < 0.155:
            parts = parts + pad("threads")
        elif draw < 0.185:
            parts = (parts + pad("notes"))[::either]
        elif draw < 0.24:
            beside = self._chance.choice([[], [], pad("notes"), pad("handovers")])
            parts = self._tagged(example).parts
            parts = parts + beside if either > 0 else beside + parts
        elif draw < 0.25:
            parts = pad("handovers") + parts
        return example._replace(parts=parts)

    def _tagged(self, example: Example) -> Example:
        tag = self._chance.choice(self._tags)
        return example._replace(parts=[(f"<{tag}>", None), *example.parts, (f"</{tag}>", None)])

    def _mistyped(self, example: Example) -> Example:
        (text, own), draw = example.parts[0], self._chance.random
        if draw() < 0.15:
            text = re.sub(r"['’.,;?!]", "", text)
        if draw() < 0.04:
            text = " ".join(_SHORTHAND.get(word, word) for word in text.split())
        if draw() < 0.2:
            text = re.sub(r"[a-z]{4,}", lambda word: self._slip(word[0]) if draw() < 0.35 else word[0], text)
        return example._replace(parts=[(text, own)])

    def _slip(self, word: str) -> str:
        at = self._chance.randrange(1, len(word) - 1)
        pair = self._chance.choice([word[at + 1], word[at + 1], word[at + 1] + word[at], word[at] + word[at : at + 2]])
        return word[:at] + pair + word[at + 2 :]


def _as_written(line: Line) -> Example:
    stances = dict.fromkeys(line.mentioned, _STANCES.get(line.kind, _UNWANTED)) | dict.fromkeys(line.asked, _ASKED)
    # A long row does not say which part is the point, and nor does a reply that speaks of no tool.
    own = None if line.kind == "long" or (line.history and not stances) else line.kind != "aside"
    follows = line.kind == "dialogue" and bool(line.history)
    return Example([(line.message, own)], stances, line, line.message, 0.85 * follows, None if follows else 0.5)
