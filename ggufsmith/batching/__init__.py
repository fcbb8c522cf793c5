"""Releases of many models, on a local pool or a Dask cluster."""
