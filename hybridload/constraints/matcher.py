"""Masks the tokens that a grammar does not allow next."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from hybridload import system
from hybridload.constraints import parser_process
from hybridload.constraints.parser_process import COMPILE_SECONDS, MEMORY_MIB, Outcome
from hybridload.errors import OptionError, UnavailableError
from hybridload.text.tokenizer import Tokenizer
from hybridload.utils import Bytes

_USUAL_SECONDS = 0.005  # for a mask; waiting so long costs a batch less than leaving the reply out of a pass
# Why a process may have ended. It cannot say which limit it passed.
_NOT_COMPILED = f"it is nested too deeply, or needs more than {COMPILE_SECONDS} seconds or {MEMORY_MIB} MiB"
_NO_MASK = f"its masks take too long or more than {MEMORY_MIB} MiB, as those of an ambiguous grammar come to do"


class State(NamedTuple):
    """What a grammar allows after the tokens so far."""

    mask: bytes  # a bit for each token that may come next
    is_accepting: bool  # the reply may end here
    is_stopped: bool  # it has to
    forced: bytes  # the text that has to follow, as far as it was looked for; any blanks in it are a guess


def _state_of(outcome: Outcome) -> State:
    if isinstance(outcome, str):
        raise ValueError(outcome)
    return State(*outcome)


@contextlib.contextmanager
def _starting_a_process() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        raise UnavailableError(
            f"Constrained output runs llguidance in a child process of Python, which did not start ({error!r}). "
            "Check that llguidance is installed, and that this program may start processes.",
            library="llguidance",
        ) from None


class Compiler:
    """Compiles grammars for one vocabulary. Any thread may use it. Dropping it ends its process."""

    def __init__(self, tokens: Sequence[bytes], special: Collection[int]) -> None:
        with _starting_a_process():
            self._server = system.start_fork_server(parser_process.__name__, (tokens, special))

    @property
    def is_alive(self) -> bool:
        return self._server.is_alive

    def compiled(self, source: str, answer: str | None = None, written: str = "") -> "Grammar":
        """Compiles a Lark grammar, which may refer to `answer` as @answer. Raises a ValueError if it cannot.

        If the text `written` fits as a start, the grammar goes on from there.
        """
        grammars = [{"lark_grammar": source}, *([{"name": "answer", "lark_grammar": answer}] if answer else [])]
        with _starting_a_process():
            connection = self._server.new_process()
        with contextlib.suppress(ConnectionError):
            connection.send((json.dumps({"grammars": grammars}), written))
        try:
            outcome: Outcome = connection.recv()
        except (EOFError, ConnectionError):
            outcome = _NOT_COMPILED
        return Grammar(connection, _state_of(outcome), partial(self.compiled, source, answer, written))


class Grammar(NamedTuple):
    """A compiled grammar, which any number of replies share."""

    connection: Connection
    first_state: State
    compile_again: Callable[[], "Grammar"]  # in another process

    @property
    def is_alive(self) -> bool:
        """Whether its process still runs. The system may have ended it, when it was short of memory."""
        return system.is_connected(self.connection)


class Matcher:
    """One reply's place in a grammar. It has no worker until its first token.

    Where a grammar's replies share one process, any of them can end it by passing a limit. Each then replays its tokens
    in a process of its own, so that only the one to blame fails.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._connection: Connection | None = None
        self._outcome: Outcome | None = grammar.first_state  # None until the worker has answered
        self._asked_at = 0.0
        self._token_ids: list[int] = []
        self._is_alone = system.HAS_FORK
        self._replay: threading.Thread | None = None  # if it is this that sets the outcome

    def advance(self, token_id: int) -> None:
        """Feeds a token, and returns at once while the worker computes the next mask."""
        if isinstance(self._wait(), str):
            return
        self._connection = self._connection or system.request_worker(self._grammar.connection)
        self._outcome, self._replay, self._asked_at = None, None, time.perf_counter()
        self._token_ids.append(token_id)
        with contextlib.suppress(ConnectionError):
            self._connection.send(token_id)

    def is_ready(self, patience: float) -> bool:
        """Whether the next mask is there. It waits as long as one usually takes, or `patience` seconds."""
        if self._outcome is None:
            self._receive(max(patience, self._asked_at + _USUAL_SECONDS - time.perf_counter()))
        return self._outcome is not None

    def state(self) -> State:
        """Waits for the state after the latest token. Raises a ValueError if the reply cannot go on."""
        return _state_of(self._wait())

    def forced_text(self) -> bytes:
        """Waits for the text that has to follow the latest token. A reply that cannot go on has none."""
        return b"" if isinstance(outcome := self._wait(), str) else State(*outcome).forced

    def _wait(self) -> Outcome:
        while self._outcome is None:
            self._receive(None)
        return self._outcome

    def _receive(self, seconds: float | None) -> None:
        """Sets the outcome, if it comes within so long."""
        if self._replay:
            self._replay.join(seconds)
            return
        assert self._connection
        try:
            if seconds is None or self._connection.poll(seconds):
                self._outcome = self._connection.recv()
        except (EOFError, ConnectionError):
            if self._is_alone:
                self._outcome = _NO_MASK
            else:
                self._is_alone, self._replay = True, threading.Thread(target=self._replay_alone, daemon=True)
                self._replay.start()

    def _replay_alone(self) -> None:
        outcome: Outcome = _NO_MASK
        try:
            self._grammar = self._grammar.compile_again()
            self._connection = system.request_worker(self._grammar.connection)
            for token_id in self._token_ids:
                self._connection.send(token_id)
                outcome = self._connection.recv()
        except (ValueError, UnavailableError, EOFError, ConnectionError):
            outcome = _NO_MASK
        finally:
            self._outcome = outcome


