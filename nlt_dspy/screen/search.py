"""A request's tools, matched to a program's, and the search among them. No model is called."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any
from weakref import ref

import numpy as np

from nlt_dspy import limits
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.program.program import Program
from nlt_dspy.screen.ranking import Ranking, entry_of, index_of, with_names_in_words
from nlt_dspy.screen.screen import Screen, once_per_program, screen_of
from nlt_dspy.tokenizer import encodable
from nlt_dspy.tools.definitions import Offered, offered
from nlt_dspy.tools.tool import Tool, match_names

_CACHED_CATALOGS = 16
_DESCRIPTION_CHARS, _QUERY_CHARS = 1000, 2000


class MatchedTools:
    """Tools are known by their places in the request. Nothing is embedded before it is needed."""

    def __init__(self, weak: ref[Program], tools: tuple[Offered, ...]) -> None:
        self.tools, self.key, self._weak = tools, hash(tools), weak
        program = self._program
        self._task = program.scored.task
        self.places = {tool.name: place for place, tool in enumerate(tools)}
        columns = {name: column for column, name in enumerate(self._task.names)}
        named = [place for place, tool in enumerate(tools) if tool.name and not tool.is_for_output]
        # What was fitted says nothing about a tool that has been reworded since.
        changed = set(program.scored.changed)
        unchanged = [name for name in columns if name not in changed]
        names = match_names([tools[i].name for i in named], unchanged, self._task.aliases)
        self.known = {place: names[tools[place].name] for place in named if tools[place].name in names}
        self.unknown = [place for place in named if place not in self.known]
        self.columns = np.array([columns[name] for name in self.known.values()], int)
        pinned = {place for place, name in self.known.items() if self._task.by_name[name].always}
        self.always = sorted(set(range(len(tools))).difference(named) | pinned)
        self._lock, self._screens = threading.Lock(), dict[tuple[int, ...], Screen]()

    @property
    def screen(self) -> Screen:
        """The program's own. `columns` says where it scores each of the known tools."""
        return screen_of(self._program)

    @property
    def _program(self) -> Program:
        program = self._weak()
        assert program is not None
        return program

    def by_description(self, places: Sequence[int]) -> Screen:
        with self._lock:
            if (key := tuple(places)) not in self._screens:
                self._screens[key] = Screen(self._task.but(tools=tuple(map(self._described, places))), None)
            return self._screens[key]

    def called(self, names: Sequence[str]) -> dict[str, int]:
        """The place of each of these names that has one."""
        places = self.places | self._other_names
        found = match_names(dict.fromkeys(names), list(places))
        return {name: places[match] for name, match in found.items() if match}

    def search(self, query: str, tools: Sequence[Any], among: Sequence[int]) -> Ranking:
        """`tools` are the request's own objects, since an `Offered` leaves out what their parameters say."""
        among, query = [place for place in among if self.tools[place].name], encodable(query[:_QUERY_CHARS]).strip()
        if not (among and query):
            return Ranking(among, fits=bool(among))
        if query in self._other_names:
            query = self.tools[self._other_names[query]].name
        known = {place: self._task.by_name[name] for place, name in self.known.items()}
        index = index_of(tuple(entry_of(tool, known.get(place)) for place, tool in enumerate(tools)))
        asked, relevance = Conversation(with_names_in_words(query)), np.zeros(len(tools))
        # All are weighed against each other. Then the rows have their say on the tools that they know.
        named = [place for place, tool in enumerate(self.tools) if tool.name]
        if self.unknown or not self._program.screen:
            relevance[named] = self.by_description(named).relevance(asked)
        if self._program.screen and self.known:
            learned = self.screen.relevance(asked)[self.columns]
            relevance[list(self.known)] = np.sqrt(relevance[list(self.known)] * learned) if self.unknown else learned
        return index.rank(query, np.array(among), relevance)

    @cached_property
    def _other_names(self) -> dict[str, int]:
        """The places of renamed tools, by the names that this request does not give them."""
        if not self._task.aliases:
            return {}
        offered_as = {given: self._task.by_name[name] for given, name in self._task.match(self.places).items()}
        renamed = {self.places[given]: tool for given, tool in offered_as.items() if tool.aliases}
        return {name: place for place, tool in renamed.items() for name in tool.all_names if name not in self.places}

    def _described(self, place: int) -> Tool:
        tool, known = self.tools[place], self._task.by_name.get(self.known.get(place, ""))
        return Tool.model_construct(
            name=(known.name if known else tool.name)[: limits.NAME_CHARS],
            description=(tool.description or (known.description if known else ""))[:_DESCRIPTION_CHARS],
            examples=known.examples if known else (),
        )


@once_per_program
def catalogs_of(program: Program) -> Callable[[Sequence[Any]], MatchedTools]:
    """The same tools give the same catalog, so that their descriptions are embedded once."""
    weak = ref(program)  # This cache must not keep its program alive.
    matched = lru_cache(_CACHED_CATALOGS)(lambda tools: MatchedTools(weak, tools))

    def catalog_of(tools: Sequence[Any]) -> MatchedTools:
        limits.at_most(len(tools), limits.TOOLS, "Number of tools", "Split the catalog.")
        return matched(tuple(map(offered, tools)))

    return catalog_of
