"""The feature store: a sharded Zarr group with a Parquet index."""
