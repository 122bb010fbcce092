"""The back ends, which run a decoder on some hardware."""
