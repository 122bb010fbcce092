"""Finds the files that a path or a Hub id means. It goes by names; their contents are judged later."""
