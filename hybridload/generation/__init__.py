"""From a prompt to a reply: sequences, sampling, drafts and streams."""
