"""How each form writes a set of edits into a draft."""

FORMS = ("declared", "stock", "zeroed")
