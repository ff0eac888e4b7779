"""C kernels for float32 on a CPU, which cc builds for this processor. Each has an eager counterpart in PyTorch."""
