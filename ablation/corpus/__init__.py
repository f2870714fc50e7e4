"""The text that edits are measured on: the user's files and folders, or the starter corpus."""

from ablation.corpus.reading import Corpus, read_corpus

__all__ = ["Corpus", "read_corpus"]
