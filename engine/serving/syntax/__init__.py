"""How each family spells calls and reasoning, and the graph that both parses and masks a reply in that spelling."""
