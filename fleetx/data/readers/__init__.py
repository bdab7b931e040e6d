"""Users' files as documents, records and rows, however they were saved."""
