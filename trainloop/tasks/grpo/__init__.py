"""Group relative policy optimisation: learning from rewards for the model's own answers."""
