"""Where things go unless the user says otherwise."""

DEFAULT_STORE, DEFAULT_RUN = "features.zarr", "runs/default"
