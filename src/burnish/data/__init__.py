"""Readers, row formats, templates, batch order and tree packing."""
