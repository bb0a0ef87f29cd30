"""The fast path: packed rows, the chunked head, faster layers and compiling. Begin with scoring.py."""
