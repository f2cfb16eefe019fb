"""A compile. `pipeline.py` has its stages in order, and each stage has a file."""
