"""The program of the child processes that run llguidance.

A grammar can make llguidance overflow its stack, or take any time and memory, both in compiling and in a later mask.
Only a process can be stopped then. So one process holds a model's tokens; it forks one for each grammar, which compiles
it; and that forks one for each reply, which computes its masks. Each has a socket to hybridload, and ends when that
closes. Windows has no fork: there each grammar's process reads the tokens itself, and its replies are threads.

Of hybridload it imports only `system`, so that it starts fast and stays small.
"""

import random
import re
import time
from collections.abc import Collection, Sequence
from functools import partial
from multiprocessing.connection import Connection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from hybridload import system

COMPILE_SECONDS, MASK_SECONDS = 5, 2  # of processor time
# What each token adds to a reply's time for masks, and what each token of the vocabulary adds to that.
_TOKEN_SECONDS, _SECONDS_PER_ROW = 0.01, 5e-7
MEMORY_MIB, STACK_MIB = 256, 8  # the memory is beyond what the model's tokens take
_TRIAL_TOKENS = 6
_MOST_FORCED, _FORCING_SECONDS = 96, 0.004  # bytes of forced text to look for, and the processor time for that
_BLANKS = set(b" \t\n")
_BLANK_BEFORE_KEY = re.compile(rb'.*[,{](\s+)"', re.DOTALL)

# The limits above guard the work. llguidance's defaults would stop sound grammars in the middle of a reply.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000, step_max_items=50_000_000, step_lexer_fuel=50_000_000, verbose_errors=False
)
_PLACE = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce_one_of'.*")
_DEAD_END = "no text fits it"

# A bit for each token that may come next, whether the reply may end here, whether it has to, and the text that is
# forced. Or else why it failed.
Outcome = tuple[bytes, bool, bool, bytes] | str


