"""Stage 2: train a model on a feature store."""
