"""Event files (both ways), the table and the picture."""
