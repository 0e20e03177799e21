"""What a finding says about each cause of a gap: its message, its proof and its fix."""

from ..monitor.records import Cause, Evidence, GapDiagnosis, RunFacts

_RESTART = "restart the vLLM server with --logprobs-mode processed_logprobs"
_CANDIDATES = (
    " Or have TRL (1.17 or newer) score over vLLM's own candidates: that takes top_k above 0 in the training "
    "arguments, "
    "vllm_importance_sampling_correction on, and --return-sampling-mask on a server."
)


def words(cause: Cause, diagnosis: GapDiagnosis, run: RunFacts) -> tuple[str, str, str]:
    message, proof, fix = _words(cause, diagnosis, run)
    if "logprobs_mode" in cause.details:
        message, proof, fix = _of_a_server(cause, diagnosis, fix)
    if diagnosis.not_run and "settings" in cause.details:
        proof = f"the settings show it, and no experiment confirmed it, as {diagnosis.not_run}"
    return message, proof, fix


def _settings(cause: Cause) -> str:
    return ", ".join(f"{setting} (from {source})" for setting, source in cause.details.get("settings", {}).items())


def _of_a_server(cause: Cause, diagnosis: GapDiagnosis, own_fix: str) -> tuple[str, str, str]:
    """One that reports something else than the log-probs that it samples from."""
    details, mode = cause.details, cause.details["logprobs_mode"]
    proof = f"what it reports is within {diagnosis.remaining:.2g} of the trainer's own {mode}"
    if mode.endswith("logits"):
        return f"The vLLM server reports {mode}, which the trainer takes for log-probs.", proof, f"{_RESTART}."
    message = (
        f"The vLLM server samples with {_settings(cause)}, but reports {mode}, from before that is applied. Ratios "
        "and corrections that use them are wrong."
    )
    if cause.code == "ratio.temperature" and details["sampled_at"] == details["scored_at"]:
        return message, proof, f"{_RESTART}."
    return message, proof, f"{_RESTART}. Then, {own_fix}"


def _for_a_stale_sampler(run: RunFacts) -> str:
    sync = "load the policy's weights into the sampler after each update."
    if run.sampler == "vLLM":
        sync = (
            "TRL sends the weights after each update, so see that trainer.vllm_generation.sync_weights() runs, and "
            "reaches every engine that samples."
        )
    if run.objective.loss_type == "vespo":  # It takes no correction of the guard's.
        return sync
    instead = " with vllm_importance_sampling_correction=False" if run.objective.corrects_vllm else ""
    return f"{sync} If it lags by design, set sampler_correction='token_truncate'{instead}."


