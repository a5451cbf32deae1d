"""The work of `predict`: rows in, a journal of answers, a table out."""
