"""What the tasks that train on the model's own answers share."""
