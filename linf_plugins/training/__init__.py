"""`train`: one loop, a task for each method, schedules and presets."""
