"""Several ranks: the mesh, sharding, tensor and pipeline parallelism, launching."""
