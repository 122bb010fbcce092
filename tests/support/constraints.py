"""Goes through replies under their constraints, with no model."""

import re
from functools import lru_cache

import numpy as np

from hybridload.constraints.matcher import TokenTable
from hybridload.constraints.reply_grammar import constraint_for
from hybridload.text.reply_text import Opening
from support.dialects import chat_of, read_reply

QUESTION = {"role": "user", "content": "Will it rain?"}


@lru_cache(maxsize=8)  # each has processes
def table_of(tokenizer):
    return TokenTable(tokenizer, tokenizer.size, tokenizer.end_ids, [])


def best_allowed(constraint, logits):
    mask = constraint.allowed(likeliest=lambda: int(logits.argmax()))
    allowed = np.flatnonzero(np.unpackbits(mask, count=len(logits), bitorder="little"))
    constraint.advance(token := int(allowed[logits[allowed].argmax()]))
    return token


class Walk:
    """Goes through a reply under its constraint."""

    def __init__(self, tokenizer, tools=None, choice=None, **output):
        chat = chat_of(tokenizer, [QUESTION], tools, choice)
        self.tokenizer, self.tool_config, self.prompt_end = (
            tokenizer,
            chat.tool_config,
            tokenizer.decode(chat.prompt[-24:]),
        )
        opening, output = Opening.of(chat.prompt, tokenizer, chat.template), next(iter(output.items()), None)
        self.constraint = constraint_for(table_of(tokenizer), output, chat.tool_config, opening, ends_late=False)
        self.closing = opening.awaited_tag or ""

    def choose(self, logits):
        return best_allowed(self.constraint, logits)

    def allows(self, text):
        return all(
            self.choose(np.eye(1, self.tokenizer.size, token, np.float32)[0]) == token
            for token in self.tokenizer.encode(text)
        )

    def at_random(self, seed):
        """It leans towards spelling the tags that end a text, so that it gets to an end."""
        random, ids = np.random.default_rng(seed), self.tokenizer.encode(self.closing)
        assert self.allows(self.closing)
        ends = [
            self.tokenizer.encode(each)
            for each in re.findall(r'</[^>]+>|<\|"\|>|<\|close\|>', self.tool_config.dialect.markup)[-1:]
        ]
        if namespace := self.tool_config.dialect.namespace:
            ends = [self.tokenizer.encode(f"{namespace}</")]
        wish = []
        while not ids or ids[-1] not in self.tokenizer.end_ids:
            logits = random.random(self.tokenizer.size, np.float32)
            if not wish and random.random() < 0.2:
                wish = [*(ends or [self.tokenizer.encode('"')])[0]]
            logits[wish[:1]] += 1
            ids.append(self.choose(logits))
            wish = wish[1:] if ids[-1:] == wish[:1] else []
            assert len(ids) < 5000
        return read_reply(self.tokenizer, self.tool_config, ids[:-1], self.prompt_end)
