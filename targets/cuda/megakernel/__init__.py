"""A whole model as one persistent kernel: its launches cut into tasks, what each waits for, and where each runs."""
