"""The vocabulary in which families are described: blocks, config fields and tensor tables."""
