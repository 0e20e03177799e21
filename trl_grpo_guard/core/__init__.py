"""Plain data that every other package shares, and the formats in which it is stored."""
