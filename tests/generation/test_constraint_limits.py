"""No schema, regex or grammar ends the process or holds up another reply, in compiling or in a mask."""

import os
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from support.dialects import byte_tokenizer
from support.tiny import TEMPLATE

from hybridload import HybridLoadError
from hybridload.constraints.matcher import Compiler, TokenTable
from hybridload.constraints.reply_grammar import constraint_for
from hybridload.text.tools import Tool, ToolConfig

LINKS = 3000
CHAIN = {
    "$ref": "#/$defs/t0",
    "$defs": {f"t{i}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/t{i + 1}"}}} for i in range(LINKS)}
    | {f"t{LINKS}": {}},
}
EXPLOSIVE = "a?" * 30_000 + "b"  # llguidance would take gigabytes for its first mask


def new_table():
    tokenizer = byte_tokenizer(TEMPLATE)
    return TokenTable(tokenizer, tokenizer.size, tokenizer.end_ids, [])


@pytest.fixture(scope="module")
def table():
    return new_table()


def constraint(table, tool_config=None, **output):
    return constraint_for(table, next(iter(output.items()), None), tool_config, None, ends_late=False)


def write(table, masks, text):
    for token in table.tokenizer.encode(text):
        assert np.unpackbits(masks.allowed(lambda: 0), bitorder="little")[token]
        masks.advance(token)


def fields(count):
    return {"type": "object", "properties": {f"field{number}": {"type": "integer"} for number in range(count)}}


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"schema": CHAIN}, "nested too deeply"),
        ({"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20_000)) + 'r20000: "b"'}, "deep"),
        ({"regex": EXPLOSIVE}, "256 MiB"),
        ({"regex": f"xyz{EXPLOSIVE}"}, "256 MiB"),
        ({"regex": "a" * 2**20 + "a"}, "characters"),
        ({"schema": fields(2001)}, "2,001 properties"),
        ({"grammar": "root ::= " + "(" * 65 + ")" * 65}, "64 deep"),
        ({"grammar": r'root ::= "\UFFFFFFFF"'}, "no Unicode character"),
        ({"grammar": r"root ::= [\ud800]"}, "no Unicode character"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_passes_a_limit_is_refused_before_the_first_token(table, output, cause):
    with pytest.raises(HybridLoadError, match=cause) as refusal:
        constraint(table, **output)
    assert [refusal.value.option] == list(output)
    write(table, constraint(table, regex="fine"), "fine")


def test_a_tool_past_the_limits_is_refused_only_if_it_is_strict(table):
    with pytest.raises(HybridLoadError, match=r"'f' in `tools`.*nested too deeply"):
        constraint(table, ToolConfig({"f": Tool(CHAIN, is_strict=True)}))
    forced = constraint(table, ToolConfig({"f": Tool(CHAIN, is_strict=False)}, is_required=True))
    write(table, forced, '<tool_call>\n{"name": "f", "arguments": {"any": 1}}\n</tool_call>')


def test_a_mask_past_the_limits_ends_only_its_own_reply(table):
    doomed, other = (constraint(table, regex=f"x{{20}}{EXPLOSIVE}|x{{19}}y{{3}}") for _ in range(2))
    write(table, doomed, "x" * 19)
    write(table, other, "x" * 19)
    doomed.advance(*table.tokenizer.encode("x"))
    with pytest.raises(HybridLoadError, match="cannot go on within `regex`"):
        write(table, doomed, "aab")
    write(table, other, "yyy")


def test_a_reply_under_an_ambiguous_grammar_fails_before_its_cost_runs_away(table):
    with pytest.raises(HybridLoadError, match="ambiguous"):
        write(table, constraint(table, grammar="root ::= root root root | root root | [^.]"), "a" * 2000)


def test_hundreds_of_optional_fields_and_thousands_of_blank_lines_are_fine(table):
    write(table, constraint(table, schema=fields(501)), '{"field3": 1, "field500": 2}')
    write(table, constraint(table, grammar="\n" * 200_000 + 'start: "a"'), "a")


def test_replies_under_one_constraint_compile_it_once_and_go_their_own_ways(table, monkeypatch):
    sources, compiled = [], Compiler.compiled
    monkeypatch.setattr(Compiler, "compiled", lambda *given: sources.append(given) or compiled(*given))
    first, second, *_ = (constraint(table, regex="ab|cd") for _ in range(1000))
    for masks, text in [(first, "a"), (second, "c"), (first, "b"), (second, "d")]:
        write(table, masks, text)
    assert len(sources) == 1


@pytest.fixture
def started(monkeypatch):
    """The processes that tables start. Each leads a process group, in which are all that it forks."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    return processes


@contextmanager
def stopped(process):
    os.killpg(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGCONT)


@pytest.mark.posix
def test_nobody_has_to_wait_for_a_late_mask(started):
    masks = constraint(table := new_table(), regex="ab")
    with stopped(started[0]):
        write(table, masks, "a")
        assert not masks.is_ready()
    assert masks.is_ready(patience=60)
    write(table, masks, "b")


@pytest.mark.posix
def test_processes_that_were_killed_are_started_again_and_all_end_with_their_table(started):
    table = new_table()
    constraint(table, regex="ab")
    os.killpg(started[0].pid, signal.SIGKILL)
    started[0].wait()
    write(table, constraint(table, regex="cd"), "cd")
    write(table, masks := constraint(table, regex="ef"), "e")
    del table, masks
    assert started[1].wait(60) == 0
    with pytest.raises(ProcessLookupError):  # not even a zombie is left in its group
        os.killpg(started[1].pid, 0)
