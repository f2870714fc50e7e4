"""Tests of a model beside its agreement on a corpus: recall, and the user's own questions."""
