"""Measurements of the product on the hardware at hand."""
