"""Trains the encoder, and resumes if FOLDER holds a checkpoint.

python -m experiments.encoder.train DATA FOLDER --steps N [--after EARLIER_FOLDER]
"""

import argparse
import random
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, normalize, softplus
from torch.nn.utils.rnn import pad_sequence

from experiments.encoder.catalogs import About, Catalog, Line, dialogues, public, written
from experiments.encoder.examples import Composer, Example
from experiments.encoder.model import BASE, WEIGHED_TOOLS, Heads, Reader, affinity, stock
from nlt_dspy.encoder.heads import EXAMPLES_WEIGHT, HALF_TAUGHT
from nlt_dspy.encoder.reading import CONTEXT_TOKENS, TOOL_TOKENS, TURN_TOKENS, WINDOW_TOKENS
from nlt_dspy.lab.fitting.descent import DEVICE, Descent, token_vectors
from nlt_dspy.screen.features import in_words
from nlt_dspy.screen.passages import context_of
from nlt_dspy.tokenizer import TextTokenizer

# How often each public source is drawn. The largest are the least like users' requests.
SOURCES = {"hwu64": 5, "thingpedia": 3, "dstc11": 3, "multidogo": 2, "star": 1, "tldr": 3, "aws_cli": 2, "seal": 2}
SOURCES |= {"toollinkos": 2, "mcpm_servers": 2, "azure_mcp": 1, "arcade": 1, "toolverifier": 1, "mycroft": 1}
SOURCES |= {"typeagent": 1, "acebench": 1, "apibank": 0.5, "toolalpaca": 0.5}
_CATALOGS, _ROWS, _PUBLIC_ROWS, _DIALOGUE_ROWS, _IDLE_ROWS = 3, 22, 12, 9, 14  # In one step.
_RATE, _HEAD_RATE, _SHARPNESS, _TWIN, _ANCHOR = 1.2e-4, 1e-3, 20, 0.62, 1.3


class Group(NamedTuple):
    tools: list[About]
    examples: list[Example]
    complete: bool  # Whether each tool that a row's labels leave out is known to be wrong.


