"""Fast forms of the models' inner loops."""
