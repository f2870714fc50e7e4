"""What `inspect` and `diff` find, and every result as text for people."""
