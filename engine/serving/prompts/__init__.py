"""From a chat request's messages and tools to the prompt."""