class _Tokens:
    """A model's tokens as llguidance wants them. Its end token is one of its own, after ours."""

    def __init__(self, tokens: Sequence[bytes], special: Collection[int]) -> None:
        self.tokens, self.special_token_ids = [*tokens, b"<end>"], [*special, len(tokens)]
        self.bos_token_id, self.eos_token_id = None, len(tokens)
        # A mask's bits for these tokens say which bytes and which control tokens may come next.
        single_bytes = {text: index for index, text in enumerate(tokens) if len(text) == 1}.values()
        self.units = sum(
            1 << each for each in {*single_bytes, *(each for each in self.special_token_ids if self.tokens[each])}
        )

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes nothing: llguidance calls this only for forced text, and our grammars force none."""
        return []


def _outcome(matcher: LLMatcher) -> Outcome:
    mask = matcher.compute_bitmask()
    if not matcher.is_error():
        return mask, matcher.is_accepting(), matcher.is_stopped(), b""
    if matcher.get_error().startswith("NoExtension"):
        return _DEAD_END
    lines = re.split(r"\n +\d+ \| |\n<non-verbose", matcher.get_error())[0].splitlines()  # without our own grammar
    return _PLACE.sub("", " ".join(line.strip() for line in lines if line.strip(" ^")))[:400]


def _tried(matcher: LLMatcher, guide: LLTokenizer) -> Outcome:
    """Computes a grammar's first mask, and tries a few tokens at random.

    That shows most grammars that would pass a limit in the middle of a reply.
    """
    first = outcome = _outcome(matcher)
    trial, choices = matcher.deep_copy(), random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        if isinstance(outcome, str) or not (bits := int.from_bytes(outcome[0], "little") & ~(1 << guide.eos_token)):
            break
        start = choices.randrange(bits.bit_length())
        trial.consume_token(start + ((bits >> start) & -(bits >> start)).bit_length() - 1)  # the next that is allowed
        outcome = _outcome(trial)
    return outcome if isinstance(outcome, str) and outcome != _DEAD_END else first


class _ForcedText:
    """Follows a reply, and finds the text that its grammar leaves no choice about, for a draft.

    Where JSON may have a blank, it assumes the usual one, or the indentation of the reply's latest key.
    """

    def __init__(self, tokens: _Tokens) -> None:
        self._tokens, self._units = tokens.tokens, tokens.units
        self._written = self._forced = b""

    def after(self, token_id: int, matcher: LLMatcher, mask: bytes, deadline: float) -> bytes:
        """Takes the token that `matcher` has just consumed, and the mask that it gave."""
        text = self._tokens[token_id]
        self._written = (self._written + text)[-1024:]
        self._forced = self._forced[len(text) :] if self._forced.startswith(text) else b""
        trial = None
        while (trial or not self._forced) and (unit := self._sole_unit(mask)):
            if len(self._forced) > _MOST_FORCED or time.thread_time() > deadline:
                break
            self._forced += unit[1]
            trial = trial or matcher.deep_copy()
            trial.consume_token(unit[0])
            mask = trial.compute_bitmask()
        return self._forced

    def _sole_unit(self, mask: bytes) -> tuple[int, bytes] | None:
        """The one byte or control token, blanks aside, that a mask allows: its id, and its text after any blank."""
        bits, allowed = int.from_bytes(mask, "little") & self._units, list[int]()
        while bits and len(allowed) <= len(_BLANKS) + 1:
            allowed.append(bits.bit_length() - 1)
            bits ^= 1 << allowed[-1]
        others = [each for each in allowed if not _BLANKS.issuperset(self._tokens[each])] or allowed
        if bits or len(others) != 1 or others[0] == len(self._tokens) - 1:
            return None
        return others[0], (self._blank() if others != allowed else b"") + self._tokens[others[0]]

    def _blank(self) -> bytes:
        text = self._written + self._forced
        if b"\n" in text[len(text.rstrip()) :]:  # an indentation's last space goes with the token after it
            return b" "
        if text.endswith((b",", b"{")) and (earlier := _BLANK_BEFORE_KEY.match(text)):
            return earlier[1]
        return b" " if text.endswith((b",", b":")) else b""


def _serve_reply(matcher: LLMatcher, tokens: _Tokens, connection: Connection) -> None:
    """Answers each token of one reply with the next mask.

    Masks draw on a reserve of time that each token refills a little, so a reply's cost is linear in its length.
    """
    reserve: float = MASK_SECONDS
    matcher, vocabulary, forced = matcher.deep_copy(), len(tokens.tokens), _ForcedText(tokens)
    while True:
        token_id, started = connection.recv(), time.thread_time()
        reserve = min(MASK_SECONDS, max(reserve, 0) + _TOKEN_SECONDS + _SECONDS_PER_ROW * vocabulary)
        with system.processor_time_limit(reserve):
            matcher.consume_token(token_id)
            outcome = _outcome(matcher)
            if not isinstance(outcome, str):
                outcome = *outcome[:3], forced.after(token_id, matcher, outcome[0], started + _FORCING_SECONDS)
        reserve -= time.thread_time() - started
        connection.send(outcome)


def _serve_grammar(guide: LLTokenizer, tokens: _Tokens, connection: Connection) -> None:
    grammar, written = connection.recv()
    system.limit_memory_growth(MEMORY_MIB << 20)
    with system.processor_time_limit(COMPILE_SECONDS):
        matcher = LLMatcher(guide, grammar, log_level=0, limits=_LIMITS)
        if written and not matcher.is_error():
            further = matcher.deep_copy()
            matcher = further if further.consume_tokens(guide.greedy_tokenize(written)) else matcher
        outcome = _tried(matcher, guide)
    connection.send(outcome)
    system.serve_workers(connection, partial(_serve_reply, matcher, tokens))


def _serve_tokens(connection: Connection) -> None:
    tokens = _Tokens(*connection.recv())
    guide = LLTokenizer(TokenizerWrapper(tokens))
    connection.send(None)
    system.serve_processes(connection, partial(_serve_grammar, guide, tokens))


if __name__ == "__main__":
    system.become_child(STACK_MIB << 20, _serve_tokens)