_KEPT = 4  # compiled constraints; each keeps a process or two


@dataclass(frozen=True)
class Thinking:
    """A way for a reply to think first: the tag that it starts with, and the grammar of such a reply."""

    tag: bytes
    grammar: Grammar
    may_follow_line_break: bool

    def starts_with(self, text: bytes) -> bool:
        return bool(text) and self.tag.startswith(text.removeprefix(b"\n") if self.may_follow_line_break else text)


@dataclass(frozen=True)
class Grammars:
    """All that is compiled for one constraint."""

    direct: Grammar  # of a reply that does not open any thinking
    thinking: Sequence[Thinking] = ()

    @property
    def is_alive(self) -> bool:
        return self.direct.is_alive and all(way.grammar.is_alive for way in self.thinking)


class TokenTable:
    """A model's tokens, and the constraints last compiled for them. It takes a while to build, so a model keeps it."""

    def __init__(self, tokenizer: Tokenizer, rows: int, end_ids: Collection[int], unused_ids: Collection[int]) -> None:
        self.tokenizer, self.end_ids = tokenizer, [each for each in end_ids if each < rows]
        self.controls = {tokenizer.added[index].content: index for index in tokenizer.control_ids if index < rows}
        self.mask_bytes = math.ceil(rows / 8)
        self._rows, self._special = rows, {*self.controls.values(), *self.end_ids, *unused_ids}
        self._compiler, self._starting = self._new_compiler(), threading.Lock()
        self._kept: dict[Hashable, Grammars] = {}  # the most recently used come last

    def _new_compiler(self) -> Compiler:
        tokenizer = self.tokenizer
        tokens = [tokenizer.token_bytes(index) if index < tokenizer.size else b"" for index in range(self._rows)]
        return Compiler(tokens, self._special)

    @property
    def compiler(self) -> Compiler:
        if not self._compiler.is_alive:
            with self._starting:
                self._compiler = self._compiler if self._compiler.is_alive else self._new_compiler()
        return self._compiler

    def cached(self, key: Hashable, build: Callable[[], Grammars]) -> Grammars:
        """Returns the kept grammars for `key`, or builds and keeps them.

        It takes no lock, so that a slow grammar holds up no other. Two threads may then build the same.
        """
        grammars = self._kept.get(key)
        if not (grammars and grammars.is_alive):
            grammars = build()
        others = [each for each in self._kept.items() if each[0] != key]
        self._kept = dict([*others, (key, grammars)][-_KEPT:])
        return grammars


