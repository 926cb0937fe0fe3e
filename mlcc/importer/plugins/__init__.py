"""Operators that plugins define. `mlcc.plugin` is the side of this that their authors see."""
