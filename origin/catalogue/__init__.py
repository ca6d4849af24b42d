"""Apps, categories and shelves in MySQL."""
