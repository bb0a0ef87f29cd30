"""A model that judges free text, for `trainloop compare` and as a reward."""
