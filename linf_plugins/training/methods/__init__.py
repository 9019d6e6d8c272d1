"""The training methods. Each module defines a task and its config, and registers them with `task.add_method`."""
