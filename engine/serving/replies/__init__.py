"""A reply while it is written: its tokens, its deltas and its end."""
