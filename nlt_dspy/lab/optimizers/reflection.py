"""GEPA's search over the instructions and the confused tools' descriptions, which DSPy's own GEPA cannot reach."""

import inspect
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import gepa as gepa_library

from nlt_dspy.errors import InputError
from nlt_dspy.lab.data.splits import apart_from, sample
from nlt_dspy.lab.optimizers import BATCH_ROWS
from nlt_dspy.lab.optimizers.candidates import PromptSearch, reworded
from nlt_dspy.lab.optimizers.confusions import Answer, Confusion, answers_in, batches_for, confusions_in, in_turn
from nlt_dspy.lab.optimizers.metric import credit
from nlt_dspy.lab.optimizers.teacher import Teacher
from nlt_dspy.lm.capabilities import capabilities
from nlt_dspy.program.program import Program
from nlt_dspy.program.row import Row

Texts = dict[str, str]  # By tool, and the instructions under a name that no tool can have.
_INSTRUCTIONS = ""
_TRIES = 3  # For each round's rows and texts.


def gepa(search: PromptSearch, instructions: bool = True) -> None:
    """Without `instructions`, only descriptions change."""
    name = "gepa" if instructions else "describe"
    if not capabilities(search.supervisor.proposer).writes:
        raise InputError(f"{name} needs a model that writes text. Name one with --teacher.")
    reflection = _Reflection(search, instructions)
    if not reflection.rounds:
        search.supervisor.notes.append(f"{name} found no mistake to learn from.")
    elif (program := search.supervisor.run(name, reflection.run)) == search.leader.program:
        search.supervisor.notes.append(f"{name}: the teacher's drafts did no better on the rows that checked them.")
    elif program:
        search.offer(name, program, [*search.leader.used, *search.splits.teach])


