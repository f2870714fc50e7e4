"""The best set of cuts: found on one part of a corpus, repaired on another, and proved on a third."""
