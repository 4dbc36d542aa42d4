"""From what the caller holds to checked blocks: arrays, frames, targets, streams and Dask."""
