"""Writes and compares checkpoints, by the same tables that load them."""
