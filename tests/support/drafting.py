"""What the tests of drafts share."""

import numpy as np
import torch

from hybridload.speculative.policy import DraftLengthPolicy, LookupPolicy, PlainSteps
from support.rewriting import edited_safetensors

GREEDY = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}


def fix_draft_length(monkeypatch, length):
    """The policy goes by the clock, which a test must not depend on."""
    monkeypatch.setattr(DraftLengthPolicy, "length", lambda _: length)
    monkeypatch.setattr(DraftLengthPolicy, "record", lambda *_: None)
    monkeypatch.setattr(PlainSteps, "is_due", False)
    monkeypatch.setattr(
        LookupPolicy, "lengths", lambda _, chances, most: ([min(len(each), length) for each in chances], np.inf)
    )


def draft_of(model):
    return model._engine.scheduler.draft


class WatchedHead:
    """Records what a model's head proposes and from which logits.

    A random head is never right. So that drafts are accepted too, the target is shown some of the true future.
    """

    def __init__(self, model, monkeypatch):
        self.model, self.rounds, self._future, self._logits = model, [], [], []
        for pipeline in draft_of(model).pipelines:
            monkeypatch.setattr(pipeline, "forward", self._recording(pipeline.forward))
        self._own_propose = draft_of(model).propose
        monkeypatch.setattr(draft_of(model), "propose", self._propose)
        fix_draft_length(monkeypatch, 3)

    def _recording(self, forward):
        def recorded(*arguments):
            self._logits.append((outputs := forward(*arguments))[0].logits.copy())
            return outputs

        return recorded

    def _propose(self, sequence, tokens, count):
        self._logits.clear()
        draft_tokens = yield from self._own_propose(sequence, tokens, count)
        self.rounds.append((list(tokens), draft_tokens, np.concatenate(self._logits)))
        right = self._future[len(tokens) :][: min(count, len(self.rounds) % 4)]
        return right + draft_tokens[len(right) :]

    def generate(self, prompt, expected):
        """`expected` is the reply without a draft."""
        self.rounds, self._future = [], prompt + expected
        reply = self.model.generate(prompt, **GREEDY | {"max_new_tokens": len(expected)})
        assert reply.token_ids == expected
        assert 0 < reply.stats.acceptance_rate < 1
        return reply


def blurred(model, folder):
    """A copy that agrees with the model only now and then."""
    with edited_safetensors(model.copy(folder)) as weights:
        name = "model.norm.weight" if "model.norm.weight" in weights else "backbone.norm_f.weight"
        weights[name] += torch.linspace(-0.7, 0.7, 64).bfloat16()
    return folder


def assert_greedy(model, prompt, reply):
    """Each token is transformers' likeliest, or in a near tie with it."""
    logits = model.logits(prompt + reply.token_ids)[len(prompt) - 1 : -1, :300]
    assert (logits.max(axis=1) - logits[np.arange(len(logits)), reply.token_ids]).max() < 0.02
