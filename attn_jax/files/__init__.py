"""Files on a disk or in a bucket: atomic writes, retries, locks and the cache."""
