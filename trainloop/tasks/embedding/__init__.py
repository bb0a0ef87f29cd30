"""--task embedding."""
