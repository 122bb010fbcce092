"""Decides, from headers alone, where each byte of a model goes."""
