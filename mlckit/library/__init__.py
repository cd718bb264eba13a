"""Ready programs, their schedules, the choice between those, tuning, and the course's data."""

READY_MADE = ("ops", "recipes")  # an answer may use these only where its exercise allows
