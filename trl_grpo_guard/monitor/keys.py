"""The names under which the history keeps its series, ranges and notes.

They are stored in checkpoints, so a change to one needs an upgrade in `upgrades.py`. A key that ends in a slash is
followed by the name of a reward, a tool or the like. A series holds a share of rollouts or groups unless it says more.
"""

# Series of the means that a trainer logs, by the field names of `Logged`
LENGTH = "length"
ENTROPY = "entropy"
GRAD_NORM = "grad_norm"
LEARNING_RATE = "learning_rate"
SAMPLER_GAP = "sampler_gap"
TOOL_CALLS = "tool_calls"
KL = "kl"  # without its spikes, where the loss can be seen
TRUNCATED = "truncated"
TIED = "tied"

# Series of scores and rewards
TRAINING = "training"  # the mean total reward
EVALUATION = "evaluation"  # Further sets are `evaluation_set_2` and so on.
SHADOW = "shadow"  # also a range
SPREAD = "spread/"  # the std of single rollouts, for each of those scores
SCORE = "score"  # the reward that decides success; also a range
SCORE_AT_SHADOW = "score_at_shadow"  # its recent mean, at each shadow evaluation
REWARD = "reward/"  # unweighted; also a range
WEIGHTED_REWARD = "paid/"
REWARD_STD = "std/"
NORMALIZED_REWARD = "normalized_reward"  # from 0 for a usual loser to 1 for full marks
SLICE = "slice/"  # its mean reward, by `slice_key`; followed by "/REWARD", a range
EVALUATION_SLICE = "held_out_slice/"

# Series of the path
SUCCESS = "success"
TOOL_FAILURES = "tool_failures/"  # the share of calls that raised; with no name, of all tools
TOOL_MISCALLED = "tool_miscalled/"  # 1 where a step's first failure was for wrong arguments

# Series of the signal
STUCK = "stuck"  # groups that tie short of full marks
NEAR_TIES = "near_ties"
IMPROBABLE_COPIES = "improbable_copies"
WRONG_ROWS = "wrong_rows"
SAME_PROMPT = "same_prompt"  # as that of the group before
EMPTY_PROMPT = "empty_prompt"
UNSCORED = "unscored"
SCORED = "scored/"  # 1 once the function has scored a rollout
INCONSISTENT = "at_odds/"  # pairs of equal completions whose scores differ widely
HIDDEN_TOKENS = "hidden_tokens"
IDLE = "idle"  # 1 for a step in which routing left nothing to train on
IDLE_GROUPS = "idle_groups/"  # Its weights count the groups of idle steps, by route.

# Series of the tokens
TRAINED_TOKENS = "trained_tokens"  # a count
STOP_IS_TRAINED = "stop_is_trained"
ENDS_EARLY = "ends_early"  # short of the limit, with no stop token
DEGENERATE = "degenerate/"  # empty, loops or same

# Series of the sampler
SAMPLER_AGREES = "sampler_agrees"
SAMPLER_IS_STALE = "sampler_is_stale"  # 0 or 1 for each diagnosis
GAP_IS_ROUNDING = "gap_is_rounding"  # a point for each diagnosis that names rounding
SHORT_ROWS_WEIGHT = "weight_of_short_rows"  # what the sampler correction leaves to the shorter half
LONG_ROWS_WEIGHT = "weight_of_long_rows"

# Series of the updates
UPDATED = "updated"
DIRECTION = "direction"  # from −1 to 1: whether the loss favours the better rollouts of a group
DIRECTION_UNDER_KL = "direction_under_kl"  # the same, at steps where the KL term is strong enough to change that
NON_FINITE = "non_finite"
ZERO_GRADIENT_LOG_CHANCE = "log_chance_of_no_advantages"
CHANGED_SHARE = "changed_share"  # of the sampled weights
MOVED_BETWEEN_STEPS = "moved_between_steps"  # a point for each time that the weights did
KL_SPIKES = "kl_spikes"  # a point for each, with the mean KL that it made
BETA_IS_STUCK = "beta_is_stuck"
TOOL_ENTROPY = "tool_entropy"
SOLVED_ROWS = "solved_rows"  # the rate of success, counting the rows that routing passed over
STEERED_RATE = "steered_rate"

# Series of hacking
BEHAVIOR = "behavior/"  # also a range
LENGTH_CORRELATION = "length_pays"  # of length and reward, within groups
SWAP_OWN = "swap_own/"  # the reward on a completion's own row
SWAP_DROP = "swap_drop/"  # how much less it earns on another
SWAP_SQUARED_DROP = "swap_change/"
SWAP_NOISE = "swap_noise/"  # the same for completions that were scored on their own row again
SWAP_STAKE = "swap_stake/"  # the size of a change, where there is one
SWAP_TRANSFER = "transfer/"
SWAP_FITS_ANY_ANSWER = "fits_any_answer/"  # of completions with full marks
SWAP_TOP = "swap_top/"  # the highest reward among those

# Ranges
TOTAL = "total"
TRUNCATED_SCORE = "score_when_cut"
EARLY_END_LENGTH = "length_of_an_early_end"

# Notes
REWARD_LEVELS = "reward_levels"  # what usually loses and wins, by the set of functions that score a group
TYPICAL = "typical/"  # by series: the recent value of mastered and of unsolved groups
RECOVERED_AT = "recovered_at"  # the step at which the latest fall ended
SUDDEN_CHANGES = "sudden_changes"  # by reward
LARGEST_STD = "largest_std"
LAST_PROMPT = "last_prompt"  # a checksum
HIDDEN_IDS = "hidden_ids"
REFERENCE_WAS_COMPARED = "reference_was_compared"
GIVEN_RATE = "given_rate"  # under `adaptive_learning_rate`: the user's own, or the least that rounding lets through
EARNED_KL = "earned_kl"
TRUNCATION_CAP = "truncation_cap"  # where `TRUNCATED` is an estimate from the mean length. 0 if the cap is unknown.
SWAP = "swap"  # `has_answers` and `left_out` of the latest one
