"""The CPU back end: the decoder is recorded once, and C++ replays it."""
