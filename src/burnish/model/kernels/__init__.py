"""C kernels for float32 on a CPU, which gcc builds for this processor. Each has a plain counterpart in PyTorch."""
