"""The tuner: searches each kernel's schedules with a learned cost model, and writes records for `compile`."""
