"""From a store and questions to a run."""
