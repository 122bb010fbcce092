"""Tokenizers, chat templates, and the way from tokens back to text."""
