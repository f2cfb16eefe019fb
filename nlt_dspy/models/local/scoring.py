"""Answering many multiple-choice questions in one forward pass.

The questions' texts form a tree of tokens that hangs off the prompt. A mask lets each token see only the prompt
and its own ancestors, so each line is scored as if it were the reply's first. An option's probability is the product,
over the forks on its way, of its token's share among the tokens that lead to some option.
"""

import math
from collections import defaultdict

import torch

from nlt_dspy.models.local.network import Network, State
from nlt_dspy.models.local.plan import Question

Path = tuple[int, ...]
Route = tuple[tuple[Path, int], ...]  # At each fork: the tokens so far, and the one taken.


def chances(network: Network, state: State, questions: list[Question]) -> list[list[float]]:
    """For each question, the probability of each option."""
    routes = [_routes(network, question) for question in questions]
    steps = {step for question in routes for option in question for route in option for step in route}
    forks, vocabulary = sorted({path for path, _ in steps}), sorted({token for _, token in steps})
    network.check_room(len(state) + max(map(len, forks)))
    logits = (_one_pass if network.can_branch else _pass_per_fork)(network, state, forks, vocabulary).tolist()
    at_fork, column = dict(zip(forks, logits, strict=True)), {token: i for i, token in enumerate(vocabulary)}
    return [_shares(question, at_fork, column) for question in routes]


def _routes(network: Network, question: Question) -> list[set[Route]]:
    spelled = [[tuple(network.template.text(question["stem"] + s)) for s in ways] for ways in question["options"]]
    tokens: dict[Path, set[int]] = defaultdict(set)
    options: dict[Path, set[int]] = defaultdict(set)
    for option, paths in enumerate(spelled):
        for path in paths:
            for depth, token in enumerate(path):
                tokens[path[:depth]].add(token)
                options[path[:depth]].add(option)
    forks = {path for path in tokens if len(tokens[path]) > 1 and len(options[path]) > 1}
    return [{tuple((p[:d], p[d]) for d in range(len(p)) if p[:d] in forks) for p in paths} for paths in spelled]


def _shares(options: list[set[Route]], logits: dict[Path, list[float]], column: dict[int, int]) -> list[float]:
    weights: dict[Path, dict[int, float]] = defaultdict(dict)
    for path, token in {step for option in options for route in option for step in route}:
        weights[path][token] = logits[path][column[token]]
    for at_fork in weights.values():
        top = max(at_fork.values())
        total = math.fsum(math.exp(logit - top) for logit in at_fork.values())
        at_fork.update({token: math.exp(logit - top) / total for token, logit in at_fork.items()})
    return [math.fsum(math.prod(weights[p][token] for p, token in route) for route in option) for option in options]


def _one_pass(network: Network, state: State, forks: list[Path], vocabulary: list[int]) -> torch.Tensor:
    nodes = sorted({fork[:depth] for fork in forks for depth in range(1, len(fork) + 1)})
    trunk, size = len(state.pending), len(state.pending) + len(nodes)
    place = {(): trunk - 1} | {node: trunk + index for index, node in enumerate(nodes)}
    sees = torch.ones(size, state.done + size, dtype=torch.bool).tril(state.done)
    for node in nodes:  # Sorted, so a parent's row is ready before its children's.
        sees[place[node]] = sees[place[node[:-1]]]
        sees[place[node], state.done + place[node]] = True
    dtype = network.model.dtype
    mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
    positions = [*range(state.done, len(state)), *(len(state) + len(node) - 1 for node in nodes)]
    return network.run(
        network.fork(state, [node[-1] for node in nodes]),
        [place[fork] for fork in forks],
        vocabulary,
        attention_mask=mask[None, None],
        position_ids=torch.tensor([positions]),
    )


def _pass_per_fork(network: Network, state: State, forks: list[Path], vocabulary: list[int]) -> torch.Tensor:
    trunk = network.fork(state, [])
    at_root = network.run(trunk, [len(trunk.pending) - 1], vocabulary)
    rows = [network.run(network.fork(trunk, list(f)), [len(f) - 1], vocabulary) if f else at_root for f in forks]
    return torch.cat(rows)
