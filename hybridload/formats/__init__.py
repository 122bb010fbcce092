"""Reads the headers of model files. Nothing here knows what a tensor is for."""
