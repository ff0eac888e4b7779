def right_team(completions, team, **columns):
    """1 for a reply that is the right team's name and nothing else."""
    return [float(reply.strip().lower() == wanted) for reply, wanted in zip(completions, team, strict=True)]
