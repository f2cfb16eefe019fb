"""A compile, in four stages: propose, select, calibrate and test. `pipeline.py` joins them."""
