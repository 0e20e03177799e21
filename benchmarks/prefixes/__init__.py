"""`share_prefixes` beside stock TRL: step time, memory and learning curves."""
