"""Renders, checks and loads the nginx config."""
