"""Run records (`run.json`), and the tables, charts and comparisons that are made from them."""
