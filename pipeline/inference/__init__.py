"""Answering and scoring with a trained model."""
