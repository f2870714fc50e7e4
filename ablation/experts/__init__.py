"""What each expert is worth: `observing` records one pass, `choosing` ranks from that, and `worth` saves as they go."""
