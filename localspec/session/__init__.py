"""From settings to one plan, and from the plan to loaded models."""
