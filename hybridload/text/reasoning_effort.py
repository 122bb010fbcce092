"""Maps a requested reasoning effort to the levels and switches that a chat template has."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

EFFORT = "reasoning_effort"
EFFORT_NAMES = (EFFORT, "thinking_effort", "reasoning_strength")  # the others are Kimi K3's and Muse Glimmer's
LEVELS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5, "max": 6}
GPT_OSS_LEVELS = ("low", "medium", "high")  # its template prints any word, but the model was trained on these
SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's, Kimi's and Granite's


def effort_name(source: str) -> str | None:
    """Finds the variable in which a template takes the effort."""
    return next((name for name in EFFORT_NAMES if name in source), None)


def levels_of(source: str, rendered: Callable[[str], str]) -> list[str]:
    """Finds a template's levels. `rendered` gives its prompt at an effort, or nothing if it refuses that."""
    prompts = {level: rendered(level) for level in LEVELS}
    if not (otherwise := rendered("no such effort")):
        return [level for level, prompt in prompts.items() if prompt]
    # It takes any word, and treats those that it does not know as its default.
    levels = [
        level for level in LEVELS if prompts[level] != otherwise or f"'{level}'" in source or f'"{level}"' in source
    ]
    if otherwise in (prompts[level] for level in levels):
        return levels
    # That default has no name, as in DeepSeek-V4's, which only knows "max". It stands for all below the lowest.
    lowest = min((LEVELS[level] for level in levels), default=len(LEVELS))
    return [level for level in LEVELS if level in levels or LEVELS[level] < lowest]


def with_switches(template_args: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the switches that turn thinking on or off to suit the effort, unless the caller has set one."""
    effort = template_args.get(EFFORT)
    if not (effort and isinstance(effort, str)) or template_args.keys() & SWITCHES:
        return dict(template_args)
    return {**dict.fromkeys(SWITCHES, LEVELS.get(effort) != 0), **template_args}


def with_thinking_mode(template_args: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Adds MiniMax-M3's thinking_mode to suit a switch. Without either, the model decides whether to think."""
    switch = next((template_args[name] for name in SWITCHES if name in template_args), None)
    if not (isinstance(switch, bool) and 'thinking_mode == "enabled"' in source):
        return dict(template_args)
    return {"thinking_mode": "enabled" if switch else "disabled", **template_args}


def nearest(effort: str, levels: Collection[str]) -> str | None:
    """Picks the level nearest to an effort, the higher in a tie. A request to think never becomes one not to."""
    rank = LEVELS[effort]
    allowed = (level for level in levels if LEVELS[level] or not rank)
    return min(allowed, key=lambda level: (level != effort, abs(LEVELS[level] - rank), -LEVELS[level]), default=None)
