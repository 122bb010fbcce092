"""Runs the decoder eagerly in torch, over weights that stay packed, on the CPU or on a GPU."""
