"""Pipeline parallelism: ranks that have different blocks, and hand microbatches on."""
