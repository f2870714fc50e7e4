"""The jobs that measure models as they are given, and write down what they find: a map, and a score."""
