"""The kernel templates. Each module here has the knobs of one header in include/mlcc/."""
