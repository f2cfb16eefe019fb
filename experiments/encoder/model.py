"""The encoder's two networks: one reads a text, and the other weighs tools against what was read."""

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize

BASE = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHED_TOOLS = 24  # The heads run for the likeliest.
_WIDTH, _LOOKS, _VALUE, _FROZEN_LAYERS = 384, 2, 48, 2
_ABSENT = -1e4


def stock() -> nn.Module:
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "add_pooling_layer": False}
    return transformers.AutoModel.from_pretrained(BASE, **options)


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.transformer = stock()
        for frozen in (self.transformer.embeddings, *self.transformer.encoder.layer[:_FROZEN_LAYERS]):
            frozen.requires_grad_(False)
        self.marks = _perceptron(_WIDTH, 64, 2)  # A token's salience, and whether it is the person's own point.
        self.cues = _perceptron(2 * _WIDTH, 64, 3)
        nn.init.zeros_(self.marks[-1].weight)

    def digest(self, tokens: Tensor, present: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For padded texts: the matches, the gist, and the logits of `own` and of the cues."""
        # No projection comes before matching: a learned one fits the training catalogs, and loses 7 points on others.
        salience, own = self.marks(tokens).unbind(-1)
        gist = ((0.5 * salience + _ABSENT * (1 - present)).softmax(-1)[:, None] @ tokens)[:, 0]
        message = present * (1 - context)
        mean = ((message / message.sum(-1, keepdim=True))[:, None] @ tokens)[:, 0]
        return normalize(tokens, dim=-1), normalize(gist, dim=-1), own, self.cues(torch.cat([tokens[:, 0], mean], -1))


class Heads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Linear(_WIDTH, _LOOKS + _VALUE)
        self.opening, self.tool = nn.Linear(_WIDTH, _VALUE), nn.Linear(_WIDTH, 16)
        self.sharpness = nn.Parameter(torch.tensor([[1.0, 0.0], [1.0, 1.0]]))  # By look: on likeness, and on lead.
        nn.init.zeros_(self.token.weight[:_LOOKS])
        measures, meaning = 4 + 3 * _LOOKS, (1 + _LOOKS) * _VALUE
        # Whether a tool is spoken of sees little of the wording, so that no catalog is learned by heart.
        self.hint = nn.Linear(meaning, 8)
        self.spoken, self.direct = _perceptron(measures + 8, 64, 1), nn.Linear(measures, 1)
        self.stance = _perceptron(measures + meaning + 16, 128, 5)
        self.direct.weight.data[0] = torch.tensor([0.8, 0.8, 0.3, 0.0] + [0.2, 0.4, 0.0] * _LOOKS)
        self.direct.bias.data[0] = -2.5
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(
        self,
        tokens: Tensor,
        matches: Tensor,
        gist: Tensor,
        present: Tensor,
        context: Tensor,
        tools: Tensor,
        taught: Tensor,
        offered: Tensor,
    ) -> Tensor:
        """Texts by tools by logits: spoken of, the four stances, and due now.

        Each text has its own `tools`. `taught` says how far each one's vector comes from examples.
        """
        likeness, whole = tools @ matches.transpose(1, 2), tools @ gist[..., None]
        lead, whole_lead = _lead(likeness, offered), _lead(whole, offered)
        salience, values = self.token(tokens).split([_LOOKS, _VALUE], -1)
        absent = _ABSENT * (1 - present[:, None])
        measures = [whole, whole_lead, (likeness + absent).amax(-1, keepdim=True), 0.2 * taught[..., None]]
        meaning = [self.opening(tokens[:, :1]).expand(-1, tools.shape[1], -1)]
        for look, (on_likeness, on_lead) in enumerate(10 * self.sharpness):
            weights = (on_likeness * likeness + on_lead * lead + salience[:, None, :, look] + absent).softmax(-1)
            measures += [(weights * own).sum(-1, keepdim=True) for own in (likeness, lead, 0.2 * context[:, None])]
            meaning.append(weights @ values)
        measured, meant = 5 * torch.cat(measures, -1), torch.cat(meaning, -1)
        spoken = self.direct(measured) + self.spoken(torch.cat([measured, self.hint(meant)], -1))
        stances = self.stance(torch.cat([measured, meant, self.tool(10 * tools)], -1))
        return torch.cat([self.calibration[0] * spoken + self.calibration[1], stances], -1)


def _lead(likeness: Tensor, offered: Tensor) -> Tensor:
    """Over the best other tool. With none, it is over a tool that is quite unlike the text."""
    rivals = torch.cat([likeness + _ABSENT * (1 - offered[..., None]), torch.full_like(likeness[:, :1], 0.1)], 1)
    first, second = rivals.topk(2, dim=1).values.split(1, 1)
    return likeness - torch.where(likeness >= first, second, first).clamp(min=0.1)


def affinity(matches: Tensor, gist: Tensor, present: Tensor, tools: Tensor) -> Tensor:
    """Texts by tools: a quick measure of which tools are worth weighing."""
    best_token = (matches @ tools.T + _ABSENT * (1 - present[..., None])).amax(1)
    return 0.6 * gist @ tools.T + 0.4 * best_token
