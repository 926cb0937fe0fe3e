"""Divides a test's cases between the quick suite and the slow one."""

import pytest


def first_quick(values, count):
    return [
        value if number < count else pytest.param(value, marks=pytest.mark.slow) for number, value in enumerate(values)
    ]
