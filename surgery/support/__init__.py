"""What every later stage leans on: errors, the terminal, whole-or-nothing files and hashes."""
