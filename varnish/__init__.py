"""Renders, checks and loads the VCL."""
