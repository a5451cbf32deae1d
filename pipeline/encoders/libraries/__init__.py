"""One adapter for each library that builds networks."""
