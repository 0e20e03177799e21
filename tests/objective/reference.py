"""The objective, written out token by token from the papers. It shares no code with the package or with TRL."""

import math
import statistics

import torch
from torch.nn.utils.rnn import pad_sequence


def logps_of(model, rows):
    """For each row, the log-prob of each token of its completion. No token attends to the padding on its right."""
    sequences = [torch.tensor(row["prompt"] + row["completion"]) for row in rows]
    ids = pad_sequence(sequences, batch_first=True)
    of_next = model(input_ids=ids).logits[:, :-1].log_softmax(dim=2).gather(2, ids[:, 1:, None])[..., 0]
    return [
        logps[len(row["prompt"]) - 1 :][: len(row["completion"])].unbind()
        for logps, row in zip(of_next, rows, strict=True)
    ]


def k3(logp, reference):
    return torch.exp(reference - logp) - (reference - logp) - 1


def segments(mask, level):
    places = [place for place, trained in enumerate(mask) if trained]
    if level == "token":
        return [[place] for place in places]
    if level != "turn":
        return [places]
    turns = []
    for place in places:
        if turns and turns[-1][-1] == place - 1:
            turns[-1].append(place)
        else:
            turns.append([place])
    return turns


def set_advantages(groups, args, beta):
    """Give each row of the groups `advantages`, one for each token."""
    rows = [row for group in groups for row in group]
    for group in groups:
        for row in group:
            row["shaped"] = sum(row["rewards"])
            if args.multi_objective_aggregation == "normalize_then_sum":
                columns = zip(*(other["rewards"] for other in group), strict=True)
                row["shaped"] = sum(
                    (own - statistics.mean(column)) / (statistics.stdev(column) + 1e-4)
                    for own, column in zip(row["rewards"], columns, strict=True)
                )
            if args.kl_mode == "reward":
                ratios = [float(row["old"][t] - row["reference"][t]) for t in segments(row["mask"], "sequence")[0]]
                bound = args.kl_clamp or math.inf
                row["shaped"] -= beta * sum(max(min(ratio, bound), -bound) for ratio in ratios)
    for group in groups:
        shaped = [row["shaped"] for row in group]
        by_batch = args.scale_rewards == "batch" or args.multi_objective_aggregation == "normalize_then_sum"
        std = statistics.stdev([row["shaped"] for row in rows] if by_batch else shaped) + 1e-4
        steps = [reward for row in group for _, reward in row["steps"]]
        for row in group:
            outcome = (row["shaped"] - statistics.mean(shaped)) / (1 if args.scale_rewards == "none" else std)
            row["advantages"] = [outcome] * len(row["mask"])
            for end, reward in row["steps"]:
                credit = (reward - statistics.mean(steps)) / (statistics.stdev(steps) + 1e-4)
                for place in range(end + 1):
                    row["advantages"][place] += args.step_reward_weight * credit


def correction(row, place, args):
    if args.sampler_correction is None and not args.use_vllm:
        return 1.0
    mode = args.sampler_correction or args.vllm_importance_sampling_mode
    places = [place] if mode.startswith("token") else segments(row["mask"], "sequence")[0]
    weight = math.exp(sum(float(row["old"][t]) - row["sampler"][t] for t in places))
    cap = args.vllm_importance_sampling_clip_max
    return min(weight, cap) if mode.endswith("truncate") else weight * (weight <= cap)


def token_losses(logps, row, args, beta):
    level = args.importance_sampling_level
    low, high = 1 - args.epsilon, 1 + (args.epsilon_high or args.epsilon)
    losses = []
    for segment in segments(row["mask"], level):
        whole = torch.exp(sum(logps[t] - row["old"][t] for t in segment) / len(segment))
        for t in segment:
            advantage = row["advantages"][t]
            ratio = (
                whole if level in ("token", "sequence") else whole.detach() * torch.exp(logps[t] - logps[t].detach())
            )
            if args.loss_type == "cispo":
                gain = ratio.detach().clamp(max=args.epsilon_high) * advantage * logps[t]
            elif args.loss_type == "sapo":
                tau = args.sapo_temperature_pos if advantage > 0 else args.sapo_temperature_neg
                gain = 4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantage
            elif args.loss_type == "vespo":
                k, decay = (2.0, 3.0) if advantage >= 0 else (3.0, 2.0)
                w = torch.exp(sum(logps[u] - row["old"][u] for u in segments(row["mask"], "sequence")[0])).detach()
                gain = w**k * torch.exp(decay * (1 - w)) * advantage * logps[t]
            else:
                gain = torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            loss = -gain * correction(row, t, args)
            if args.kl_mode == "loss" and beta:
                kl = k3(logps[t], row["reference"][t])
                kl = kl * torch.exp(logps[t] - row["old"][t]) if args.use_bias_correction_kl else kl
                loss = loss + beta * kl.clamp(max=args.kl_clamp or math.inf)
            losses.append(loss)
    return losses


def loss_of(model, rows, args, beta):
    """Over all the rows of one optimizer step."""
    by_row = [token_losses(logps, row, args, beta) for logps, row in zip(logps_of(model, rows), rows, strict=True)]
    if args.loss_type in ("grpo", "sapo"):
        return sum(sum(losses) / len(losses) for losses in by_row) / len(rows)
    total = sum(sum(losses) for losses in by_row)
    if args.loss_type == "dr_grpo":
        return total / (len(rows) * args.max_completion_length)
    return total / (len(rows) if args.loss_type == "luspo" else sum(map(len, by_row)))
