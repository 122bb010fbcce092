"""The OpenAI API over one `Model`."""
