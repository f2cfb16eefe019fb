"""Requests to a decision model, which answers yes-or-no questions about one text, each with a probability.

They have the form of DSPy's own provider for `/v1/systemone`. The engine here takes that form to the other servers.
"""

from collections.abc import Mapping
from typing import Any

import dspy
from dspy import lm15
from dspy.clients.engines.litellm_errors import litellm_errors

from nlt_dspy.extras import require
from nlt_dspy.lm.models import api_base_of, provider_of

_SCHEMA_NAME = "nlt_decisions"
_OPENAI_QUESTIONS = 400  # openai/types/decision_create_params.py
_OTHERS_QUESTIONS = 128  # MAX_DECISION_QUESTIONS, in litellm/types/decisions.py


def most_questions(lm: dspy.BaseLM) -> int:
    return _OPENAI_QUESTIONS if provider_of(lm.model) == "openai" else _OTHERS_QUESTIONS


def decision_request(model: str, text: str, questions: Mapping[str, str]) -> lm15.Request:
    """With no temperature or token limit, since these models sample nothing."""
    schema = {"type": "object", "properties": {name: lm15.yes_no(asked) for name, asked in questions.items()}}
    config = lm15.Config(response_format={"type": "json_schema", "name": _SCHEMA_NAME, "schema": schema})
    return lm15.Request(model=model, messages=(lm15.Message.user(text),), config=config)


def is_decision(request: lm15.Request) -> bool:
    return (request.config.response_format or {}).get("name") == _SCHEMA_NAME


def chances_in(response: lm15.Response) -> dict[str, float]:
    """Of a yes, by the question's name. A question that was refused has none."""
    parts = (part.probabilities or {} for part in response.message.parts if part.type == "data")
    return {name: chances["true"] for part in parts for name, chances in part.items()}


class DecisionEngine:
    """OpenAI's `/v1/decisions` through its own client, and others through LiteLLM, which has the same interface."""

    def __init__(self, lm: dspy.BaseLM) -> None:
        self._model, self._provider = lm.model, provider_of(lm.model)
        self._key, self._base, self._timeout = lm.kwargs.get("api_key"), api_base_of(lm), lm.kwargs.get("timeout")
        self._headers = {**(lm.kwargs.get("headers") or {}), **(lm.kwargs.get("extra_headers") or {})} or None
        self._openai: Any = None
        require("openai" if self._provider == "openai" else "litellm", f"{lm.model} is asked for decisions.")

    async def complete(self, request: lm15.Request) -> lm15.Response:
        asked = request.config.response_format["schema"]["properties"]
        questions = [{"type": "predicate", "name": name, "instructions": asked[name]["description"]} for name in asked]
        create = self._from_openai if self._provider == "openai" else self._from_litellm
        with litellm_errors(model=self._model, provider=self._provider):
            decision = await create(input=request.messages[0].text, questions=questions, extra_headers=self._headers)
        return _as_response(decision, list(asked), self._model)

    async def _from_openai(self, **body: Any) -> Any:
        import openai

        options = {"api_key": self._key, "base_url": self._base, "timeout": self._timeout}
        self._openai = self._openai or openai.AsyncOpenAI(**options, max_retries=0)
        try:
            return await self._openai.decisions.create(model=self._model.removeprefix("openai/"), **body)
        except openai.APITimeoutError as error:
            raise lm15.TimeoutError(str(error)) from error
        except openai.APIConnectionError as error:
            raise lm15.TransportError(str(error)) from error

    async def _from_litellm(self, **body: Any) -> Any:
        import litellm

        litellm.suppress_debug_info = True  # It would print to standard output, which may hold a command's result.
        return await litellm.adecisions(
            model=self._model, api_key=self._key, api_base=self._base, timeout=self._timeout, **body
        )


def _as_response(decision: Any, names: list[str], model: str) -> lm15.Response:
    """Answers come in the order of the questions. If they cannot be lined up, no question has one."""
    answers = getattr(decision, "answers", None) or ()
    said = zip(names, answers, strict=True) if len(answers) == len(names) else ()
    found: dict[str, Any] = {name: getattr(answer, "probability", None) for name, answer in said}
    chances = {name: float(yes) for name, yes in found.items() if isinstance(yes, int | float) and 0 <= yes <= 1}
    part = lm15.DataPart(
        value={name: yes >= 0.5 for name, yes in chances.items()},
        probabilities={name: {"true": yes, "false": 1 - yes} for name, yes in chances.items()} or None,
        method="provider_classification" if chances else None,
    )
    used = getattr(decision, "usage", None)
    usage = lm15.Usage(
        input_tokens=getattr(used, "input_tokens", None),
        output_tokens=getattr(used, "output_tokens", None),
        cache_read_tokens=getattr(getattr(used, "input_tokens_details", None), "cached_tokens", None),
    )
    return lm15.Response(None, model, lm15.Message.assistant([part]), "stop", usage)
