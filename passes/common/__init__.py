"""What several passes share: algebra on expressions, and helpers for views, constants and products."""
