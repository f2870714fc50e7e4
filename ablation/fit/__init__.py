"""`ablate fit`: weighs bits, experts, sublayers and the cache in one currency, and writes the best file that fits."""
