"""Images in rows: where a row names them, their files, and their pixels."""
