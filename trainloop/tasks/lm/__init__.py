"""Language modelling: cross-entropy on text, completions or an assistant's turns."""
