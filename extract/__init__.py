"""Stage 1: turn images, or features made elsewhere, into a feature store."""
