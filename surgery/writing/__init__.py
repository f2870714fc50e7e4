"""The bytes of a planned child, streamed out of its parent."""
