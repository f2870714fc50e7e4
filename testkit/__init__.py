"""What the tests and the benchmarks both need: made-up models, and llama.cpp as an oracle."""
