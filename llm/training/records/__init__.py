"""What a run reports: its logs, `run.json`, and its output folder."""
