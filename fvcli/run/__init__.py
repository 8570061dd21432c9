"""Plans of blocks and shards, executors, and each command's work as a plain function."""
