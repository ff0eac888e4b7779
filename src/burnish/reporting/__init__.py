"""What a run shows of itself: warnings, the report, the timeline and trackers."""
