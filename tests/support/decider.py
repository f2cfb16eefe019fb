"""A decision model on loopback. It refuses a body that the SDKs' own types refuse, and checks its replies with them."""

import json

from openai.types import Decision, DecisionCreateParams
from pydantic import TypeAdapter, ValidationError

from support.server import ChatServer, Fault, _Handler

_OPENAI_BODY = TypeAdapter(DecisionCreateParams)


class DecisionServer(ChatServer):
    """`judge(text, question)` gives a probability, None for a refusal, or a `Fault`. Other paths go to `chat`."""

    def __init__(self, judge, chat=()):
        super().__init__(chat)
        self.RequestHandlerClass, self.judge, self.asked = _DecisionHandler, judge, []


class _DecisionHandler(_Handler):
    def do_POST(self):
        if (wire := {"/v1/decisions": _openai, "/v1/systemone": _system_one}.get(self.path)) is None:
            return super().do_POST()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        self.server.asked.append(body)
        try:
            reply = wire(body, self.server.judge)
        except (ValidationError, AssertionError) as error:
            reply = Fault(400, str(error))
        if isinstance(reply, Fault):
            return self._send(reply.status, {"error": {"message": reply.body}}, reply.headers)
        return self._send(200, reply)


def _openai(body, judge):
    assert body.keys() <= DecisionCreateParams.__annotations__.keys(), "Unknown parameter"
    questions = list(_OPENAI_BODY.validate_python(body)["questions"])
    assert 1 <= len(questions) <= 400, "Ask 1 to 400 questions"
    answers = []
    for question in questions:
        if isinstance(chance := judge(body["input"], question["instructions"]), Fault):
            return chance
        answer = {"type": "refusal"} if chance is None else {"type": "predicate", "probability": chance}
        answers.append(answer | {"name": question["name"]})
    usage = {"input_tokens": 100, "output_tokens": 0, "total_tokens": 100}
    usage["input_tokens_details"] = {"cache_write_tokens": 0, "cached_tokens": 40}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    return Decision.model_validate({"answers": answers, "model": body["model"], "usage": usage}).model_dump()


def _system_one(body, judge):
    from litellm.types.decisions import MAX_DECISION_QUESTIONS, DecisionsRequestBody, DecisionsResponse

    assert body.keys() == {"model", "state", "questions"}, "Unknown parameter"
    questions = DecisionsRequestBody.model_validate(body).questions
    assert len(questions) <= MAX_DECISION_QUESTIONS, "Too many questions"
    answers = {}
    for name, question in questions.items():
        if isinstance(chance := judge(str(body["state"]), question.instructions), Fault):
            return chance
        answers[name] = {"type": "noul", "noul": chance}
    reply = {"model": body["model"], "answers": answers, "usage": {"input_tokens": 100, "output_tokens": 0}}
    DecisionsResponse.model_validate(reply)
    return reply
