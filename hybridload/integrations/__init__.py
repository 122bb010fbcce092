"""Weights for other people's PyTorch code. Everything here imports torch."""
