# Graded like the cases in exercise.py, but never handed out or shown in feedback.
CASES = [{"m": 13, "n": 29}]
