"""The fast path: packed rows, the chunked head, faster layers, and the check that they are exact."""
