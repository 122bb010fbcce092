"""Turns candidate files into one validated checkpoint, whatever their formats."""
