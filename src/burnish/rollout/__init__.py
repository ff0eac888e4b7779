"""Episodes: sampling and scoring them, in this process or on rollout workers."""
