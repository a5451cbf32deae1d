"""When two answers are equal, and what a split scores. Nothing here loads torch."""
