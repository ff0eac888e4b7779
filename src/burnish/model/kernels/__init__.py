"""C kernels for float32 on a CPU, which gcc builds for this processor. Each has an eager counterpart in PyTorch."""
