"""The page and the JSON API of `serve`."""
