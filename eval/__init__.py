"""Stage 3: score and question a trained model."""