def batches(data: Path, chance: random.Random) -> Iterator[list[Group]]:
    composer, catalogs, talks = Composer(chance), written("rows"), dialogues(data)
    sources = [public(data, source) for source in SOURCES]
    waiting: list[tuple[Catalog, list[Line]]] = []

    def group(catalog: Catalog, lines: list[Line], complete: bool) -> Group:
        examples = [composer.example(line, catalog) for line in lines]
        needed = [tool for example in examples for tool in example.stances]
        others = catalog.tools if complete else chance.sample(catalog.tools, min(len(catalog.tools), 2))
        return Group(list(dict.fromkeys(needed + others)), examples, complete)

    while True:
        if len(waiting) < _CATALOGS:  # Each epoch shows every written row once.
            for catalog in catalogs:
                lines, count = (
                    chance.sample(catalog.lines, len(catalog.lines)),
                    max(1, round(len(catalog.lines) / _ROWS)),
                )
                waiting += [(catalog, lines[start::count]) for start in range(count)]
            chance.shuffle(waiting)
        first = waiting[-1][0]
        groups = [group(*waiting.pop(), True) for _ in range(_CATALOGS)]
        groups[0].examples.extend(composer.idle(first) for _ in range(_IDLE_ROWS))
        source = chance.choices(sources, list(SOURCES.values()))[0]
        drawn = chance.choices(source, [len(catalog.lines) ** 0.7 for catalog in source], k=3)
        lines = [line for own in drawn for line in chance.choices(own.lines, k=_PUBLIC_ROWS // 3)]
        groups.append(group(Catalog("", [tool for own in drawn for tool in own.tools], lines), lines, False))
        talk = chance.choices(talks, [len(catalog.lines) for catalog in talks])[0]
        yield [*groups, group(talk, chance.choices(talk.lines, k=_DIALOGUE_ROWS), True)]


class Trainer(nn.Module):
    def __init__(self, chance: random.Random) -> None:
        super().__init__()
        self.reader, self.heads, self._chance = Reader(), Heads(), chance
        self._tokenizer = TextTokenizer(Path(hf_hub_download(BASE, "tokenizer.json")).read_text("utf-8"))
        self._opening, self._closing = self._tokenizer.frame()
        self._stock = (stock().to(DEVICE),)  # In a tuple, so that it is neither trained nor saved.
        self._anchors: dict[str, Tensor] = {}
        self._directions = torch.randn(384, 256, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        self._past_tools: deque[Tensor] = deque(maxlen=600)  # Rivals, as in a large catalog.
        self._past_rows: dict[About, dict[str, Tensor]] = defaultdict(dict)  # Examples, as a team would give.

    def losses(self, groups: list[Group]) -> dict[str, Tensor]:
        examples = [example for group in groups for example in group.examples]
        tools = list(dict.fromkeys(tool for group in groups for tool in group.tools))
        ids, starts, own = zip(*map(self._passage, examples), strict=True)
        about = list(map(self._tool_text, tools))
        texts = [self._framed(text, TOOL_TOKENS) for text in about]
        vectors = token_vectors(self.reader.transformer, [*ids, *texts], [*starts, *map(len, texts)])
        tokens, present = _padded(vectors[: len(ids)])
        context = present * (torch.arange(tokens.shape[1]) >= torch.tensor(starts)[:, None]).to(DEVICE)
        matches, gist, own_logits, cues = self.reader.digest(tokens, present, context)
        tool_tokens, tool_present = _padded(vectors[len(ids) :])
        gists = self.reader.digest(tool_tokens, tool_present, 0 * tool_present)[1]
        described = normalize(gists + normalize((tool_tokens * _unmarked(tool_present)[..., None]).sum(1)))
        pool = torch.stack([*described, *self._past_tools])
        labels = _Labels(groups, tools, pool.detach())
        near = affinity(matches, gist, present, pool)
        chosen, offered = self._offered(groups, labels, near.detach())
        weighed, taught = self._with_examples(examples, tools, pool, chosen)
        logits = self.heads(tokens, matches, gist, present, context, weighed, taught, offered)
        own_labels = pad_sequence([torch.tensor(marks) for marks in own], True, -1.0).to(DEVICE)
        cue_labels = [(e.foreign, e.leans, -1 if e.assent is None else e.assent) for e in examples]
        losses = labels.of_heads(logits, chosen, offered) | {
            "rank": labels.of_ranking(_SHARPNESS * near),
            "own": 1.5 * sum(map(_where_known, own_logits, own_labels)) / len(examples),  # A short text counts fully.
            "cues": _where_known(cues, torch.tensor(cue_labels, device=DEVICE)),
            "anchor": _ANCHOR * self._drift([example.plain for example in examples], tokens, own_labels > 0),
            "tool anchor": 0.7 * _ANCHOR * self._drift(about, tool_tokens, _unmarked(tool_present) > 0),
        }
        self._past_tools.extend(described.detach()[::2])
        for example, vector in zip(examples, gist.detach(), strict=True):
            if len(example.stances) == len(example.line.asked) == 1 and not example.line.history:
                self._past_rows[example.line.asked[0]][example.line.message] = vector
        return losses

    def _framed(self, text: str, most: int) -> list[int]:
        return self._opening + self._tokenizer.encode(text)[:most] + self._closing

    def _tool_text(self, tool: About) -> str:
        name, draw = in_words(tool.name), self._chance.random()
        return name if draw < 0.1 or not tool.description else f"{name}: {tool.description}"

    def _passage(self, example: Example) -> tuple[list[int], int, list[float]]:
        """The ids, where the context starts, and for each token whether it is the person's own point, or -1."""
        ids, own = [], []
        for text, mark in example.parts:
            part = self._tokenizer.encode(text)[: 40 if mark is False else WINDOW_TOKENS]
            ids += part
            own += [-1.0 if mark is None else float(mark)] * len(part)
        ids = self._opening + ids + self._closing
        context = context_of(self._tokenizer.encode, example.line.history, self._closing, CONTEXT_TOKENS, TURN_TOKENS)
        return ids + context, len(ids), [-1.0, *own, *[-1.0] * (1 + len(context))]

    def _offered(self, groups: list[Group], labels: "_Labels", near: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's catalog: its own, a few tools, a large one, or one without the right tool."""
        allowed, row = labels.own.clone(), 0
        for group in groups:
            for _ in group.examples:
                draw = self._chance.random()
                if draw < (0.15 if group.complete else 0.5):
                    allowed[row] |= labels.known[row]
                elif draw > 0.9:
                    allowed[row] &= labels.spoken[row] | (torch.rand_like(near[row]) < 0.3)
                if self._chance.random() < 0.05:
                    allowed[row] &= ~labels.spoken[row]
                row += 1
        ranked = torch.where(allowed, near + labels.spoken, -9).topk(min(WEIGHED_TOOLS, near.shape[1]))
        return ranked.indices, (ranked.values > -9).float()

    def _with_examples(
        self, examples: list[Example], tools: list[About], pool: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """In some steps the tools' vectors take in rows that were seen before, though never the row that is judged."""
        means, taught = torch.zeros_like(pool), torch.zeros(len(pool), device=DEVICE)
        judged, most = {example.line.message for example in examples}, self._chance.choice([0, 0, 0, 2, 4, 12])
        for index, tool in enumerate(tools if most else []):
            past = [own for text, own in self._past_rows[tool].items() if not any(text in said for said in judged)]
            if rows := self._chance.sample(past, min(most, len(past))):
                means[index], taught[index] = torch.stack(rows).mean(0), len(rows) / (len(rows) + HALF_TAUGHT)
        return normalize(pool + EXAMPLES_WEIGHT * taught[:, None] * means, dim=-1)[chosen], taught[chosen]

    def _drift(self, plain: list[str], tokens: Tensor, own: Tensor) -> Tensor:
        """From the stock embedder's reading of the clean texts, whose wide knowledge must last. Some texts suffice."""
        usable = [row for row, text in enumerate(plain) if text and own[row].any()]
        rows = [row for place, row in enumerate(usable) if place % 3 == 0 or plain[row] in self._anchors]
        if new := list({plain[row] for row in rows} - self._anchors.keys()):
            with torch.no_grad():
                read, present = _padded(
                    token_vectors(self._stock[0], [self._framed(text, TOOL_TOKENS) for text in new])
                )
                self._anchors.update(zip(new, self._summary(read, _unmarked(present)).half(), strict=True))
        ours = self._summary(tokens[rows], own[rows].float()).split(384, 1)
        theirs = torch.stack([self._anchors[plain[row]] for row in rows]).float().split(384, 1)
        return sum(1 - cosine_similarity(*pair).mean() for pair in zip(ours, theirs, strict=True))

    def _summary(self, tokens: Tensor, kept: Tensor) -> Tensor:
        peaks = (normalize(tokens, dim=-1) @ self._directions - 1e4 * (1 - kept[..., None])).amax(1)
        mean = (tokens * kept[..., None]).sum(1) / kept.sum(1, keepdim=True)
        return torch.cat([mean, peaks - peaks.mean(1, keepdim=True)], 1)


class _Labels:
    """Rows by the tools of the pool."""

    def __init__(self, groups: list[Group], tools: list[About], pool: Tensor) -> None:
        place, shape = {tool: i for i, tool in enumerate(tools)}, (sum(len(g.examples) for g in groups), len(pool))
        own, sure, unsure = torch.zeros((3, *shape), dtype=torch.bool)
        stances, due, row = torch.zeros((*shape, 4)), torch.full(shape, -1.0), 0
        for group in groups:
            places = [place[tool] for tool in group.tools]
            for example in group.examples:
                own[row, places], sure[row, places] = True, group.complete
                unsure[row, [place[tool] for tool in example.line.unsure if tool in place]] = True
                for tool, allowed in example.stances.items():
                    stances[row, place[tool]] = torch.tensor(allowed)
                    if example.line.due is not None:
                        due[row, place[tool]] = tool in example.line.due
                row += 1
        own, sure, unsure, self._stances, self._due = (x.to(DEVICE) for x in (own, sure, unsure, stances, due))
        self.spoken = self._stances.any(-1)
        # Similar tools recur across catalogs, so a twin of the right tool is not counted as wrong.
        twins = (self.spoken | unsure).float() @ (pool @ pool.T > _TWIN).float() > 0
        labelled = self.spoken.any(1, keepdim=True)
        self.known = self.spoken | ((sure | (~twins & labelled)) & ~unsure)
        self.own = own & self.known

    def of_ranking(self, scores: Tensor) -> Tensor:
        wrong = scores.masked_fill(~self.known | self.spoken, -1e4).logsumexp(1, keepdim=True)
        return 0.5 * softplus(wrong - scores)[self.spoken].mean()

    def of_heads(self, logits: Tensor, chosen: Tensor, offered: Tensor) -> dict[str, Tensor]:
        rows = torch.arange(len(chosen), device=DEVICE)[:, None]
        spoken, allowed = self.spoken[rows, chosen], self._stances[rows, chosen]
        missed = binary_cross_entropy_with_logits(logits[..., 0], spoken.float(), reduction="none")
        stance = -(logits[..., 1:5].softmax(-1) * allowed).sum(-1)[spoken].clamp(min=1e-6).log()
        return {
            "spoken": 0.5 * (missed * offered).sum() / len(chosen),
            "stance": 1.5 * stance.mean(),
            "due": 0.4 * _where_known(logits[..., 5], self._due[rows, chosen]),
        }


def _padded(vectors: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(vectors, True), pad_sequence([own.new_ones(len(own)) for own in vectors], True)


def _unmarked(present: Tensor) -> Tensor:
    """Without the first token and the last."""
    return torch.nn.functional.pad(present[:, 2:], (1, 1))


def _where_known(logits: Tensor, labels: Tensor) -> Tensor:
    known = labels >= 0
    return binary_cross_entropy_with_logits(logits[known], labels[known], reduction="sum") / known.sum().clamp(min=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public catalogs")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--after", type=Path, help="go on from the weights of an earlier round")
    parser.add_argument("--rate", type=float, default=1.0, help="a share of the usual learning rate, for a short round")
    given = parser.parse_args()
    checkpoint, chance = given.folder / "checkpoint.pt", random.Random()
    given.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # The masks make tiny numbers, which are slow.
    trainer, done = Trainer(chance).to(DEVICE), 0
    named = [(name, own) for name, own in trainer.named_parameters() if own.requires_grad]
    body, top = ([own for name, own in named if ("transformer" in name) == inside] for inside in (True, False))
    descent = Descent((body, given.rate * _RATE), (top, given.rate * _HEAD_RATE))
    if checkpoint.exists():
        saved = torch.load(checkpoint, DEVICE)
        trainer.load_state_dict(saved["weights"])
        descent.optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
    elif given.after:
        trainer.load_state_dict(torch.load(given.after / checkpoint.name, DEVICE)["weights"])
    chance.seed(f"{given.folder.name} {done}")
    recent, started = defaultdict(list), time.monotonic()
    for step, groups in zip(range(done + 1, given.steps + 1), batches(given.data, chance), strict=False):
        losses = trainer.losses(groups)
        descent.step(sum(losses.values()), (step - 0.5) / given.steps)
        for name, loss in losses.items():
            recent[name].append(loss.item())
        if step % 25 == 0 or step == given.steps:
            means = " ".join(f"{name} {sum(own) / len(own):.3f}" for name, own in recent.items())
            print(f"{step} {time.monotonic() - started:.0f}s {means}", flush=True)
            recent.clear()
        if step % 100 == 0 or step == given.steps:
            state = {"weights": trainer.state_dict(), "optimizer": descent.optimizer.state_dict(), "done": step}
            torch.save(state, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)


if __name__ == "__main__":
    main()
