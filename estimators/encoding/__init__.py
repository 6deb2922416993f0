"""Arrow to `Batch`, on the host: hash, look up, bucketize, cross and de-duplicate."""
