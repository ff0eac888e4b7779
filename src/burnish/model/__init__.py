"""Loading, the tree forward, attention back ends and the output layer."""
