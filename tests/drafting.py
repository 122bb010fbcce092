"""What the tests of drafts share."""

from hybridload.generation.pacer import Pacer


def fix_draft_length(monkeypatch, length):
    """The pacer goes by the clock, which a test must not depend on."""
    monkeypatch.setattr(Pacer, "length", lambda _: length)
    monkeypatch.setattr(Pacer, "record", lambda *_: None)
