"""Changes to a stock model that make it faster or smaller, and the probe that checks them."""