class Constraint:
    """The masks of one reply. It sees only the tokens that are kept, so a draft's rejected tokens never reach it."""

    def __init__(self, table: TokenTable, option: str, grammars: Grammars, *, ends_late: bool) -> None:
        """Starts a reply, which may think only if its likeliest first token starts to.

        `ends_late` puts off the end token.
        """
        self._table, self.option, self._ends_late = table, option, ends_late
        self._matchers = [Matcher(grammars.direct)]  # several only until it is clear whether the reply thinks
        self._ways_to_think = grammars.thinking  # until the first mask
        self._tags: dict[Matcher, bytes] = {}  # of those ways that are still open
        self._start = b""

    def is_ready(self, patience: float = 0.0) -> bool:
        """Whether `allowed` would return at once. It waits as long as a mask usually takes, or `patience` seconds."""
        return all(matcher.is_ready(patience) for matcher in self._matchers)

    def allowed(self, likeliest: Callable[[], int]) -> Bytes:
        """The mask for the next token, with a bit for each. `likeliest` finds the model's unconstrained choice."""
        if self._ways_to_think:
            first = self._table.tokenizer.token_bytes(likeliest())
            self._tags = {Matcher(way.grammar): way.tag for way in self._ways_to_think if way.starts_with(first)}
            self._matchers, self._ways_to_think = [*self._matchers, *self._tags], ()
        states = [self._state(matcher) for matcher in self._matchers]
        mask: Bytes = np.bitwise_or.reduce([np.frombuffer(state.mask, np.uint8) for state in states])
        if any(state.is_accepting and (state.is_stopped or not self._ends_late) for state in states):
            for token in self._table.end_ids:
                mask[token // 8] |= 1 << token % 8
        return mask[: self._table.mask_bytes]

    def forced_tokens(self, last: int) -> list[int]:
        """The usual tokens for the text that has to follow the token `last`. The masks allow any others for it too."""
        if not (text := self._matchers[0].forced_text()):
            return []
        tokenizer = self._table.tokenizer
        # With the last token before it, a tokenizer takes the text for no beginning, and so adds no space.
        ids = tokenizer.ids_of((tokenizer.token_bytes(last) + text).decode(errors="ignore"))
        sizes = list(accumulate(len(tokenizer.token_bytes(each)) for each in reversed(ids)))
        return (
            ids[-1 - sizes.index(len(text)) :] if len(text) in sizes else tokenizer.ids_of(text.decode(errors="ignore"))
        )

    def _state(self, matcher: Matcher) -> State:
        try:
            return matcher.state()
        except ValueError as error:
            raise OptionError(f"The reply cannot go on within `{self.option}`: {error}.", option=self.option) from None

    def advance(self, token_id: int) -> None:
        """Starts the work on the next mask, and does not wait for it."""
        if token_id in self._table.end_ids:
            return
        if self._tags:
            self._start += self._table.tokenizer.token_bytes(token_id)
            alive = [each for each in self._matchers if self._state(each).mask[token_id // 8] >> token_id % 8 & 1]
            tags = {each: tag for each, tag in self._tags.items() if each in alive}
            begun = [each for each, tag in tags.items() if self._start.lstrip().startswith(tag)]
            self._matchers, self._tags = (begun, {}) if begun else (alive or self._matchers, tags)
        for matcher in self._matchers:
            matcher.advance(token_id)
