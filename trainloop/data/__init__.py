"""From files to the rows of each update: readers, row formats, the token cache, the schedule and packing."""
