"""Link prediction: a text encoder under which linked nodes score higher than others, with privacy if wanted."""
