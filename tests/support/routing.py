"""Lets transformers take the other side of a near tie in a router or an indexer, as an engine that rounds may."""

import math
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Flip:
    step: int  # which choice of the forward pass: a layer may choose among positions, experts and their groups
    position: int
    dropped: int
    taken: int
    gap: float  # between their scores, in standard deviations of the step's scores
    head: int = 0  # of an indexer whose heads each choose for themselves


class Routing(torch.overrides.TorchFunctionMode):
    """Every router and indexer chooses with `topk`. This keeps the scores, and overrules the choices in `flips`."""

    def __init__(self, flips=()):
        super().__init__()
        self.flips, self.steps = flips, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if args[0].ndim < 2 or (args[0].ndim > 2 and len(args[0]) > 1):  # the votes within each group of experts
            return result
        scores = args[0].reshape(-1, *args[0].shape[-2:])  # [heads, positions, choices]; an indexer's batch is one
        ranking = scores.clone()
        for flip in self.flips:
            if flip.step == len(self.steps):
                ranking[flip.head, flip.position, flip.dropped] = -math.inf
                ranking[flip.head, flip.position, flip.taken] = math.inf
        chosen = function(ranking.view_as(args[0]), *args[1:], **(kwargs or {})).indices
        self.steps.append((scores.numpy().copy(), chosen.view(*scores.shape[:2], -1).numpy().copy()))
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))

    def near_ties(self, widest_gap):
        """The flips that rounding could cause. One that is already made has a negative gap, and is left out."""
        found = []
        for step, (scores, chosen) in enumerate(self.steps):
            if not np.isfinite(scores).any():
                continue
            spread = scores[np.isfinite(scores)].std()
            for head, position in np.ndindex(scores.shape[:2]):
                row, inside = scores[head, position], chosen[head, position]
                outside = np.setdiff1d(np.flatnonzero(np.isfinite(row)), inside)
                gaps = (row[inside, None] - row[outside]) / spread
                for rank, other in np.argwhere((gaps >= 0) & (gaps < widest_gap)).tolist():
                    dropped, taken = int(inside[rank]), int(outside[other])
                    found.append(Flip(step, position, dropped, taken, gaps[rank, other], head))
        return found


class ReferenceLogits(np.ndarray):
    """Logits that can be computed again with some choices flipped. Indexing keeps that ability; arithmetic does not."""

    model = None

    @classmethod
    def of(cls, model, token_ids, flips=()):
        with torch.no_grad(), Routing(flips) as routing:
            logits = model(torch.tensor([token_ids])).logits[0].numpy().view(cls)
        logits.model, logits.token_ids, logits.routing = model, list(token_ids), routing
        logits.indices, logits.positions = [], np.indices(logits.shape)[0]
        return logits

    def __getitem__(self, index):
        part = super().__getitem__(index)
        if self.model and isinstance(part, ReferenceLogits):
            vars(part).update(vars(self), indices=[*self.indices, index], positions=self.positions[index])
        return part

    def with_flip(self, flip):
        logits = self.of(self.model, self.token_ids, [*self.routing.flips, flip])
        for index in self.indices:
            logits = logits[index]
        return logits

    def likely_flips(self, row, widest_gap):
        """Those at the row's own position come first. An earlier one reaches it through attention."""
        position = self.positions.reshape(-1, self.shape[-1])[row, 0]
        flips = [flip for flip in self.routing.near_ties(widest_gap) if flip.position <= position]
        return sorted(flips, key=lambda flip: (flip.position != position, flip.gap))
