"""transformers' vision models, and the building of its text models too."""
