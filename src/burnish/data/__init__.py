"""Readers, layouts, templates, batch order and tree packing."""