def _words(cause: Cause, diagnosis: GapDiagnosis, run: RunFacts) -> tuple[str, str, str]:
    details, sampler, settings = cause.details, run.sampler, _settings(cause)
    after = f"by {diagnosis.remaining:.2g}" + (" once every cause is undone" if len(diagnosis.causes) > 1 else "")
    by_candidates = _CANDIDATES if sampler == "vLLM" else ""
    match cause.code:
        case "ratio.dropout":
            return (
                "Dropout is on while rollouts are sampled or scored.",
                f"two scorings of the same tokens differ by {cause.effect:.2g}, and in eval mode the noise is gone",
                "set disable_all_dropout=True (TRL's disable_dropout=True misses attention dropout), and leave "
                "neftune_noise_alpha unset.",
            )
        case "ratio.padding" if details["in_prompt_ids"]:
            return (
                "The prompt_ids from rollout_func hold left padding, which the trainer reads as real tokens.",
                f"scored again without it, {after}",
                "return each prompt's ids with no padding.",
            )
        case "ratio.padding":
            return (
                "Left padding shifts the positions at which rollouts are scored.",
                f"scored again with no padding, {after}",
                "set score_with_positions=True.",
            )
        case "ratio.temperature":
            sampled, source = details["sampled_at"], list(details["settings"].values())[-1]
            own = source == "the sampler"
            return (
                f"Rollouts were sampled at temperature {sampled:g} but are scored at {details['scored_at']:g}.",
                f"scored again at {sampled:g}, {after}",
                f"set temperature={sampled:g}"
                + (
                    f", or make {sampler} sample and report at trainer.temperature."
                    if own
                    else f" and remove it from {source}."
                ),
            )
        case "ratio.truncated_sampling":
            mass = details.get("kept_mass")
            kept = f"the sampler keeps {mass:.0%} of the probability mass; " if mass else ""
            return (
                f"The sampler cuts off the tail with {settings}, and the trainer scores over the whole vocabulary.",
                f"{kept}cut in the same way, {after}",
                f"if this bias is not one that you chose, remove that setting.{by_candidates}",
            )
        case "ratio.logits_processor" if details.get("only_removes"):
            return (
                f"The sampler rules out tokens with {settings}, and the trainer scores over all of them.",
                f"removing tokens can only raise a log-prob, and the sampler's fall short of that {after}",
                f"remove that setting, and put the format into a reward.{by_candidates}",
            )
        case "ratio.logits_processor":
            return (
                f"The sampler changes the logits with {settings}, and the trainer does not.",
                f"with the same change applied, {after}",
                "remove that setting, and put the preference into a reward.",
            )
        case "ratio.token_shift":
            fault = "read from the logits of a neighbouring position" if details["wrong_logits"] else "off by one token"
            return (
                f"The log-probs from {sampler} are {fault}.",
                f"shifted by {details['offset']:+d}, {after}",
                "return in logprobs[i] the log-prob of completion_ids[i], from the logits that come before it.",
            )
        case "ratio.context" if details["where"] == "prompt":
            returned, given = details["prompt_lengths"]
            return (
                "The sampler read the row's own prompt, and the trainer reads another, from token "
                f"{details['from_token']} on.",
                f"prompt_ids have up to {returned} tokens against {given}; scored after the row's own prompt, {after}",
                "return in prompt_ids exactly the tokens that the sampler was given.",
            )
        case "ratio.context" if details["where"] == "turn":
            return (
                f"Sampler and trainer read different text from turn {details['from_turn']} on.",
                f"in earlier turns they differ by {diagnosis.remaining:.2g}",
                "sample each turn from the very ids that are returned. A chat template that is applied again may drop "
                "earlier thoughts or split the text in another way.",
            )
        case "ratio.context":
            return (
                f"Sampler and trainer read different text when a prompt has {details['from_length']} tokens or more.",
                f"after shorter prompts they differ by {diagnosis.remaining:.2g}",
                "one of the two cuts long prompts. Return in prompt_ids exactly the tokens that the sampler read.",
            )
        case "ratio.stale_sampler":
            return (
                "The sampler runs on older weights than the trainer.",
                f"it was {details['earlier'] or 0:.2g} before the latest updates, and has followed them since",
                _for_a_stale_sampler(run),
            )
        case "ratio.precision" if diagnosis.not_run:
            return (
                "Sampler and trainer differ by no more than rounding could explain.",
                f"a small fault was not ruled out, as {diagnosis.not_run}",
                "none needed. To be sure, run grpo-guard doctor or trainer.diagnose()."
                if Evidence.MODEL in run.evidence
                else "none needed.",
            )
        case "ratio.precision":
            return (
                f"Sampler and trainer differ by rounding{' in the sampler' if details['in_sampler'] else ''}.",
                f"16-bit arithmetic accounts for up to {diagnosis.noise_floor:.2g} with logits of this size",
                "none needed.",
            )
    if diagnosis.not_run:
        return (
            "Sampler and trainer disagree, and the cause was not checked.",
            diagnosis.not_run,
            "run grpo-guard doctor or trainer.diagnose(), which make no update and can run the experiments.",
        )
    return (
        "Sampler and trainer disagree, and no known cause accounts for it.",
        f"{cause.effect:.2g} remains, over a noise floor of {diagnosis.noise_floor:.2g}. Ruled out: "
        + ", ".join(diagnosis.ruled_out),
        "look at worst_tokens and gap_by_position in the evidence. Check that the sampler has the trainer's weights, "
        "tokenizer and chat template, and that it reports the log-probs that it sampled with.",
    )
