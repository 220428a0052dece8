"""The buffers of DeepEP 1 and 2."""
