"""Tasks that train in minutes on a CPU, with no download."""
