"""Pages and model cards, drawn from stored results alone."""
