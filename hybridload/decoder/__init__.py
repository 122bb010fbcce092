"""The forward pass, written once for every family and every back end."""
