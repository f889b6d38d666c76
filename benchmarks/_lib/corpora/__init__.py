"""The benchmarks' data sets: `catalogue` lists them, `sources` downloads, `convert` converts and `store` keeps them."""
