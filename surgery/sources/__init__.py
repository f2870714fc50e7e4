"""From the name that a user gives a model to a GGUF on this machine: local, on the Hub, or imported."""
