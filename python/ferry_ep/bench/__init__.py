"""`ferry bench`."""