class _Reflection:
    """GEPA's adapter, batch sampler and choice of texts. Each round is about one confused tool."""

    def __init__(self, search: PromptSearch, instructions: bool) -> None:
        self._search, self._start, self._teacher = search, search.leader.program, Teacher(search.supervisor.proposer)
        learnable = _learnable(search)
        search.supervisor.progress.stage("Looking for mistakes")
        # Under a cap, most of the room is left for the rest.
        read = search.scorer.ask(self._start, learnable[: search.affordable(search.sizes.tier.read, 3)]).answered
        answers = answers_in(read, read.decided.calibration) if read.table.rows else []
        size = search.affordable(search.sizes.tier.checks, 4)
        self._checks, self._weights = _checks(answers, size, search.recipe.seed)
        answers = [answer for answer in answers if answer.row.id not in self._weights]
        self._rows = [answer.row for answer in answers]
        self._examples = apart_from(learnable, self._checks)  # Showing the teacher a labelled row costs no selection.
        confusions = confusions_in(answers, 2 * search.sizes.tier.candidates)
        self._tools = [confusion.tool for confusion in confusions]
        self.rounds: list[tuple[list[Row], list[str]]] = []  # Rows to reflect on, and the texts to rewrite.
        batches = ([(tool, rows) for rows in batches_for(tool, self._rows, BATCH_ROWS)] for tool in confusions)
        for confusion, rows in in_turn(batches):
            # Confused tools are rewritten together, since a message that one gives up must go to another.
            neighbours = [name for name in confusion.neighbours if name in self._tools]
            self.rounds.append((rows, [confusion.tool, *neighbours]))
            if instructions:
                self.rounds.append((rows, [_INSTRUCTIONS]))
        self._upcoming = cycle(self.rounds)

    def run(self) -> Program:
        search, tier, checks = self._search, self._search.sizes.tier, self._checks or self._rows
        last_selection = search.scorer.selections + tier.gepa_calls(len(checks))
        last_round = min(tier.gepa_rounds, _TRIES * len(self.rounds))

        def is_done(state: Any) -> bool:
            has_room = search.room >= len(checks) + 2 * BATCH_ROWS
            return not has_room or search.scorer.selections >= last_selection or state.i + 1 >= last_round

        start = self._start
        texts = {name: start.descriptions.get(name, start.task.by_name[name].description) for name in self._tools}
        result: Any = gepa_library.optimize(
            {_INSTRUCTIONS: start.steps["select"].instructions or "", **texts},
            self._rows,
            checks,
            adapter=self,
            batch_sampler=self,
            module_selector=lambda *_: self._to_rewrite,
            stop_callbacks=is_done,
            track_best_outputs=False,
            seed=search.recipe.seed,
        )
        # Of equals the later, which has also mended the rows that it reflected on.
        scores = result.val_aggregate_scores
        return self._program(result.candidates[max(reversed(range(len(scores))), key=scores.__getitem__)])

    def next_minibatch_ids(self, loader: Any, state: Any) -> list[int]:
        rows, self._to_rewrite = next(self._upcoming)
        places = {row.id: place for place, row in enumerate(self._rows)}
        return [places[row.id] for row in rows]

    def evaluate(self, batch: list[Row], candidate: Texts, capture_traces: bool = False) -> Any:
        """New wording moves every score, so the calibration of one prompt must never judge another.

        The checks measure as the paired test will. A round's rows are too few to calibrate on, and count as they are.
        """
        scored = self._search.scorer.ask(self._program(candidate), batch)
        by_row = {answer.row.id: answer for answer in answers_in(scored, None)}
        answers = [by_row.get(row.id) for row in batch]
        if batch[0].id in self._weights:
            gains = scored.gains_over(self._search.scorer.known(self._start, batch))
            scores = [gains[row.id] * self._weights[row.id] for row in batch]
        else:
            scores = [credit(set(a.row.tools), set(a.chosen), a.scores) if a else 0.0 for a in answers]
        return gepa_library.EvaluationBatch(answers, scores, answers)

    def make_reflective_dataset(self, candidate: Texts, eval_batch: Any, components_to_update: list[str]) -> Any:
        return {name: [{"answer": a} for a in eval_batch.trajectories if a] for name in components_to_update}

    def propose_new_texts(self, candidate: Texts, reflective_dataset: Any, components_to_update: list[str]) -> Texts:
        program, words = self._program(candidate), self._search.sizes.tier.words
        answers = [record["answer"] for record in reflective_dataset[components_to_update[0]]]
        if components_to_update == [_INSTRUCTIONS]:
            return {_INSTRUCTIONS: self._teacher.selection_instructions(program, answers, words)}
        fared = {name: Confusion.of(name, answers) for name in components_to_update}
        return {
            name: self._teacher.description(program, confusion, components_to_update, self._examples) or candidate[name]
            for name, confusion in fared.items()
        }

    def _program(self, texts: Texts) -> Program:
        learned = self._start.steps["select"].but(instructions=inspect.cleandoc(texts[_INSTRUCTIONS]))
        return reworded(self._start, {name: texts[name] for name in self._tools}).with_step("select", learned)


def _learnable(search: PromptSearch) -> list[Row]:
    """The rows that may be learned from, that reach the model, and whose answer no demo gives away."""
    learned = search.leader.program.steps["select"]
    rows = apart_from(search.splits.teach, () if learned.nearest else learned.demos) or search.splits.teach
    return [row for row in rows if row.id not in search.left_to_screen]


def _checks(answers: Sequence[Answer], size: int, seed: int) -> tuple[list[Row], dict[str, float]]:
    """Rows that GEPA validates on and never reflects on, and how many rows each of them stands for.

    Up to half are mistakes, so that a rare kind is among them. The weights undo that bias.
    """
    checks, weights = list[Row](), dict[str, float]()
    for is_right in (False, True):
        rows = list({answer.row.id: answer.row for answer in answers if answer.is_right == is_right}.values())
        drawn = sample(rows, min(len(rows) // 2, size - len(checks) if is_right else size // 2), seed)
        checks += drawn
        weights |= {row.id: len(rows) / len(drawn) for row in drawn}
    return checks, weights
