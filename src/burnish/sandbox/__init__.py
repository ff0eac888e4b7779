"""Running the programs that a model writes, and the built-in tools."""
