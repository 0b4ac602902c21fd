from verl.utils.reward_score import gsm8k


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
    right = gsm8k.compute_score(solution_str, ground_truth)
    steps = sum(extra_info["tool_rewards"]) + sum(extra_info["turn_scores"])
    return {
        "score": right + bonus * steps,
        "acc": right,
        "seen": solution_str,
        "turns": extra_info["num_turns"],
        "pred": None,
        "calls": extra_info.get("calls", 0),
    }
