"""From the words of questions and answers to numbers."""
