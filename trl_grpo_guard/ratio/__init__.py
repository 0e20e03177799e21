"""Ratio statistics and their causes; checks on masks, rewards, the reference and updates."""
