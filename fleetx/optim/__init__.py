"""The optimizer, its schedules and loss scaling."""
