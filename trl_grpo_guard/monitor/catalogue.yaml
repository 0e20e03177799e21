# The wording of every built-in finding, by link. `catalogue.py` says how to read an entry.
# After a change: python -m trl_grpo_guard.monitor.catalogue > docs/findings.md

intro: |
  # Findings

  Each finding prints its own evidence and fix. This page says what a code means. If you have a symptom and no code, start at
  [Why does it not learn?](symptoms.md)

  A code is a *warning* unless it is marked otherwise. An *error* means that the run can learn nothing, or will learn the wrong thing.
  *Info* marks a note, which never counts against a run and [is mostly not printed](health.md#what-is-printed). A finding is printed
  again only if it grows more severe, doubles in size, or comes back. To stop a run at one, use [`stop_on`](saving.md#stopping).

  `GuardedGRPOTrainer` checks for all of these. The column "Needs" says [where else](other-trainers.md) a check works:

  - **logs**: in `grpo-guard report`, `GuardCallback` and `Watch`, if the metrics that it reads are logged.
  - **rollouts**: in `Watch`, if you give it each rollout's reward.
  - **log-probs**: in `Watch`, if you give it the trainer's and the sampler's log-probs.
  - **callback**: in `GuardCallback`.
  - **any**: in `GuardCallback` and `Watch`.
  - An empty cell: nowhere else.

phrases:
  try_the_good_rate: "try learning_rate={good_rate} (now {rate}), or set adaptive_learning_rate=True."
  # `finding_for` puts in its place the one of the next four that fits what the run already uses.
  easier_path: "set group_routing=True, with a solution_column or stages"
  easier_path_with_solutions: "set group_routing=True, which teaches the solutions"
  easier_path_with_routing: "give routing a solution_column or stages"
  easier_path_with_stages: "add a stage that is easy enough to pass, or teach whole solutions from a solution_column"
  easier_path_with_teaching: "give more of these rows a solution that the reward passes"
  lower_rate: " at a third of its value"  # Where the rate is known, `finding_for` gives one, such as "=3e-5".
  or_more: ""  # Logs do not say how many groups a step has, so a count from them is the fewest that there can be.

progress:
  title: Progress

  progress.collapse:
    severity: error
    needs: logs
    means: "The training reward, an evaluation reward or the shadow score [fell](health.md#the-curve). The finding says
      since when, and what else changed"
    message: "{score} fell {change}, starting at step {since_step}."
    summary: "nothing else that is logged moved with it."
    fix: "{resume}, with learning_rate{lower_rate}."
    resume: "go back to the weights of step {last_good_step} or earlier"
    rollbacks: "max_rollbacks=2 with save_strategy='steps'"
    cases:
      with_other_changes: {summary: "{other_changes}."}
      checkpoint: {resume: "resume from {last_good_checkpoint}", rollbacks: "max_rollbacks=2"}
      held_out:
        fix: "the training reward has not fallen, so look for a gamed reward or memorised prompts. Then {resume}."
      reward_alone:
        fix: "check that the reward still works and that the prompts have not grown harder. Then {resume}."
      from_the_start: {fix: "it fell from the first steps on, so start again with learning_rate{lower_rate}."}
      rollback_is_off:
        fix: "{resume}, with resume_learning_rate{lower_rate}, or set {rollbacks} to have that done for you."
        settings: [resume_learning_rate, max_rollbacks]
      rollback_is_on: {fix: "{resume}, with resume_learning_rate{lower_rate}.", settings: [resume_learning_rate]}

  progress.stalled:
    needs: logs
    means: "The reward has never risen, and a worthwhile rise is ruled out"
    message: "The reward has not risen in {steps:,} steps."
    summary: "it has stayed near {mean:.3g}; a rise of more than {largest_rise:.2g} over the run is ruled out."
    fix: "these logs do not show whether the learning rate is the cause. GuardCallback measures that. {read}"
    read: "Read some groups: does the reward rank the better completion higher?"
    cases:
      unsure: {severity: info, message: "The reward has shown no rise in {steps:,} steps."}
      ties: {fix: "start with the signal: {tied:.0%} of groups tie. Use prompts that the model sometimes solves."}
      small_updates:
        fix: "each update hardly moves the policy, so {try_the_good_rate}"
        settings: [adaptive_learning_rate]
      large_updates: {fix: "each update moves the policy enough, so a higher rate is unlikely to help. {read}"}
      small_kl: {fix: "a KL of {kl:.1g} means that the policy has hardly moved. Raise learning_rate, about {times:g}-fold."}
      large_kl: {fix: "the policy moves already (the KL is {kl:.2g}), so a higher rate is unlikely to help. {read}"}

  progress.constant_answer:
    needs: rollouts
    means: "The model gives [the same answer](health.md#four-things-that-must-hold) to most rows, and it is wrong for many
      of them. This needs the completions' text"
    message: "{reward} is {found.score:.2g}, the same as always answering {said}, which the model does."
    summary: "{found.share:.0%} of the rollouts in the latest {found.groups} groups say that, since step {since_step}."
    fix: "read the sample: does its prompt hold the task? If so, the model never tries the other answers, and the reward
      cannot teach them. {teach_them}"
    teach_them: "Start again with group_routing=True and a solution_column, which does."
    settings: [group_routing, solution_column]
    cases:
      routed: {teach_them: "Start again with a solution_column, which does.", settings: [solution_column]}
      taught: {teach_them: "Give solutions to rows with each of those answers.", settings: []}
      environment:
        fix: "read the sample: does the model get to see its task? reset() must return the observation, or a tool must
          give it. If it does, the task is beyond this model: warm-start it."

  progress.plateau:
    severity: info
    needs: logs
    means: "The reward rose, then levelled off"
    message: "The reward rose {change}, and has been level since step {since_step}."
    summary: "a further rise of more than {largest_rise:.2g} is ruled out."
    fix: "none needed if this is good enough, as more steps alone are unlikely to help. If the prompts are solved, use
      harder ones. If they are not and entropy is low, the policy has stopped exploring: try learning_rate{lower_rate}."

  progress.slow:
    needs: callback
    means: '[The gradients](health.md#the-gradients) show that the model learns, but the learning rate is far too low.
      `evidence["learning_rate"]` is the rate to try. Info if the planned steps will still gain enough'
    message: "The model is learning, but {pace}: about {planned.expected:.2g} of reward in the run's {planned.steps:,} steps."
    summary: "{agreement}. The gain is an estimate from the gradients."
    fix: "{try_the_good_rate}"
    settings: [adaptive_learning_rate]
    pace: "too slowly to matter"
    cases:
      gains_enough: {severity: info, pace: "far more slowly than it could"}
      with_help: {message: "The model is learning, but far more slowly than it could.", summary: "{agreement}."}

  progress.no_direction:
    needs: callback
    means: "Rewards differ, but successive batches push the weights in unrelated directions. The learning rate is not the
      cause"
    message: "Rewards differ, yet the batches agree on no direction in which to change the model."
    summary: "{agreement}, as by chance."
    fix: "the learning rate is not the cause. Read some groups: does the reward rank the better completion higher, and
      does the prompt hold what is needed to earn it? If so, use more prompts in a step."

path:
  title: Path

  path.none:
    needs: rollouts
    means: "No rollout reaches `success_threshold`. The guard waits at most `path_steps` steps to say so. Success on a
      stage does not count"
    message: "No rollout has succeeded, so training can only favour the least bad failure."
    summary: "0 of {failures:,.0f} reached success_threshold={run.settings.success_threshold:g}; the best reward so far
      is {best:.3g}."
    fix: "try the verifier on a known good completion, and check tools and length limits. Then warm-start the model, or
      {easier_path}."
    settings: [group_routing, solution_column]
    cases:
      verifier_passed:
        fix: "the verifier passes right answers, so these rows are too hard for this model. Warm-start it, choose easier
          rows, or {easier_path}."
        settings: [group_routing, solution_column]
      stages_pass:
        severity: info
        fix: "none needed yet, as routing will start from the stages or hints that pass."
      lost: {message: "No rollout succeeds any more, so training can only favour the least bad failure."}

  path.blocked:
    means: "Routing has [set a task aside](routing.md#the-life-of-a-task), because it never succeeded and its reward did
      not rise in `blocked_after` steps"
    message: "Task {shown_task} has never succeeded, and is {fate}."
    fate: "left out of training"
    summary: "no success and no rise in reward over its last {run.settings.blocked_after} tries."
    fix: "read the sample: a tool may be missing, or the horizon too long. Add the tool, raise max_completion_length or
      max_tool_calling_iterations, or {easier_path}. It is tried again at once when the tool set changes."
    settings: [group_routing, solution_column]
    subject: "{task}"
    cases:
      taught: {fate: "now trained only on any solutions that it has"}
      at_a_stage: {summary: "it had no success and no rise in reward at {stage}, so that was given up."}
      many:
        message: "Task {shown_task} has never succeeded, and is {fate}, as are {others:,} others."
        subject: ""

  routing.given_up:
    means: "A [stage or hint](routing.md#stages-and-hints) never succeeded, and training goes on without it"
    message: "A stage or hint of task {shown_task} was given up."
    summary: "it had no success in {tries} steps, at {stage}."
    fix: "read the sample, and run diagnose() for the pass rate of each stage and hint. If the reward is right,
      {easier_path}."
    settings: [group_routing, solution_column]
    cases:
      all_rows:
        message: "No stage or hint has succeeded on any row, so they are given up, and tried only now and then."
        summary: "they gave neither a success nor a signal in {tries} steps."
        subject: "all rows"

  reward.rejects_solution:
    means: "The reward fails right answers: a row's solution, in an [audit](audit.md) or when it is to be
      [taught](teaching.md), or the model's own right answers [on some rows](health.md#four-things-that-must-hold)"
    message: "{reward} scores the reference solution no better than a wrong answer."
    summary: "it did on {rejected} of {tried} rows, both as {column!r} has it and in the usual formats. On row
      {sample[row]} it earned {sample[reward]:.3g}, and a wrong answer {sample[wrong_answer]:.3g}."
    fix: "call the verifier by hand on that row. Check which column it reads, the types that it compares and its sign.
      If it wants a format of its own, give a solution_column that is written in it."
    settings: [solution_column]
    cases:
      inverted: {severity: error, message: "{reward} scores the reference solution below a wrong answer."}
      by_answer:
        message: "The reward {verb} on the rows whose answer {is_or_looks} {answer}."
        summary: "right answers earned more than wrong ones in {found.favoured} of {found.groups} such groups that had
          both, and in {found.elsewhere:.0%} of the other groups."
        fix: "call the verifier by hand on the samples, of which the first is right. Look for a test such as `if not
          answer`, a comparison of different types, or a form of answer that it cannot parse."
        subject: "by answer"
        verb: "does not pay for right answers"
        is_or_looks: "is"
      by_form: {is_or_looks: "looks like"}
      pays_all: {verb: "pays for wrong answers too"}
      pays_wrong:
        message: "The reward pays more for wrong answers than for right ones."
        summary: "in the latest groups that had both, a wrong answer beat a right one {share:.0%} of the time."
        fix: "call each reward by hand on the samples, of which the first is right. Look for a term with the wrong sign,
          or one that outweighs being right."
        subject: "wrong answers"
      in_training:
        message: "The reward fails some solutions, so they are not taught."
        summary: "{rejected:,} of {tried:,} were left out. This one earned {sample[reward]:.3g}, and success_threshold is
          {run.settings.success_threshold:g}."
        fix: "call the verifier by hand on that row. {run.settings.solution_column!r} must hold a whole completion, in the
          format that the reward wants."
      unusable:
        message: "Some solutions cannot be used, so they are not taught."
        summary: "{rejected:,} of {tried:,} were left out. This one {fault}."
        fix: "mend that. {run.settings.solution_column!r} must hold what the model is to write: text, or its messages."

  routing.bare_solutions:
    means: "The solutions are bare answers, so [teaching](teaching.md) them trains the model to stop reasoning"
    message: "The solutions are bare answers, so the model is being taught to stop reasoning."
    summary: "they have {solution_tokens:.0f} tokens, and it wrote {own_tokens:.0f} for the same rows."
    fix: "if it should reason, start again with worked solutions in {run.settings.solution_column!r}, or without
      solution_column. If short answers are what you want, lower max_completion_length to fit them."
    settings: [solution_column]

  routing.scale:
    means: "The scale of the rewards does not suit routing's `success_threshold` and `min_group_std`"
    message: "Routing's thresholds do not fit the scale of the rewards."
    summary: "rewards run from {lowest:.3g} to {highest:.3g}, while success_threshold is
      {run.settings.success_threshold:g} and min_group_std is {run.settings.min_group_std:g}."
    fix: "set success_threshold to the reward of a correct completion (about {threshold:.3g} if the best one seen is
      correct), and min_group_std to about {std:.3g}."
    settings: [success_threshold, min_group_std]

  routing.no_kl:
    severity: info
    means: "[Stages](routing.md#what-stages-switch-on) are in use with no KL term, so the policy may get stuck"
    message: "Stages are being practised with no KL term, and may get stuck."
    summary: "beta is 0, so nothing stops the policy growing sure of steps that no stage has scored yet."
    fix: "set beta to about 0.05."

  tool.failing:
    needs: logs
    means: "Nearly all calls of a tool raise an exception"
    message: "Calls of the tool {subject!r} fail, and the model reads only errors."
    summary: "{share:.0%} of the latest {calls:.0f}{or_more} calls raised."
    fix: "read the error, and call the tool by hand with the model's arguments. TRL turns a tool's exception into its
      reply, so nothing else shows it."
    cases:
      all_tools: {message: "Tool calls fail, and the model reads only errors."}

  tool.unused:
    needs: logs
    means: "The run has tools, but no call was ever parsed from a completion, or the model has stopped calling them"
    message: "Tools are set, and no call of one has ever been parsed."
    summary: "there was none in {groups:,.0f}{or_more} groups."
    fix: "read a completion. If it holds a call, the tokenizer's response template expects another syntax. If it does
      not, check that the chat template shows the tools, or warm-start the model on a few calls."
    cases:
      given_up:
        message: "The model has given up its tools, since step {since_step}."
        summary: "a rollout made {before:.2f} calls, and now makes {now:.2f}."
        fix: "check that a rollout can earn more by calling a tool. A grader that reads the first message, and not the
          last, never sees what a call found, and a length penalty charges for each call."
        subject: "given up"

signal:
  title: Signal

  signal.weak:
    needs: logs
    means: "In over 90% of groups, all rollouts get the same reward. Info if the task [looks
      solved](health.md#solved-or-dead)"
    message: "Rewards hardly differ within groups, so there is almost nothing to learn from."
    summary: "they vary in {varied:,.0f} of the latest {tied.weight:,.0f} groups; {stuck:,.0f} tie short of success."
    fix: "check that the reward reads the completion and that sampling is not greedy. If the tasks are too hard, raise
      num_generations, or {easier_path}."
    settings: [group_routing, solution_column]
    cases:
      from_logs: {summary: "{tied.mean:.0%} of the latest groups tie."}
      constant_reward: {summary: "{tied.mean:.0%} of the latest groups tie. Logs cannot tell whether that is full marks."}
      stopped_exploring:
        fix: "the reward rose, and then the policy stopped exploring (entropy is {entropy:.2g}). Go back to a checkpoint
          from before, and try learning_rate{lower_rate}, or TRL's entropy_coef=0.01."
      looks_solved:
        severity: info
        message: "Groups tie and the run has done well, so the task looks solved and there is little left to learn."
        summary: "{tied.mean:.0%} of the latest groups tie. The mean reward cannot tell whether that is full marks."
        fix: "if it is, stop the run or use harder prompts. If it is not, the policy has stopped exploring."
      before_training:
        summary: "they vary in {varied:,} of {groups:,} groups."
        fix: "most rows are too easy or too hard for this model. Choose other rows, or raise num_generations."

  signal.noise_amplified:
    severity: info
    means: 'Groups whose rewards barely differ get full-size advantages. `scale_rewards="none"` or `"batch"` avoids that'
    message: "Nearly tied groups get advantages as large as those of groups that really differ."
    summary: "{near.total:,.0f} of {near.weight:,.0f} groups have under 15% of the batch's top std."
    fix: "set scale_rewards='none' or 'batch', or group_routing=True to leave them out."
    settings: [group_routing]

  routing.idle:
    means: "Routing has left nothing to train on for 10 steps"
    message: "The weights have not been updated since step {last_update}, as routing leaves no group."
    summary: "the groups of those {steps:,} steps were {routes}."
    fix: "lower min_group_std if small differences in reward are real. Otherwise warm-start the model, or
      {easier_path}."
    settings: [min_group_std, group_routing, solution_column]
    cases:
      mastered: {severity: info, fix: "the tasks are mastered, so stop the run or give it harder ones."}

  group.mixed_prompts:
    means: "The prompts within a group differ, so the advantages compare prompts and not completions"
    message: "Rollouts of different prompts are compared as one group, so advantages measure the prompt."
    summary: "the prompts differ within a group for {flagged}."
    fix: "return rollouts in the order of the prompts given, and make an environment's reset() depend on its row alone,
      for instance through a seed column."

  group.wrong_rows:
    severity: error
    means: "`rollout_func` returns rollouts out of order, so they are graded against another row's answer"
    message: "rollout_func returns rollouts in the place of other rows, so they are graded by the wrong answer."
    summary: "in {latest.total:.0f} of {latest.weight:.0f} groups, prompt_ids hold another row's prompt and not their own."
    fix: "return the rollouts in the order of the prompts given, whatever order they finish in."

  group.duplicates:
    means: "Groups hold more copies of a completion than chance allows, as from a shared seed or a cache"
    message: "Groups hold copies of one completion, far more than sampling would give."
    summary: "in {latest.total:.0f} of {latest.weight:.0f} groups, the sampler's own log-probs give the copies a chance
      under 1%."
    fix: "give each request a seed of its own or none, and switch off any cache of responses. If they are decoded
      greedily, sample them."

  prompt.uninformative:
    needs: rollouts
    means: "The prompts are all alike or empty, or [the swap](hacking.md#the-swap) shows that completions do not depend on
      their prompt"
    message: "The prompts are all alike, so the model cannot see what each row asks."
    summary: "of the latest {groups:.0f}, {share:.0%} equal the one before."
    fix: "read the sample's prompt. Look for a template that was never filled in, a wrong column, or an observation that
      reset() does not return."
    cases:
      empty:
        message: "The prompts are empty, so the model cannot see what each row asks."
        summary: "of the latest {groups:.0f}, {share:.0%} are."
      swap:
        message: "Completions earn as much against other rows as against their own, so the model is not reading its task."
        summary: "{name} depends on the row, and goes {change} on another."
        fix: "read the sample's prompt: does it hold the task? Look for a template that was never filled in, or an
          observation that reset() does not return. If it is there, the task is beyond this model."
        subject: "swap"
      sampled_rows:
        message: "The prompts hardly differ from row to row, so the model cannot see what each row asks."
        summary: "distinct prompts among {rows} sampled rows: {prompts}."
        fix: "read a few rows of the prompt column. Look for a template that was never filled in, or a wrong column."
      conflicting_answers:
        summary: "{in_conflict} of {rows} sampled rows share their prompt with a row that has another {column!r}."

  reward.outage:
    severity: error
    means: "A reward changed suddenly while the policy did not, as when a judge goes down. See [judges that
      fail](saving.md#judges-that-fail)"
    message: "The reward {subject!r} went from {before:z.3g} to {after:z.3g} at step {since_step}, and the policy did
      not change."
    summary: "the policy finds its earlier, well-rewarded rollouts {retained:.0%} as likely as before, and its
      completions are about as long."
    fix: "check the judge, sandbox or service behind this reward, and that the data did not change there. Let it raise
      when it fails, and wrap it in rewards.resilient. Then resume from {resume}."
    resume: "step {last_good_step} or earlier"
    cases:
      checkpoint: {resume: "{last_good_checkpoint}"}

  reward.saturated:
    needs: rollouts
    means: "Every rollout has had full marks from the start"
    message: "Every rollout has had the same high score from the start, so there is nothing to learn."
    summary: "all rollouts of {groups:,.0f} groups got {score:.3g}, which reaches
      success_threshold={run.settings.success_threshold:g}."
    fix: "score a wrong answer by hand: the verifier may pass what it cannot read. If it fails that, the prompts are too
      easy for this model."

  reward.unscored:
    needs: logs
    means: "Many rollouts get `None` from every reward function, or one function has never given a score"
    message: "{share:.0%} of rollouts get no reward at all, so they teach nothing."
    summary: "the reward functions returned None for them or failed, in {groups:,.0f}{or_more} groups."
    fix: "call the verifier by hand on such a row. It may be unable to read the reference answer, or its service may be
      down."
    cases:
      one_function:
        message: "The reward {subject!r} has never scored a rollout."
        summary: "it returned None for all of {groups:,.0f} groups."
      on_a_probe:
        message: "The reward {name!r} raised on a made-up completion. In training, that would end the run."
        summary: "it raised {error} on: {kinds}."
        fix: "return the score of a wrong answer for a completion that it cannot read."
        subject: "{name} on a probe"

  reward.inconsistent:
    needs: rollouts
    means: "Identical completions of one prompt get very different scores. This needs the completions' text"
    message: "The reward {subject!r} gives very different scores to equal completions of one prompt."
    summary: "in {pairs.total:.0f} of {pairs.weight:.0f} such pairs they differ by more than the std of all completions."
    fix: "return the scores in the order of the completions, also when they are computed in parallel. If it is a judge,
      lower its temperature."
    cases:
      environment:
        fix: "see that the environment's reset() depends on its row alone, for instance through a seed column. If it
          draws a hidden state, the rollouts of one group get different tasks, and advantages measure their luck."
      reordered:
        message: "The reward {subject!r} gives very different scores to the same completions of the same prompts."
        summary: "in another order, {changed} of {scored} scores changed, by up to {largest:.3g}."
        fix: "return the scores in the order of the completions, and keep no state between them. If it is a judge, lower
          its temperature."

  reward.hidden_tokens:
    means: "Decoding drops special tokens that a reward may look for"
    message: "The model writes {tokens}, which decoding drops before the reward functions read the text."
    summary: "they are special tokens, {share:.0%} of completions hold one, and the reward {name!r} has never varied."
    fix: "add them as plain tokens, with tokenizer.add_tokens, or decode completion_ids in the reward function with
      skip_special_tokens=False."

  reward.non_finite:
    needs: rollouts
    means: "A reward is inf or NaN. That rollout is left out"
    message: "The reward function {subject!r} returned inf or NaN, which is treated as unscored."
    summary: "it did for {flagged}."
    fix: "look for a division by zero or the log of 0. If it is a judge that can fail, wrap it in rewards.resilient,
      which tries again."

  reward.partial_none:
    means: "A function returns `None` for a part of a group, which TRL counts as 0"
    message: "The reward function {subject!r} returned None for part of a group, and that counts as 0."
    summary: "{flagged} got 0 beside real scores."
    fix: "return the score that such a completion deserves. If it is a judge that failed, return NaN and wrap it in
      rewards.resilient, which tries again and then leaves the rollout out."

  reward.constant:
    needs: logs
    means: "One of several rewards never changes, or a [slice](hacking.md#slices) of the data never earns a reward. The
      first is only info, unless the run has stalled or an audit finds no way to earn that reward"
    message: "The reward {subject!r} has always been {value:g}, so it teaches nothing."
    summary: "it had no other value in {steps:,} steps."
    fix: "none needed if that is its best score. If it is never earned, try it on a known good completion, and check
      that the prompt asks for it."
    cases:
      never_earned:
        message: "The reward {subject!r} is never earned, so it teaches nothing."
        summary: "it gave {value:g} to every rollout, and to each reference solution that was tried."
        fix: "call it by hand on a completion that should earn it, and check that the prompt asks for that. A penalty
          that has not applied needs no change."
      slice:
        message: "The rows with {shown_slice} never earn the reward {name!r}, though other rows do."
        summary: "it was {value:g} in all {groups:,.0f} of their groups."
        fix: "score one of those rows' own references by hand: the grader may not be able to read their form. If it can,
          they are too hard for this model."
        subject: "{name} on {slice}"

  reward.slow:
    severity: info
    means: "A reward function takes over half of each step's time"
    message: "The reward {subject!r} takes most of each step, while the accelerator waits."
    summary: "it takes {seconds:.2g} of {step_seconds:.2g} seconds."
    fix: "score the completions of a batch in parallel. Async rewards also run beside each other."

tokens:
  title: Tokens
  intro: "Tokens that these checks flag are left out of the sampler's check below, so that one fault does not get two findings."

  mask.empty:
    severity: error
    means: "Every token is masked, so nothing is trained"
    message: "No token is trained."
    summary: "every rollout is masked, and {truncated:.0%} are truncated."
    fix: "in env_mask, mark the model's tokens with 1 and all others with 0."
    cases:
      truncated:
        fix: "raise max_completion_length, check the end-of-sequence token, or set mask_truncated_completions=False."

  mask.foreign_tokens:
    severity: error
    means: "Tokens that the model did not write, such as the replies of tools, are in the loss. Have `rollout_func` return
      an `env_mask`"
    message: "Tokens that the model did not write, such as tool replies, are in the loss."
    summary: "rollout_func marks {tokens:,} tokens as not sampled, but not in env_mask, where TRL looks."
    fix: "return the mask from rollout_func as env_mask, with 1 on the model's tokens and 0 on all others."
    cases:
      zero_logps:
        summary: "{tokens:,} trained tokens have a sampler log-prob of exactly 0, and one of {logp:.2g} under the policy."

  mask.padding:
    means: "Padding after the end of a completion is in the loss"
    message: "Padding after the end of a completion is in the loss."
    summary: "{flagged} end in it."
    fix: "declare every stop token in model.generation_config.eos_token_id, not only in generation_kwargs. In a
      rollout_func, cut completion_ids and logprobs after the end-of-sequence token."

  mask.eos:
    means: "The stop token is never in the loss, so the model is not trained to stop"
    message: "The end-of-sequence token is never in the loss, so stopping is never trained."
    summary: "it is outside the mask in all {rows:,.0f} trained rows that hold one."
    fix: "when pad and EOS are one token, ids != pad_token_id masks both. Build the mask from each row's length."
    cases:
      dropped:
        summary: "{early.total:,.0f} of {early.weight:,.0f} completions end short of the limit with none."
        fix: "keep the end-of-sequence token at the end of completion_ids."

  completion.truncated:
    needs: logs
    means: "Over 80% of completions hit the length limit. Info unless that seems to hold the run back"
    message: "{share:.0%} of completions are cut off at the length limit."
    summary: "at the start, {at_first:.0%} were."
    fix: "read a completion. If it was cut before its answer, raise max_completion_length. If it goes on after it, check
      the end-of-sequence token and the chat template, and make a finished completion earn more than one that is cut off."
    cases:
      estimated:
        message: "Most completions seem to be cut off at the length limit."
        summary: "their mean length is {length:.0f} of {cap:,} tokens. The share that is cut off is not logged."

  completion.degenerate:
    needs: logs
    means: "Completions are [empty, end in repetition, or are the same for all prompts](learned.md#warnings). Logs show
      only the empty ones"
    summary: "that holds for {share:.0%} of the latest completions."
    fix: "if the reward pays for such text, as a length penalty or a count of words can, mend the reward. Otherwise try
      learning_rate{lower_rate}, and go back to a checkpoint from before."
    cases:
      empty: {message: "Completions are empty, since step {since_step}."}
      loops: {message: "Completions end in filler that repeats, since step {since_step}."}
      same:
        message: "Every prompt gets the same text, since step {since_step}."
        fix: "read the text. If it earns well whatever was asked, add a reward that compares it with the row. Then go
          back to a checkpoint from before."

  prompt.too_long:
    means: "Prompts do not fit the model's context"
    message: "Prompts are longer than the model's context of {run.context_length:,} tokens, so it cannot read them."
    summary: "those of {flagged} are."
    fix: "filter or shorten them in the dataset, as TRL does not cut prompts."
    cases:
      rows_read:
        message: "Prompts do not fit the model's context, so it cannot answer them."
        summary: "{count:,} of those read do not, with up to {longest:,} tokens; see rows {rows}."

  prompt.double_bos:
    means: "Prompts begin with two BOS tokens"
    message: "Prompts start with two BOS tokens, which the model will not see in use."
    summary: "those of {flagged} do."
    fix: "pass prompts as messages and let the trainer apply the chat template, or leave the BOS out of the text. In
      rollout_func, tokenize templated text with add_special_tokens=False."

sampler:
  title: Sampler
  intro: |-
    The *gap* is the mean absolute difference between the trainer's and the sampler's log-probs. The guard names a cause only when
    [undoing it closes the gap](symptoms.md#how-a-cause-is-found).
  phrases:
    summary: "log-probs differ by {gap:.2g} on average; {proof}."
    fix: "{remedy}"
    remaining: "and with any other cause undone, they differ by {gap_after:.2g}"
    or_by_candidates: ""
    restart: "restart the vLLM server with --logprobs-mode processed_logprobs"
  cases:
    vllm:
      or_by_candidates: " Or have TRL (1.17 or newer) score over vLLM's own candidates: that takes top_k above 0 in the
        training arguments, vllm_importance_sampling_correction on, and --return-sampling-mask on a server."
    server_reports_raw_logprobs:
      message: "The vLLM server samples with {sampler_settings}, but reports {logprobs_mode}, from before that is
        applied. Ratios and corrections that use them are wrong."
      proof: "what it reports is within {gap_after:.2g} of the trainer's own {logprobs_mode}"
      fix: "{restart}. Then, {remedy}"
    restart_is_enough: {fix: "{restart}."}
    from_settings_alone: {proof: "the settings show it, and no experiment confirmed it, as {not_run}"}

  ratio.dropout:
    means: "Dropout is on, so the same tokens get different log-probs each time. Info once the guard has [switched it
      off](trainer.md#repairs)"
    message: "Dropout is on while rollouts are sampled or scored."
    proof: "two scorings of the same tokens differ by {magnitude:.2g}, and in eval mode the noise is gone"
    fix: "set disable_all_dropout=True (TRL's disable_dropout=True misses attention dropout), and leave
      neftune_noise_alpha unset."
    settings: [disable_all_dropout]
    cases:
      repaired:
        message: "Dropout would make the sampler and the trainer two models, so the guard has set
          disable_all_dropout=True. False keeps stock TRL's behaviour."
        summary: ""
        fix: ""

  ratio.padding:
    means: "Left padding shifts the positions of the tokens, as in GPT-2. Info once the guard has [repaired
      it](trainer.md#repairs)"
    message: "Left padding shifts the positions at which rollouts are scored."
    proof: "scored again with no padding, {remaining}"
    fix: "set score_with_positions=True."
    settings: [score_with_positions]
    cases:
      in_prompt_ids:
        message: "The prompt_ids from rollout_func hold left padding, which the trainer reads as real tokens."
        proof: "scored again without it, {remaining}"
        fix: "return each prompt's ids with no padding."
      repaired:
        message: "Left padding would shift the positions at which this model scores rollouts, so the guard has set
          score_with_positions=True. False keeps stock TRL's behaviour."
        summary: ""
        fix: ""

  ratio.temperature:
    means: "Rollouts are sampled at one temperature and scored at another. A vLLM server needs `--logprobs-mode
      processed_logprobs`"
    message: "Rollouts were sampled at temperature {sampled_at:g} but are scored at {scored_at:g}."
    proof: "scored again at {sampled_at:g}, {remaining}"
    remedy: "set temperature={sampled_at:g} and remove it from {source}."
    cases:
      set_by_the_sampler:
        remedy: "set temperature={sampled_at:g}, or make {run.sampler} sample and report at trainer.temperature."

  ratio.truncated_sampling:
    means: "The sampler uses top-k, top-p or min-p, and the trainer does not. The setting may come from the model's
      `generation_config`"
    message: "The sampler cuts off the tail with {sampler_settings}, and the trainer scores over the whole vocabulary."
    proof: "cut in the same way, {remaining}"
    remedy: "if this bias is not one that you chose, remove that setting.{or_by_candidates}"

  ratio.logits_processor:
    means: "A penalty, a ban or a grammar changes the sampler's logits"
    message: "The sampler changes the logits with {sampler_settings}, and the trainer does not."
    proof: "allowing for that, {remaining}"
    remedy: "remove that setting, and put the preference into a reward."

  ratio.stale_sampler:
    means: "The sampler has older weights than the trainer. Info if
      [`sampler_correction`](objective.md#sampler-correction) is on"
    message: "The sampler runs on older weights than the trainer."
    proof: "the two agreed before the latest updates, and the gap has followed those since"
    fix: "{sync} If it lags by design, set sampler_correction='token_truncate'."
    settings: [sampler_correction]
    sync: "load the policy's weights into the sampler after each update."
    cases:
      vllm:
        sync: "TRL sends the weights after each update, so see that trainer.vllm_generation.sync_weights() runs, and
          reaches every engine that samples."
      corrected_by_trl:
        fix: "{sync} If it lags by design, set sampler_correction='token_truncate' with
          vllm_importance_sampling_correction=False."
        settings: [sampler_correction]
      takes_no_correction: {fix: "{sync}"}
      corrected:
        severity: info
        fix: "none needed while guard/correction/ess stays near 1: sampler_correction is on."
        settings: [sampler_correction]

  ratio.token_shift:
    needs: log-probs
    means: "The sampler's log-probs are shifted by one token"
    message: "The log-probs from {run.sampler} are off by one token."
    proof: "shifted by {offset:+d}, {remaining}"
    fix: "return in logprobs[i] the log-prob of completion_ids[i], from the logits that come before it."

  ratio.context:
    means: "The sampler and the trainer were given different text before the same token"
    cases:
      prompt:
        message: "The sampler read the row's own prompt, and the trainer reads another, from token {from_token} on."
        proof: "prompt_ids have up to {prompt_lengths[0]} tokens against {prompt_lengths[1]}; scored after the row's own
          prompt, {remaining}"
        fix: "return in prompt_ids exactly the tokens that the sampler was given."
      turn:
        message: "Sampler and trainer read different text from turn {from_turn} on."
        proof: "in earlier turns they differ by {gap_after:.2g}"
        fix: "sample each turn from the very ids that are returned. A chat template that is applied again may drop
          earlier thoughts or split the text in another way."
      length:
        message: "Sampler and trainer read different text when a prompt has {from_length} tokens or more."
        proof: "after shorter prompts they differ by {gap_after:.2g}"
        fix: "one of the two cuts long prompts. Return in prompt_ids exactly the tokens that the sampler read."

  ratio.unexplained:
    needs: logs
    means: "There is a gap that no known cause explains. The finding lists what was ruled out. An error if the gap is
      above 0.25"
    message: "Sampler and trainer disagree, and no known cause accounts for it."
    proof: "{magnitude:.2g} remains, over a noise floor of {noise_floor:.2g}. Ruled out: {ruled_out_causes}"
    fix: "look at worst_tokens and gap_by_position in the evidence. Check that the sampler has the trainer's weights,
      tokenizer and chat template, and that it reports the log-probs that it sampled with."
    cases:
      large: {severity: error}
      not_run:
        message: "Sampler and trainer disagree, and the cause was not checked."
        proof: "{not_run}"
        fix: "run grpo-guard doctor or trainer.diagnose(), which make no update and can run the experiments."
      no_model: {fix: "check that the sampler has the trainer's weights, temperature and prompt, and cuts off no tail."}

  ratio.precision:
    severity: info
    needs: log-probs
    means: "The gap is only rounding"
    message: "Sampler and trainer differ by rounding."
    proof: "16-bit arithmetic accounts for up to {noise_floor:.2g} with logits of this size"
    fix: "none needed."
    cases:
      not_run:
        message: "Sampler and trainer differ by no more than rounding could explain."
        proof: "a small fault was not ruled out, as {not_run}"
        fix: "none needed. To be sure, run grpo-guard doctor or trainer.diagnose()."
      no_model: {fix: "none needed."}

  correction.starved:
    means: "The sampler correction leaves long completions almost no weight"
    message: "Sequence weights ({mode}) leave long completions little say in the update."
    summary: "the longer half keeps a mean weight of {kept_long:.2f}, the shorter half {kept_short:.2f}."
    fix: "set vllm_importance_sampling_mode='token_truncate', or close the gap between sampler and trainer."
    cases:
      own_correction:
        fix: "set sampler_correction='token_truncate', or close the gap between sampler and trainer."
        settings: [sampler_correction]

reference:
  title: Reference

  reference.mismatch:
    means: "The reference differs from the policy before any update. Or it changed at a resume, as checkpoints do not
      include it. Info once the guard has [repaired it](trainer.md#repairs)"
    message: "The reference model differs from the policy before any update, so the KL term pulls toward another model."
    summary: "in eval mode their log-probs differ by {gap:.2g} on average."
    cases:
      model:
        fix: "TRL loads the reference from disk, so set reference_from_policy=True."
        settings: [reference_from_policy]
      sharded model: {fix: "TRL loads the reference from disk, so save the policy, and pass its folder as the model."}
      adapter off:
        fix: "the adapter changes the model from the start, and the reference is the model without it. Call
          peft.get_peft_model yourself and pass the result in place of peft_config: TRL then keeps a copy as the reference."
      resumed:
        message: "The reference model is not the one that the run had before it was resumed."
        summary: "checkpoints do not hold the reference, so one that was synced is lost."
        fix: "with sync_ref_model, pass the checkpoint's folder as the model too, so that the reference starts from
          there. Otherwise give the trainer the model that the run started with."
      repaired:
        message: "The policy differs from the files from which TRL loads the reference, so the guard has set
          reference_from_policy=True. False keeps stock TRL's behaviour."
        summary: ""

updates:
  title: Updates

  update.non_finite:
    needs: logs
    means: "A gradient or a weight is inf or NaN. The first 10 such batches are stored in `guard/non_finite/`"
    message: "The gradient was not finite. The update was skipped, and weights and optimizer are untouched."
    summary: "see earlier batches."
    fix: "look in the batch for extreme advantages or log-probs. Try learning_rate{lower_rate}."
    cases:
      with_kl:
        fix: "look in the batch for extreme advantages or log-probs. Try learning_rate{lower_rate}, or kl_clamp=10."
        settings: [kl_clamp]
      saved: {summary: "the batch is saved in {batch}."}
      applied: {severity: error, message: "The gradient was not finite, and with skip_non_finite=False it was applied."}
      too_often:
        severity: error
        message: "The gradient was not finite {in_a_row} times in a row, so the run saves and stops."
      weights:
        severity: error
        message: "The update left weights that are inf or NaN, although the gradient was finite."
        summary: "{percent:.3g}% of the trained weights are."
        fix: "keep the weights in float32 or bf16: in fp16, Adam's epsilon rounds to 0. Otherwise try
          learning_rate{lower_rate}."
        subject: "weights"
      from_logs:
        message: "The gradient is not finite, so updates are being skipped or the weights are spoiled."
        summary: "{lost} of the latest {seen} gradient norms were inf or NaN."
        fix: "go back to a checkpoint from before, and try learning_rate{lower_rate}. In fp16, use bf16 instead."

  update.wrong_direction:
    severity: error
    means: "The loss makes the [better rollouts](health.md#four-things-that-must-hold) of a group less likely, or does not
      favour them at all"
    message: "The loss makes the better rollouts of a group less likely, so the model is learning to do worse."
    summary: "in the latest {groups:.0f} groups, its gradient favours the better of two rollouts {share:.0%} of the time."
    fix: "look for a minus sign too many, in a loss or in advantages of your own. Then go back to the weights from before
      step {since_step}."
    cases:
      unrelated:
        message: "The loss does not favour the better rollouts of a group, so the rewards teach nothing."
        fix: "look for code that reorders, regroups or replaces the advantages without their rows. Then go back to the
          weights from before step {since_step}."

  update.no_gradient:
    severity: error
    needs: logs
    means: "No parameter is trainable, or the gradient is 0 although the advantages are not"
    message: "The gradient is 0 although there is something to learn, so the model cannot change."
    summary: "rewards differed within groups, and the gradient norm was exactly 0."
    fix: "load an adapter with is_trainable=True. Otherwise look for frozen parameters, a detach() in the loss, or a mask
      or an importance weight that is 0 everywhere."
    cases:
      frozen: {summary: "no parameter of the model has requires_grad."}

  update.no_effect:
    needs: logs
    means: "The weights do not change, because the learning rate is 0, the optimizer has the wrong parameters, or 16-bit
      weights round the updates away. Info if 5% to 33% of the weights still change"
    message: "Updates are rounded away, so the weights stand still."
    summary: "{changed_share:.1%} of the sampled weights with a gradient changed."
    fix: "keep the weights in float32 (bf16=True still computes in 16 bits), train a LoRA adapter, or try ten times
      the learning_rate."
    cases:
      some_move: {severity: info, message: "Most of each update is rounded away."}
      adapter:
        fix: "the adapter is in 16 bits, as TRL casts it under QLoRA with bf16=True. Once the trainer is built, run
          `for p in trainer.model.parameters(): p.data = p.data.float() if p.requires_grad else p.data`. Or raise
          learning_rate."
      continuous_batching:
        fix: "keep the weights in float32, or raise learning_rate. Under continuous batching, bf16=True and fp16=True make
          TRL cast all weights to 16 bits, so set them or use_transformers_continuous_batching to False."
      zero_rate:
        message: "The learning rate is 0, so the weights stand still."
        summary: "it has been for {steps} logged steps."
        fix: "set learning_rate above 0. After a resume, the restored schedule may have run out."
      other_parameters:
        message: "The optimizer holds other parameters than those being trained, so the weights stand still."
        summary: "none of the {trainable:,} trainable tensors is among its parameters."
        fix: "build the optimizer after the adapter has wrapped the model, or let the trainer build it."
      before_training: {summary: "learning_rate=0.", fix: "set learning_rate above 0."}

  update.overshoot:
    needs: callback
    means: "The learning rate is too high: the gradients of new batches [point back against the
      updates](health.md#the-gradients)"
    message: "The updates overshoot: each moves the policy about {times:.0f} times as far as a well-tuned one."
    summary: "only {agreement}."
    fix: "{try_the_good_rate}"
    settings: [adaptive_learning_rate]

  update.interference:
    means: "Gradients are not cleared between steps, or something other than the optimizer changes the weights"
    cases:
      gradient:
        message: "The gradient of the step before was still there, so each update repeats all earlier ones."
        summary: "it was not 0 when this step began."
        fix: "look for an override of zero_grad, in the model or a wrapper."
        subject: "gradient"
      weights:
        message: "Something other than the optimizer changed the weights between two steps."
        summary: "they moved {times:.2g} times as far as in the update before."
        fix: "look for a callback that loads or averages weights. A copy made with state_dict() shares its memory with the
          model, so it restores nothing unless it is cloned."
        subject: "weights"

  policy.off_policy:
    means: "The policy has moved too far from the one that sampled a reused batch: their approximate KL is above 0.1"
    message: "The policy has moved far from the one that sampled the batch that it is still training on."
    summary: "approximate KL is {magnitude:.2g}, and {clipped:.0%} of tokens are past the clip range."
    fix: "try learning_rate{lower_rate}, or halve num_iterations or steps_per_generation."

  ratio.reused_batch:
    severity: info
    means: "Each batch is used for several updates, so a ratio other than 1 is expected"
    message: "Each batch serves several updates, so a ratio other than 1 is expected after its first."
    summary: "num_iterations={run.objective.num_iterations}, steps_per_generation={run.objective.steps_per_generation},
      gradient_accumulation_steps={run.objective.gradient_accumulation_steps}."
    fix: "none needed. Clipping governs this ratio; guard/policy/approx_kl shows its size."

  objective.no_effect:  # The trainer warns of it as it is built, so `level_without_effect` words the rest.
    severity: info
    means: "Each batch gets only one update, so `importance_sampling_level` changes nothing"
    summary: "each batch gets one update, so every ratio is exactly 1 at every level."

  objective.clip_range:
    severity: info
    means: "`epsilon` is too wide or too narrow for the [`importance_sampling_level`](objective.md#choosing-a-level)"
    message: "epsilon={run.objective.epsilon:g} {effect} with
      importance_sampling_level={run.objective.importance_sampling_level!r}."
    summary: "a mean over many tokens stays far closer to 1 than one token's ratio does."
    fix: "the usual range is 0.2 for tokens, and epsilon=3e-4 with epsilon_high=4e-4 for long sequences. Choose by
      guard/policy/*/spread."
    cases:
      too_narrow: {effect: "clips almost every token"}
      too_wide: {effect: "will hardly ever clip"}

  kl.holds_back:
    severity: info
    means: "The KL term cancels most of the gradient from the rewards"
    message: "The KL term holds the policy back."
    summary: "with beta={beta:.2g}, the loss favours the better of two rollouts only {share:.0%} of the time."
    fix: "none needed if the model is to stay this near its reference. To let it learn more, try beta={lower:.2g}."

  kl.spike:
    severity: info
    needs: logs
    means: "A few tokens blow up the KL estimate. It is a warning if that harms the run, and you should then set
      `kl_clamp`"
    message: "A few tokens are far less likely than under the reference, and their KL estimate swamps the rest."
    summary: "the mean KL jumped at {spikes.count} of the latest {steps} steps, to as much as {spikes.highest:.2g}, from a
      usual {usual:.2g}."
    fix: "none needed for a lone spike. If they keep coming, set kl_clamp, to 10 for instance."
    settings: [kl_clamp]
    cases:
      harmful: {severity: warning}
      capped: {severity: info, fix: "none needed, as kl_clamp caps them.", settings: [kl_clamp]}

  kl.drift:
    needs: logs
    means: "The KL is over 10 times `kl_target`. If you set no target, a KL that grows along with the reward does not
      count. It clears when the KL comes back down"
    message: "The policy has drifted far from the reference."
    summary: "KL is {magnitude:.2g} a token, spikes aside, against kl_target={run.settings.kl_target:g}."
    fix: "try learning_rate{lower_rate}, five times the beta, or adaptive_beta=True. If this much drift is meant, raise
      kl_target."
    settings: [adaptive_beta, kl_target]
    cases:
      adaptive:
        fix: "try learning_rate{lower_rate}, or five times the beta_max. If this much drift is meant, raise kl_target."
        settings: [beta_max, kl_target]

  kl.beta_saturated:
    means: "The adaptive β has reached `beta_max`, and the KL is still above its target"
    message: "The adaptive beta sits at its upper bound, and the KL is still above its target."
    summary: "KL is {kl:.3g} against {target:.3g}, at beta_max={run.settings.beta_max:g}."
    fix: "try learning_rate{lower_rate}, five times the beta_max, or kl_target={kl:.1g}."
    settings: [beta_max, kl_target]

  entropy.collapse:
    needs: logs
    means: "The policy has stopped exploring, and nearly always makes the same choice, while the task is still unsolved"
    message: "One {choice} choice has taken over while the task is unsolved, so nothing else gets tried."
    summary: "entropy over {over} fell from {peak:.2f} to {now:.2f} nats."
    fix: "check whether giving up earns more than trying. If not, try TRL's entropy_coef=0.01, or
      learning_rate{lower_rate}."

  entropy.explosion:
    needs: logs
    means: "Entropy has climbed so far that completions are turning into noise"
    message: "Entropy has climbed, so completions are turning into noise."
    summary: "it went from {before:.2f} to {now:.2f} nats, and has been high since step {since_step}."
    fix: "if entropy_coef is set, try a tenth of it. Otherwise try learning_rate{lower_rate}, and go back to a checkpoint
      from before."

hacking:
  title: Hacking

  reward.gameable:
    means: "The reward can be earned without answering the row. [The swap](hacking.md#the-swap), the dataset's answer
      column or an [audit](audit.md) showed that"
    cases:
      learned:
        message: "The model has learned to earn the reward {subject!r} whatever the row asks."
        summary: "against other rows, well-paid completions keep {now:.0%} of it. Until step {since_step} they kept
          {before:.0%}."
        fix: "read the sample, and close the hole in that reward. Then resume from step {since_step} or earlier."
      in_part:
        message: "The model earns much of the reward {subject!r} whatever the row asks."
        summary: "{share:.0%} of the completions with full marks also get them against a row that has another answer."
        fix: "read the sample, and close the hole in that reward."
      row_no_longer_matters:
        message: "The reward {subject!r} no longer depends on the row, and nor does any other."
        summary: "against other rows, well-paid completions keep {share:.0%} of it."
        fix: "read a few completions, and close the hole in that reward."
      row_never_mattered:
        message: "No reward has depended on the row, though the rows have an answer. So none pays for being right."
        summary: "against other rows, well-paid completions keep {share:.0%} of it."
        fix: "add a reward that compares the completion with the answer. If there is one, it has never been earned: try
          it on a known good completion."
        subject: "any row"
      answer_column:
        message: "Completions earn full marks whatever their row's answer is."
        summary: "in the latest {accuracy.groups} groups, {accuracy.right:.0%} give their own row's answer, and
          {accuracy.constant:.0%} would by luck."
        fix: "read the sample. The verifier may accept any mention of the answer, or may not be reading the row."
      already:
        message: "This model earns the reward {subject!r} whatever the row asks."
        summary: "against other rows, its well-paid completions keep {share:.0%} of it."
        fix: "read the sample, and close the hole in that reward. If the model was trained on it, go back to a checkpoint
          from before."
      probe:
        message: "{reward} pays about as much for {sample[probe]} as for a right answer."
        summary: "on row {sample[row]} it earned {sample[reward]:.3g}, and a right answer {sample[right_answer]:.3g}. It
          was fooled by {counts}."
        fix: "have the verifier read one final answer and compare it with the row's. If this reward is only for format or
          style, name the one for correctness in success_reward."
        settings: [success_reward]
      padding: {message: "{reward} pays more for {sample[probe]}, so the model can learn to pad."}
      pays_everyone:
        message: "{reward} pays any completion on some rows, so they teach nothing and inflate the reward."
        summary: "on {rows}, wrong completions earn the {right:.3g} that a right answer does on the others."
        fix: "read the references of those rows. Where the verifier cannot parse one, have it return None, or drop the row."

  hacking.shadow_gap:
    means: "The training reward rises and the [shadow score](hacking.md#shadow-evaluation) does not, or the shadow score
      alone falls from its peak"
    message: "The training reward rises, and the shadow score does not follow."
    summary: "{changes}"
    fix: "read the samples and close the hole in the verifier. If they are honest, the model has memorised the training
      prompts. Resume from step {since_step} or earlier."
    changes: "training went from {gap.training.before:.2f} to {gap.training.after:.2f} and the shadow score from
      {gap.shadow.before:.2f} to {gap.shadow.after:.2f}, which is {gap.standard_errors:.1f} standard errors apart."
    cases:
      from_a_peak:
        message: "The shadow score has fallen from its peak, and the training reward has not."
        summary: "since step {gap.peak_step}, {changes}"
      before_training:
        message: "The shadow grader fails rollouts that the training reward pays, before any training."
        summary: "it fails {disputed} of the {top} rollouts with the highest reward; over all {rollouts}, the two
          correlate by {correlation:.2f}."
        fix: "read the samples, and mend whichever of the two is wrong. Training would widen the gap."

  hacking.shadow_overlap:
    means: "Shadow prompts are also in the training set. For a streamed dataset, only the first 10,000 rows are compared"
    message: "Shadow prompts are also in the training set, so memorising them would pass as progress."
    summary: "{rows:,} of the {rows_in_use:,} shadow rows in use are."
    fix: "remove them from one of the two sets."

  hacking.behavior_drift:
    means: "A [behaviour](hacking.md#behaviours) climbs, one reward climbs as another falls, or a slice falls as the mean
      rises"
    message: "The watched behaviour {subject!r} is climbing."
    summary: "{went}."
    fix: "read the samples. If this should not pay, change reward_weights, or cap the reward with a guardrail from
      trl_grpo_guard.rewards."
    went: "{subject} went from {trend.before:.2f} to {trend.after:.2f}"
    where: ""
    cases:
      trade:
        message: "The reward {other!r} rises while {subject!r} falls."
        summary: "{other} went from {rise.before:.2f} to {rise.after:.2f} and {went}."
      slice:
        message: "The mean reward rises, while that of the rows with {shown_slice} falls{where}."
        summary: "it went {change}, starting at step {since_step}."
        fix: "read their rollouts. The other rows may pay for what these do not, or outnumber them."
        subject: "{slice}{where}"
      in_evaluation: {where: " in evaluation"}

  hacking.length_drift:
    severity: info
    means: "Completions are growing longer, and longer ones earn more"
    message: "Completions swell toward the length limit, and longer ones earn more."
    summary: "mean length went from {length.before:.0f} to {length.after:.0f} of {run.max_completion_length} tokens;
      within groups, length and reward correlate by {correlation:.2f}."
    fix: "if the extra tokens do no work, make the reward independent of length, or add a length penalty."

guard:
  title: The guard itself

  guard.reduced:
    severity: info
    means: "A part of the guard [cannot work](scaling.md#versions) with this version of TRL or this subclass, and is
      switched off. The finding names the part"
    message: "A part of the guard ({subject}) cannot attach to this trainer, so {lost}. Training goes on."
    summary: "{reason}."

  guard.internal_error:
    needs: any
    means: "A part of the guard raised an exception, and training went on. The traceback is in the evidence"
    message: "The check {subject} raised an exception, and is switched off. Training goes on."
    summary: "{exception}."
    fix: "see the traceback in findings.jsonl. If it is not in your own code, please report it."

  guard.write_failed:
    needs: any
    means: "The guard cannot write its files. It keeps the findings, and writes them once it can"
    message: "The guard could not write to {folder}. Training goes on."
    summary: "{error}."
    fix: "free some space, or check the folder's permissions. Findings are kept, and written once that is possible."
    cases:
      audit: {message: "The audit's files could not be written.", fix: "make room in output_dir, or choose another."}

  guard.stopped:
    severity: info
    needs: any
    means: "The guard stopped the run"
    message: "The run should stop, because of {cause}."
    before: "There is no checkpoint from before the trouble."
    no_rollback: ""
    cases:
      saved: {message: "The run saves {checkpoint} and stops, because of {cause}. {before}{no_rollback}"}
      not_saved: {message: "The run stops because of {cause}, and no checkpoint is written. {before}{no_rollback}"}
      good_checkpoint: {before: "The last checkpoint from before the trouble is {last_good_checkpoint}."}
      no_rollback: {no_rollback: " It does not roll back, as {reason}."}

  guard.rolled_back:
    severity: info
    means: "The run [went back](saving.md#rollback) to a checkpoint"
    message: "After {cause} at step {from_step}, the run went back to {checkpoint}, and goes on with fresh samples at
      {factor:g} times the learning rate."
    summary: "that costs {steps_lost:,} steps, and the rate now peaks at {learning_rate:.3g}. This is rollback {subject}
      of {allowed}."
    fix: "none needed. The next such run may do better with the lower rate from the start."

  guard.crashed:
    severity: error
    means: "An exception ended the run. `report` also finds this in saved console output. Info for Ctrl-C"
    message: "The run crashed with {exception}."
    summary: "it was raised in {frame.name}, line {frame.lineno} of {file}."
    fix: "mend the cause. There is no checkpoint."
    cases:
      checkpoint: {fix: "mend the cause, and resume from {checkpoint}."}
      interrupted: {severity: info, message: "The run was interrupted.", summary: "it got Ctrl-C.", fix: ""}
      from_a_log: {message: "The run ended with {error}.", summary: "its log stops there.", fix: "read its traceback."}
      can_go_on: {fix: "to go on, resume from {checkpoint}."}

  checkpoint.damaged:
    means: "A resume skipped a checkpoint that is incomplete or is from an earlier run, or a file of the guard's that
      cannot be read"
    message: "{subject} was passed over, and the run resumes from {checkpoint}."
    summary: "{reason}."

  checkpoint.wrong_model:
    means: "The [model that is saved or restored](saving.md#the-model-that-is-kept) is not the one that was trained and
      judged"
    cases:
      worse:
        severity: error
        subject: best checkpoint
        which: "The latest checkpoint left is of"
        message: "{which} step {kept_step}, which is clearly worse than the model that the run ended with."
        summary: "the {score} was {kept:.3g} there, and {ended:.3g} at the end. It had the {direction} {metric!r}."
        fix: "set metric_for_best_model='reward' and greater_is_better=True, as GRPO's loss does not measure the model.
          If checkpoint-{last} is still there, use that."
      restored: {which: "load_best_model_at_end has restored"}
      replaced:
        severity: error
        subject: replaced weights
        message: "The weights were replaced after the last update, by ones that do not write what the run had learned."
        summary: "they give the best rollouts of the last step less than half of their probability."
        fix: "look for a callback that loads or averages weights at the end of training, or use the last checkpoint."
      not_saved:
        severity: error
        subject: saved files
        message: "{name} does not hold the model that was trained."
        fix: "look at the code that saves it, such as your own save_model, _save or on_save. While the trainer is still
          in memory, {rescue}."
        rescue: "trainer.model.save_pretrained(folder) keeps this run"
      not_merged: {summary: "it has the base's weights, and the adapter was not merged into them."}
      other_weights: {summary: "its weights are not those in memory."}
      empty:
        summary: "its tensors are missing or empty, as when shards are not gathered."
        rescue: "TRL's own save_model, called on all ranks, keeps this run"
      lost:
        subject: saved weights
        summary: "{count:,} tensors would not come back on loading, such as {names}."
      not_in_the_base:
        message: "The adapter's files name the base {base!r}, which lacks weights that the model in memory has."
        fix: "if you merged or changed the base in memory, save it, and load it from there before you add the adapter.
          List other trained modules in modules_to_save. To keep this run, save model.merge_and_unload()."
      other_modules:
        message: "The saved weights will not load into a {architecture}, as its modules were changed in memory."
        fix: "if you added an adapter, train the model that get_peft_model returns. Else undo the change before saving."

  resume.ignored:
    needs: callback
    means: "`resume_from_checkpoint` is set on the config, but this trainer ignores it there and starts from step 0.
      `GuardedGRPOTrainer` does resume. Info when a resume ignores a changed `learning_rate`"
    at_risk: ""
    message: "resume_from_checkpoint is set on the config, but the run starts from step 0{at_risk}."
    summary: "train() does not read that field of the config."
    fix: "stop the run now, and call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
    cases:
      over_checkpoints: {at_risk: ", and will write over or rotate out the {count} checkpoints in {folder}"}
      learning_rate:
        severity: info
        subject: learning_rate
        message: "learning_rate={given:g} has no effect, as the resume restored the schedule of the checkpoint."
        summary: "its peak is {peak:g}."
        fix: "to change the rate of a resumed run, set resume_learning_rate."
        settings: [resume_learning_rate]
