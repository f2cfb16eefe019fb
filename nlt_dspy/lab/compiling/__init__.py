"""A compile. `pipeline.py` has its stages in order."""
