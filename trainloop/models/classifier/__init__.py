"""A pretrained encoder or decoder with a head that gives a few numbers for each sequence."""
