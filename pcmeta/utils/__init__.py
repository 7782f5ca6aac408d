"""General helpers: pytrees, padded batches, atomic files, CSV, PCA and confidence intervals."""
