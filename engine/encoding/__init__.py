"""Turns a matrix into the bytes of a tensor type, so that its *products* on typical inputs change least."""
