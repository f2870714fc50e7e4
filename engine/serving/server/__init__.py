"""OpenAI's API over HTTP, in front of a scheduler."""
