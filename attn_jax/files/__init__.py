"""Files on a disk or in a bucket: whole writes, retries, locks and the cache."""
