"""The model's calls to `find_tools` are answered here, each with the request for a further round."""

from nlt_dspy.gateway.chat_log import ToolSearch
from nlt_dspy.gateway.dialects.base import Dialect
from nlt_dspy.gateway.dialects.rounds import Json
from nlt_dspy.gateway.plan import Plan
from nlt_dspy.gateway.search_tool import find, query_in, search_result, search_tool
from nlt_dspy.program.program import Program
from nlt_dspy.tools.definitions import offered

_SEARCH_ROUNDS = 2  # A model that searches once more gets the whole list.
_SEARCHES_A_ROUND = 8


class Searches:
    """Those of one request. `made` has each, for the logs."""

    def __init__(self, program: Program, request: Dialect, plan: Plan) -> None:
        self._program, self._request, self._plan = program, request, plan
        self.tool = search_tool(request.tools, plan.searchable)
        is_structured = request.answer_format.get("type", "text") != "text"
        self.rounds = request.rounds(request.body, self.tool["name"], is_structured)
        self.first_body, self.made = request.with_tools(plan.sent, self.tool), list[ToolSearch]()
        self._found: list[int] = []
        self._exchanges: list[Json] = []

    def next_round(self) -> tuple[Plan, Json] | None:
        """None if the model has searched too often."""
        request, sent, results = self._request, self._plan.sent, []
        calls = (call.get("function", call) for call in self.rounds.searches)
        queries = [query_in(call.get("arguments") or call.get("input")) for call in calls]
        if self.rounds.number > _SEARCH_ROUNDS or len(queries) > _SEARCHES_A_ROUND:
            self.made += [ToolSearch(query, []) for query in queries]
            return None
        # A tool that an earlier round found did not fit, or the model would not search again.
        among = [place for place in self._plan.held if place not in self._found]
        for query in queries:
            found = find(self._program, query, request.tools, among)
            self._found += [place for place in found if place not in self._found]
            self.made.append(ToolSearch(query, [offered(request.tools[place]).name for place in found]))
            results.append(search_result([request.tools[place] for place in found]))
        self._exchanges += self.rounds.exchange(results)
        body = request.continued(request.with_tools(sent, self.tool, self._found), self._exchanges)
        return Plan([*sent, *self._found], among), body
