"""Context parallelism: which tokens each rank holds, and moving between shards, whole sequences and heads."""
