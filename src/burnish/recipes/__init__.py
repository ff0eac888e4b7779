"""One file per method: it picks the source, the models and the objective."""
