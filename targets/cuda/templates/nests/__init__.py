"""Loop nests and row reductions: every kernel that is only its formulas."""
