"""Training rows that are read and tokenised as the run goes."""
