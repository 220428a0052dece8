"""`ferry plan`."""
