"""What people see: tables, JSON and the HTML page, for `compile`, `run`, `verify`, `bench` and `inspect`."""
