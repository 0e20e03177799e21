"""Takes records and returns decisions. It knows no trainer."""
