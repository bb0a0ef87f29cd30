"""From files, hub data sets and Python objects to rows."""
